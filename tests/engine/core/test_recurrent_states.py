"""Recurrent states stay exact under everything that the engine does to a sequence, and are saved where it pays."""

import dataclasses
import itertools
import random
from functools import cache

import pytest
import torch

from testbed.drafts import ScriptedDrafts, free_drafts
from testbed.harness import Harness, greedy, user
from testbed.standins import Oracle, picture
from testbed.standins.qwen3_5 import cached_hybrid, mtp_oracle
from testbed.standins.right_head import cached_right_head
from tests.engine.core.test_out_of_memory import cramp
from tests.engine.core.test_several_tokens import numbers
from tests.engine.worker.two_ranks import two_ranks
from vl_engine import SamplingParams, StructuredOutputsParams
from vl_engine.core.warmup import warm_up
from vl_engine.errors import EngineDeadError
from vl_engine.protocol.messages import Abort, Submit
from vl_engine.protocol.request import Prompt
from vl_engine.worker.self_test import graph_errors

SYSTEM = {"role": "system", "content": "You describe harbours, boats and the weather, briefly. " * 2}
IMAGE = picture(1, 224, 192)
CONVERSATIONS = [
    [SYSTEM, user(IMAGE, "What is this?")],
    [SYSTEM, user(IMAGE, "And which colour is the boat on the left?")],
    [SYSTEM, user("Tell me about the harbour.")],
    [user("Hello")],
]
OPTIONS = [
    {"temperature": 0},
    {"frequency_penalty": 0.3},
    {"top_k": 7, "n": 2},
    {"temperature": 0.8, "stop_token_ids": list(range(100, 110))},
    {"structured_outputs": StructuredOutputsParams(regex="[a-z ]{50}")},
]
REQUESTS = [
    (messages, SamplingParams(seed=seed, max_tokens=44, logprobs=2, ignore_eos=True, **OPTIONS[seed % len(OPTIONS)]))
    for seed, messages in enumerate(CONVERSATIONS * 2)
]
ENGINES = {
    "roomy": {},
    "cramped": {"pages": 30, "state_slots": 5, "max_num_seqs": 3, "max_num_batched_tokens": 40, "max_model_len": 400},
    "padded as in graphs": {"capture": lambda run: run, "max_num_batched_tokens": 48, "max_num_seqs": 4},
}


def folder_of(head):
    return cached_right_head() if head else cached_hybrid()


@cache
def solo_answers(head):
    """With no cache, no draft and no other request."""
    harness = Harness(folder_of(head), enable_prefix_caching=False, enable_speculation=False)
    return [harness.answer_all([messages], params) for messages, params in REQUESTS]


def assert_same(ours, solo, whole=True):
    count = len(solo.token_ids) if whole else len(ours.token_ids)
    assert (ours.error, ours.token_ids) == (None, solo.token_ids[:count])
    assert numbers(ours) == pytest.approx(numbers(dataclasses.replace(solo, logprobs=solo.logprobs[:count])), abs=2e-4)


def run_mixture(harness, head, rng):
    """Requests arrive, get drafts of every kind, are preempted, lose their masks and are cancelled, all at random."""
    solos, futures, live, aborted = solo_answers(head), {}, [], set()
    masks = harness.core._masks

    def guess(sequence):
        future = futures[sequence.seed][len(sequence.tokens) - sequence.prompt_len :][: rng.choice([0, 0, 1, 4, 35])]
        return [token if rng.random() < 0.9 else rng.randrange(300) for token in future]

    def with_late_masks(batch):
        ready = type(masks).for_batch(masks, batch)
        for index in [index for index in ready if rng.random() < 0.1]:
            del ready[index]
            harness.core.scheduler.pause(batch.sampled[index])
            masks._queue([batch.sampled[index]])
        return ready

    harness.core.planner.proposer, masks.for_batch = ScriptedDrafts(guess, lambda: rng.random() < 0.3), with_late_masks
    for index in rng.sample(range(len(REQUESTS)), len(REQUESTS)):
        messages, params = REQUESTS[index]
        choices = harness.builder.draw_choices(params)
        futures |= {choice.seed: solo.token_ids for choice, solo in zip(choices, solos[index], strict=True)}
        live += zip(harness.submit(messages, params), solos[index], strict=True)
        for _ in range(rng.choice([0, 3, 12])):
            harness.step()
            if (event := rng.random()) < 0.04:
                aborted.add(victim := rng.choice(live)[0].seq_id)
                harness.core.post(Abort((victim,)))
            elif event < 0.15 and harness.core.scheduler.running:
                preempt_in_next_step(harness.core.scheduler)
    harness.finish()  # which checks that every page and slot is accounted for
    for answer, solo in live:
        assert_same(answer, solo, whole=answer.seq_id not in aborted)


def preempt_in_next_step(scheduler):
    def schedule(*arguments):
        del scheduler.schedule
        if scheduler.running:
            scheduler._preempt_last()
        return scheduler.schedule(*arguments)

    scheduler.schedule = schedule


@pytest.mark.parametrize(
    ("engine", "head", "overlap"),
    [
        ("roomy", True, True),
        ("cramped", False, True),
        ("padded as in graphs", True, True),
        *(
            pytest.param(engine, head, overlap, marks=pytest.mark.slow)
            for engine, head, overlap in [("cramped", True, True), ("cramped", True, False), ("roomy", False, False)]
        ),
    ],
)
def test_every_answer_equals_its_solo_answer_and_nothing_leaks(engine, head, overlap):
    harness = free_drafts(Harness(folder_of(head), async_scheduling=overlap, **ENGINES[engine]))
    for seed in range(2):
        run_mixture(harness, head, random.Random(f"{engine} {head} {overlap} {seed}"))
    counters = harness.core.stats().counters
    assert 0 < counters.accepted_draft_tokens < counters.draft_tokens
    assert counters.preemptions and counters.cached_prompt_tokens


def test_the_mixture_notices_a_rejected_draft_that_stays_in_the_state(monkeypatch):
    harness = Harness(cached_hybrid())
    replay = harness.model.decoder.replay
    monkeypatch.setattr(
        harness.model.decoder, "replay", lambda cache, batch, kept: replay(cache, batch, kept.clamp(min=2))
    )
    harness.core.planner.proposer = ScriptedDrafts(lambda sequence: [7])
    with pytest.raises(AssertionError):
        assert_same(harness.answer(*REQUESTS[0]), solo_answers(False)[0][0])


@pytest.mark.parametrize("place", ["layer", "head"])
def test_running_out_of_memory_in_any_step_leaves_no_half_advanced_state(place):
    harness, state = free_drafts(Harness(cached_right_head(), async_scheduling=True, max_num_batched_tokens=64)), {}
    decoder = harness.model.decoder
    cramp(
        decoder.layers[1] if place == "layer" else decoder.mtp.layer,
        "mlp",
        lambda *_: next(state["calls"]) == state["at"],
    )
    for failing in range(0, 15, 2):
        state |= {"calls": itertools.count(), "at": failing}
        harness.pool.unpublish(range(harness.pool.size))
        for checkpoint in list(harness.cache.states.checkpoints.values()):
            harness.cache.states.discard(checkpoint)
        answers = [harness.submit(*request)[0] for request in REQUESTS[:2]]
        harness.finish()
        for answer, (solo,) in zip(answers, solo_answers(True), strict=False):
            assert_same(answer, solo)
    assert harness.core.counters.out_of_memory == 8


@pytest.mark.parametrize("caching", [True, False])
def test_choices_share_one_prefill(caching):
    harness = Harness(cached_hybrid(), enable_prefix_caching=caching)
    answers = harness.answer_all([Prompt(list(range(150)))], SamplingParams(n=3, seed=1, max_tokens=1))
    assert [each.report.cached_tokens for each in answers] == [0, 144, 144]


def test_an_answer_that_fails_over_goes_on_as_it_would_have():
    harness, (messages, params), (solo,) = Harness(cached_hybrid()), REQUESTS[1], solo_answers(False)[1]
    post = harness.core.post

    def resumed(submit):
        choice = dataclasses.replace(submit.request.choices[0], output_ids=tuple(solo.token_ids[:20]))
        post(Submit(dataclasses.replace(submit.request, choices=(choice,)), submit.seq_ids))

    harness.core.post = resumed
    assert harness.answer(messages, params).token_ids == solo.token_ids[20:]


@pytest.mark.parametrize("seed", range(3))
def test_the_next_turn_resumes_from_a_state_that_was_saved_among_unread_drafts(seed):
    harness = free_drafts(Harness(cached_right_head(), async_scheduling=True))
    solo = Harness(cached_right_head(), enable_prefix_caching=False, enable_speculation=False)
    tokens = list(range(20))
    for turn in range(3):
        params = SamplingParams(seed=seed, max_tokens=32, logprobs=2, ignore_eos=True)
        ours, expected = (each.answer(Prompt(tokens), params) for each in (harness, solo))
        assert_same(ours, expected)
        assert ours.report.cached_tokens == 32 * turn
        tokens = tokens + ours.token_ids
    assert 0 < harness.core.counters.accepted_draft_tokens < harness.core.counters.draft_tokens


def test_logits_that_are_not_finite_leave_no_checkpoint(monkeypatch):
    harness = Harness(cached_hybrid())
    merge = harness.model.vision.merge
    with monkeypatch.context() as patch:
        patch.setattr(harness.model.vision, "merge", lambda batch: (merge(batch)[0].fill_(torch.nan),))
        assert "not finite" in str(harness.answer(*REQUESTS[0]).error)
    assert not harness.cache.states.checkpoints
    for _ in range(2):
        assert_same(harness.answer(*REQUESTS[0]), solo_answers(False)[0][0])


def test_an_idle_engine_notices_a_lost_state_slot():
    harness = Harness(cached_hybrid())
    harness.cache.states.allocate()
    with pytest.raises(EngineDeadError, match="63 are blank, 0 are checkpoints and 1 are held"):
        harness.core.check_idle()


def recomputed(answer, earlier):
    """The tokens that the answer's prompt shares with earlier requests and their answers, and that were no hit."""

    def content(each):
        keys = {span.start: span.media.key for span in each.prompt.spans}
        return [(token, keys.get(index)) for index, token in enumerate(each.prompt.token_ids + each.token_ids)]

    ours = content(answer)[: len(answer.prompt.token_ids)]
    shared = max(sum(1 for _ in itertools.takewhile(bool, map(tuple.__eq__, ours, content(each)))) for each in earlier)
    return shared - answer.report.cached_tokens, shared


def test_the_second_question_about_a_1080p_image_prefills_only_what_is_new():
    harness, image = Harness(cached_hybrid()), picture(2, 1920, 1080)
    first = harness.answer([SYSTEM, user(image, "What is this? Say all that you see, in order. " * 3)])
    second = harness.answer([SYSTEM, user(image, "Which colour is it?")])
    again, shared = recomputed(second, [first])
    assert shared > 2000 and again <= 32


@pytest.mark.slow
@pytest.mark.parametrize("keeps_answers", [True, False], ids=["answers sent back", "answers rewritten"])
def test_each_step_of_an_agent_prefills_only_what_is_new_with_few_slots(keeps_answers):
    settings = {"pages": 1024, "state_slots": 8, "max_num_seqs": 2, "async_scheduling": True}
    harness = free_drafts(
        Harness(cached_hybrid(mtp=True, experts=False, text=(("max_position_embeddings", 16384),)), **settings)
    )
    harness.core.planner.head.most = 1
    messages, answers = [SYSTEM], []
    for step in range(30):
        prompt = harness.prompt([*messages, turn := user(picture(step, 192, 128), "Go on.")])
        if answers and keeps_answers:  # token for token, which the text of a random model's answer would not be
            prompt = with_history(prompt, answers[-1], harness.prompt([turn]))
        answers.append(harness.answer(prompt, greedy(70 if step % 10 == 1 else 5)))
        messages += [turn, {"role": "assistant", "content": "I click."}]
        if step:
            again, shared = recomputed(answers[-1], answers[-2:-1])
            assert shared >= len(answers[-2].prompt.token_ids) and again <= 64


def test_an_agent_that_keeps_only_its_last_screenshots_computes_again_only_from_the_one_that_it_drops():
    harness, answers = Harness(cached_hybrid()), []
    action = {"role": "assistant", "content": "I click on the blue button beside the boat, and then I wait. " * 3}
    for step in range(6):
        turns = [user(picture(old, 192, 128) if old > step - 3 else "Omitted.", "Go on.") for old in range(step + 1)]
        messages = [SYSTEM, *(each for turn in turns for each in (turn, action))][:-1]
        answers.append(harness.answer(messages, greedy(1)))
    assert max(recomputed(later, [earlier])[0] for earlier, later in itertools.pairwise(answers)) <= 32


def test_a_flood_of_short_prompts_does_not_evict_the_checkpoint_that_saves_a_long_one():
    harness, rng = Harness(cached_hybrid(), state_slots=6, max_num_seqs=2), random.Random(0)
    document = Prompt(rng.choices(range(300), k=900))
    harness.answer(document, greedy(1))
    for _ in range(12):
        harness.answer(latest := Prompt(rng.choices(range(300), k=40)), greedy(1))
    assert [harness.answer(each, greedy(1)).report.cached_tokens for each in (latest, document)] == [32, 896]


def with_history(prompt, last, turn):
    history = last.prompt.token_ids + last.token_ids
    spans = tuple(dataclasses.replace(span, start=span.start + len(history)) for span in turn.spans)
    points = (*prompt.branch_points[:1], len(history) + len(turn.token_ids))
    return dataclasses.replace(
        prompt, token_ids=history + turn.token_ids, spans=last.prompt.spans + spans, branch_points=points
    )


def test_a_branch_that_no_template_announces_is_saved_once_it_has_been_seen():
    harness, document = Harness(cached_hybrid()), random.Random(0).choices(range(300), k=200)
    answers = [harness.answer(Prompt(document + [question] * 60), greedy(1)) for question in range(3)]
    assert [answer.report.cached_tokens for answer in answers] == [0, 0, 192]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_right_head_gives_three_or_more_tokens_a_step_and_no_step_waits_for_the_host(overlap):
    harness, waits = free_drafts(Harness(cached_right_head(), async_scheduling=overlap)), []
    harness.core.planner.proposer = ScriptedDrafts(lambda sequence: [], waits=lambda: False)
    harness.core.rates.observe_wait = lambda seconds, _: waits.append(seconds)
    answer = harness.answer(*REQUESTS[0])
    assert_same(answer, solo_answers(True)[0][0])
    assert len(answer.token_ids) / harness.core.counters.steps >= 3
    assert set(waits) == {None}


@torch.inference_mode()
def test_the_engines_guesses_are_those_of_transformers_head_and_a_useless_head_is_dropped():
    folder = cached_hybrid(mtp=True, experts=False)
    harness, guessed = free_drafts(Harness(folder, async_scheduling=True, max_num_batched_tokens=24)), {}
    head, model = harness.core.planner.head, Oracle(folder).model
    read, oracle = head.read, mtp_oracle(folder, model)
    head.read = lambda sampled, guesses: (guessed.update({len(sampled[0].tokens): guesses[0]}), read(sampled, guesses))
    answer = harness.answer(Prompt(list(range(40))), greedy(160))
    for length in range(41, 60):
        tokens = (answer.prompt.token_ids + answer.token_ids)[:length]
        hidden = model.model(input_ids=torch.tensor([tokens[:-1]])).last_hidden_state
        for _ in range(3):
            positions = torch.arange(1, len(tokens))[None]
            last = oracle.forward_layer(0, hidden, positions, None, input_ids=torch.tensor([tokens[1:]]))[:, -1:]
            hidden, tokens = torch.cat([hidden, last], dim=1), [*tokens, int(oracle.shared_head(last).argmax())]
        assert guessed[length] == tokens[length:]
    assert not any(guessed[length] for length in range(180, 199) if length % 64 > 45)


def test_the_warm_up_runs_the_states_and_the_head():
    settings = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "max_num_batched_patches": 256}
    harness = Harness(cached_right_head(), mm_processor_kwargs={"max_pixels": 64 * 1024}, **settings)
    assert warm_up(harness.make_core, harness.limits)


@pytest.mark.parametrize("skipped", [None, "_run_padded", "_next_pass"])
def test_the_self_test_notices_a_graph_that_does_not_settle_drafts_or_advance_the_head(skipped):
    def capture(run):
        return (lambda: None) if run.func.__name__ == skipped else run

    harness = Harness(cached_right_head(), capture=capture, max_num_seqs=2, max_num_batched_tokens=16)
    for pages in harness.worker.model_runner.kv_cache._layers.values():
        for each in pages:
            each.fill_(float("nan"))  # as unwritten memory may be, which would make both sides alike
    errors = [error for step, error in graph_errors(harness.worker).items() if step.startswith("the end")]
    assert len(errors) == 2 and all(error > 0.1 if skipped else error == 0 for error in errors)


def cramp_head(harness):
    calls = itertools.count()
    cramp(harness.model.decoder.mtp.layer.mlp.down_proj, "_product", lambda _: next(calls) in (0, 5, 20))


def cramp_head_and_pad(harness):
    harness.worker.capture_graphs(lambda run: run)
    cramp_head(harness)


@pytest.mark.slow
@pytest.mark.parametrize("padded", [False, True], ids=["eager", "padded as in graphs"])
def test_two_ranks_agree_on_drafts_and_states_even_if_ones_head_runs_out_of_memory(tmp_path, padded):
    change = cramp_head_and_pad if padded else cramp_head
    with two_ranks(cached_right_head(), tmp_path / "store", "data", change, async_scheduling=True) as (harness, _):
        if padded:
            harness.worker.capture_graphs(lambda run: run)
        run_mixture(free_drafts(harness), True, random.Random(0))
    assert harness.core.counters.out_of_memory == 3 and harness.core.counters.accepted_draft_tokens
