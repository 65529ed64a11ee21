"""A prompt's logprobs equal transformers', however the prompt comes to be computed."""

import dataclasses
import itertools
import math

import pytest
import torch

from testbed.harness import Harness, greedy, user
from testbed.standins import picture
from testbed.standins.oracle import Oracle
from tests.engine.core.test_out_of_memory import cramp
from vl_engine import EngineError
from vl_engine.protocol.messages import Submit
from vl_engine.protocol.request import Choice, Prompt

CONVERSATIONS = [
    [user("Look:", picture(1, 168, 140), "What is this? " * 3)],
    [user("Tell me about the harbour. " * 3)],
]
SCORED = greedy(4, prompt_logprobs=3)


@pytest.fixture(scope="module")
def expected(tiny_checkpoint):
    oracle = Oracle(tiny_checkpoint)
    return [oracle.prompt_logprobs(messages) for messages in CONVERSATIONS]


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def make(request, tiny_checkpoint):
    return lambda **settings: Harness(tiny_checkpoint, async_scheduling=request.param, **settings)


def assert_scored(answer, reference, alternatives=3):
    first, *entries = answer.prompt_logprobs
    assert answer.error is None and first is None
    for token, entry, row in zip(answer.prompt.token_ids[1:], entries, reference, strict=True):
        assert entry.chosen == pytest.approx(row[token].item(), abs=1e-3)
        assert (row > row[token] + 1e-3).sum() < entry.rank <= (row > row[token] - 1e-3).sum()
        assert [value for _, value in entry.top] == pytest.approx(row.topk(alternatives).values.tolist(), abs=1e-3)
        assert all(abs(value - row[other]) < 1e-3 for other, value in entry.top)


@pytest.mark.parametrize("options", [{}, {"max_num_batched_tokens": 17}, {"capture": lambda run: run}])
def test_chunked_cached_and_beside_other_requests_they_equal_transformers(make, expected, options):
    harness = make(**options)
    plain = harness.answer_all(CONVERSATIONS, greedy(4))  # so their pages are cached
    (beside,) = harness.submit(CONVERSATIONS[1], greedy(30))
    harness.step()
    (first,), (second,) = map(harness.submit, CONVERSATIONS, (SCORED, greedy(4, prompt_logprobs=0)))
    harness.finish()
    assert_scored(first, expected[0])
    assert_scored(second, expected[1], alternatives=0)
    assert [first.token_ids, second.token_ids] == [answer.token_ids for answer in plain]
    assert beside.token_ids[:4] == plain[1].token_ids and beside.prompt_logprobs is None
    assert (first.report.cached_tokens, first.report.cached_media) == (0, (True,))


def test_only_the_first_choice_computes_them_and_the_others_share_its_pages(make, expected):
    harness = make(max_num_batched_tokens=24)
    first, *others = harness.answer_all(CONVERSATIONS[:1], dataclasses.replace(SCORED, n=3))
    assert_scored(first, expected[0])
    assert all(other.prompt_logprobs is None and other.report.cached_tokens for other in others)


def test_preemption_at_any_step_loses_and_repeats_none(make, expected):
    harness = make(max_num_batched_tokens=20)
    for steps in range(1, 8):
        (answer,) = harness.submit(CONVERSATIONS[1], SCORED)
        for _ in range(steps):
            harness.step()
        if harness.core.scheduler.running:
            harness.core.scheduler._preempt_last()
        harness.finish()
        assert_scored(answer, expected[1])
    assert harness.core.scheduler.preemptions >= 4


def test_running_out_of_memory_in_any_block_changes_none(make, expected):
    harness, state = make(max_num_batched_tokens=48), {}
    cramp(harness.model.decoder.lm_head, "_product", lambda _: next(state["calls"]) == state["failing"])
    for failing in range(5):
        state |= {"calls": itertools.count(), "failing": failing}
        assert_scored(harness.answer(CONVERSATIONS[0], SCORED), expected[0])
    assert harness.core.counters.out_of_memory == 5


def test_no_more_logits_are_held_at_once_than_the_plan_allows(make):
    harness, rows = make(max_num_seqs=4), []
    cramp(harness.model.decoder.lm_head, "_product", lambda hidden: rows.append(len(hidden)))
    answer = harness.answer(Prompt([5] * 100), greedy(1, prompt_logprobs=1))
    assert rows == [32, 32, 32, 3, 1] and len(list(answer.prompt_logprobs)) == 100
    assert list(harness.answer(Prompt([5]), SCORED).prompt_logprobs) == [None]


def test_a_choice_that_resumes_after_a_failover_does_not_compute_them_again(make):
    harness = make()
    request = harness.builder.request("moved", Prompt([5] * 40), SCORED)
    resumed = dataclasses.replace(request, choices=(Choice(0, 0, output_ids=(7,)),))
    for each, owes in ((request, True), (resumed, False)):
        (sequence,) = harness.core._factory.sequences(Submit(each, (0,)))
        assert (sequence.scores is not None, sequence.reusable_pages) == (owes, 0 if owes else 2)


def test_a_nan_among_them_fails_the_request(make):
    harness = make()
    head = harness.model.decoder.lm_head
    real = head._product
    head._product = lambda hidden: real(hidden) if len(hidden) == 1 else torch.full_like(real(hidden), math.nan)
    answer = harness.answer(CONVERSATIONS[1], SCORED)
    assert type(answer.error) is EngineError and "not finite" in str(answer.error)
