"""A step may give a sequence several tokens: it checks guesses at them, and keeps what it would have sampled anyway."""

import dataclasses
import random
from functools import cache

import pytest
import torch

from testbed.drafts import ScriptedDrafts
from testbed.harness import Harness, user
from testbed.standins import picture
from vl_engine import SamplingParams, StructuredOutputsParams
from vl_engine.protocol.messages import Abort
from vl_kernels import select_kernels

CONVERSATIONS = [[user(picture(1, 112, 84), "What is this?")], [user("Tell me about the harbour.")], [user("Hello")]]
PARAMS = SamplingParams(seed=4, max_tokens=45, ignore_eos=True, top_p=0.9, frequency_penalty=0.5, logprobs=1)
SCHEMA = {
    "type": "object",
    "properties": {"the harbour": {"type": "string", "maxLength": 9}, "boats": {"type": "array", "maxItems": 2}},
    "required": ["the harbour", "boats"],
}
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.3, "presence_penalty": 0.4},
    {"temperature": 1.5, "top_k": 7, "frequency_penalty": 0.7, "n": 2},
    {"top_p": 0.8, "min_p": 0.02, "logit_bias": {70: 3.0}},
    {"temperature": 2, "stop_token_ids": list(range(60, 110)), "min_tokens": 9},
    {"allowed_token_ids": list(range(64, 70)), "bad_words": ["ab", "cc"]},
    {"structured_outputs": StructuredOutputsParams(json=SCHEMA), "repetition_penalty": 1.1},
    {"structured_outputs": StructuredOutputsParams(regex="(the [a-c]{1,3} harbour, )+"), "bad_words": ["ab"]},
    {"structured_outputs": StructuredOutputsParams(grammar='start: a "," a "."\na[max_tokens=5]: /[a-z]+/')},
]
REQUESTS = [
    (CONVERSATIONS[n % 3], SamplingParams(seed=n, max_tokens=40, logprobs=2, **options))
    for n, options in enumerate(OPTIONS)
]
ENGINES = {
    "plain": {},
    "preempted": {"pages": 8, "max_model_len": 128},
    "padded as in graphs": {"capture": lambda run: run, "max_num_batched_tokens": 32, "max_num_seqs": 4},
}


@cache
def harness_of(checkpoint, engine="plain", overlap=False):
    return Harness(checkpoint, async_scheduling=overlap, **ENGINES[engine])


def run(harness, requests, proposer=None):
    """Each request arrives a step after the last. `finish` checks that no page has leaked."""
    harness.core.planner.proposer, answers = proposer, []
    for messages, params in requests:
        answers += harness.submit(messages, params)
        harness.step()
    harness.finish()
    return answers


def guessing(harness, requests, plain, right, seed=0, lengths=(0, 1, 4, 20)):
    """Proposes the true next tokens, each replaced by a random one with probability 1 - `right`."""
    rng, vocab_size = random.Random(seed), harness.model.config.vocab_size
    choices = [choice for _, params in requests for choice in harness.builder.draw_choices(params)]
    futures = {choice.seed: answer.token_ids + [1] * 9 for choice, answer in zip(choices, plain, strict=True)}

    def guess(sequence):
        future = futures[sequence.seed][len(sequence.tokens) - sequence.prompt_len :][: rng.choice(lengths)]
        return [token if rng.random() < right else rng.randrange(vocab_size) for token in future]

    return ScriptedDrafts(guess, waits=lambda: rng.random() < 0.7)


def numbers(answer):
    return [value for each in answer.logprobs for value in (each.chosen, *(logprob for _, logprob in each.top))]


@pytest.fixture(scope="module")
def alone(tiny_checkpoint):
    """Each request's answers, with no draft and no other request."""
    return [run(harness_of(tiny_checkpoint), [request]) for request in REQUESTS]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("engine", ENGINES)
def test_tokens_and_logprobs_are_the_same_with_any_drafts_and_no_page_leaks(tiny_checkpoint, alone, engine, overlap):
    harness, rng = harness_of(tiny_checkpoint, engine, overlap), random.Random(f"{engine} {overlap}")
    for right in (0.9, rng.choice([0, 0.5, 1])):
        order = rng.sample(range(len(REQUESTS)), len(REQUESTS) if right == 0.9 else 3)
        requests, plain = [REQUESTS[n] for n in order], [answer for n in order for answer in alone[n]]
        drafted = run(harness, requests, guessing(harness, requests, plain, right, rng.random()))
        for ours, theirs in zip(drafted, plain, strict=True):
            assert (ours.error, ours.token_ids) == (None, theirs.token_ids)
            assert numbers(ours) == pytest.approx(numbers(theirs), abs=1e-4)
    counters = harness.core.stats().counters
    assert 0 < counters.accepted_draft_tokens < counters.draft_tokens
    assert sum(counters.accepted_by_position) == counters.accepted_draft_tokens
    assert bool(counters.preemptions) == (engine == "preempted")


def test_with_the_numba_kernels_drafts_do_not_move_a_logprob_by_one_bit(tiny_checkpoint, alone):
    if select_kernels(torch.device("cpu"), torch.float32).chosen["decode_attention"].candidate.backend != "numba":
        pytest.skip("this machine does not run the Numba kernels")
    harness = harness_of(tiny_checkpoint)
    for request in REQUESTS[1:7:2]:  # `alone` has run them, so both runs find the same prefix in the cache
        plain = run(harness, [request])
        drafted = run(harness, [request], guessing(harness, [request], plain, 0.9))
        assert [(each.token_ids, each.logprobs) for each in drafted] == [(e.token_ids, e.logprobs) for e in plain]


def test_right_drafts_save_steps_and_a_stop_token_among_them_ends_the_answer(tiny_checkpoint):
    harness, requests = harness_of(tiny_checkpoint), [(CONVERSATIONS[1], PARAMS)]
    (plain,), steps = run(harness, requests), harness.core.counters.steps
    stopping = [(CONVERSATIONS[1], dataclasses.replace(PARAMS, stop_token_ids=[stop := plain.token_ids[30]]))]
    (answer,) = run(harness, stopping, guessing(harness, requests, [plain], 1, lengths=[20]))
    assert answer.token_ids == plain.token_ids[: plain.token_ids.index(stop) + 1]
    assert harness.core.counters.steps - steps <= 3


def test_overlap_costs_drafting_sequences_no_steps(tiny_checkpoint):
    def steps(overlap):
        harness = harness_of(tiny_checkpoint, "plain", overlap)
        before = harness.core.counters.steps
        run(harness, [(messages, PARAMS) for messages in CONVERSATIONS[1:]], ScriptedDrafts(lambda sequence: [0]))
        return harness.core.counters.steps - before

    assert steps(overlap=True) <= steps(overlap=False) + 1


@pytest.mark.parametrize("fault", ["abort", "out of memory"])
def test_a_step_with_drafts_may_lose_a_sequence_or_be_thrown_away(tiny_checkpoint, monkeypatch, fault):
    harness = harness_of(tiny_checkpoint, "plain", True)
    requests = [(messages, dataclasses.replace(PARAMS, seed=n)) for n, messages in enumerate(CONVERSATIONS[1:])]
    plain, sample, faults = run(harness, requests), harness.sampler.sample, []

    def faulty(logits, sequences, slots, lengths, drafts, masks):
        if len(drafts) == 2 and not faults:
            faults.append(fault)
            if fault == "out of memory":
                raise MemoryError
            harness.core.post(Abort((sequences[0].seq_id,)))
        return sample(logits, sequences, slots, lengths, drafts, masks)

    monkeypatch.setattr(harness.sampler, "sample", faulty)
    first, second = run(harness, requests, guessing(harness, requests, plain, 0.8, lengths=[20]))
    assert faults and second.token_ids == plain[1].token_ids
    assert (first.token_ids == plain[0].token_ids) == (fault == "out of memory")
    assert [each.token_ids for each in run(harness, requests)] == [each.token_ids for each in plain]
