"""A step that runs out of memory preempts or fails requests, and never the engine."""

import itertools

import pytest
import torch

from testbed.harness import Harness, greedy, user
from testbed.standins import picture
from vl_engine import EngineError, SamplingParams
from vl_engine.errors import EngineDeadError
from vl_engine.scheduler.budget import TokenBudget

CONVERSATIONS = [
    [user(picture(1, 168, 168), "What is this?")],
    [user(picture(1, 168, 168), "And which colour is it?")],
    [user("Tell me about the harbour.")],
]
SEEDED = SamplingParams(seed=2, max_tokens=24, ignore_eos=True, top_p=0.9, repetition_penalty=1.3)


@pytest.fixture(scope="module")
def expected(tiny_checkpoint):
    return [answer.token_ids for answer in Harness(tiny_checkpoint).answer_all(CONVERSATIONS, SEEDED)]


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def make(request, tiny_checkpoint):
    return lambda **settings: Harness(tiny_checkpoint, async_scheduling=request.param, **settings)


def cramp(owner, name, fails):
    """Makes a layer or a method run out of memory whenever `fails` is true of its arguments."""
    real = getattr(owner, name)

    def cramped(*arguments):
        if fails(*arguments):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(*arguments)

    setattr(owner, name, cramped)


@pytest.mark.parametrize("caching", [True, False])
def test_steps_shrink_until_they_fit_and_no_unfilled_page_is_reused(make, expected, caching):
    harness = make(enable_prefix_caching=caching)
    cramp(harness.model.decoder.layers[0], "mlp", lambda x, *_: len(x) > 5)  # before the second layer writes its keys
    for _ in range(2):
        assert [answer.token_ids for answer in harness.answer_all(CONVERSATIONS, SEEDED)] == expected
    assert harness.core.counters.out_of_memory and harness.core.scheduler.preemptions


@pytest.mark.parametrize("place", ["layer", "sampler"])
def test_a_failure_in_any_one_step_changes_no_answer(make, expected, place):
    harness, state = make(max_num_batched_tokens=40, enable_prefix_caching=True), {}
    owner, name = (harness.model.decoder.layers[0], "mlp") if place == "layer" else (harness.sampler, "sample")
    cramp(owner, name, lambda *_: next(state["calls"]) == state["failing"])
    for failing in range(0, 22, 3 if place == "sampler" else 1):
        state |= {"calls": itertools.count(), "failing": failing}
        harness.pool.unpublish(range(harness.pool.size))
        before = harness.core.counters.out_of_memory
        assert [answer.token_ids for answer in harness.answer_all(CONVERSATIONS, SEEDED)] == expected
        assert harness.core.counters.out_of_memory == before + 1


def test_a_request_that_does_not_fit_even_alone_fails_alone(make, expected):
    harness = make()
    cramp(harness.sampler, "sample", lambda logits, sequences, *_: any(each.params.logprobs for each in sequences))
    (greedy_for_memory,) = harness.submit([user("Hello")], greedy(logprobs=20))
    assert [answer.token_ids for answer in harness.answer_all(CONVERSATIONS, SEEDED)] == expected
    assert type(greedy_for_memory.error) is EngineError and "out of memory" in str(greedy_for_memory.error)


def test_the_encoder_gets_the_memory_of_idle_embeddings_and_takes_a_video_pair_by_pair(make):
    harness, frames = make(), [picture(n, 84, 84) for n in range(8)]
    harness.answer(CONVERSATIONS[0])
    (idle,), video = (
        harness.worker.encoder_runner.embeddings,
        [{"role": "user", "content": [{"type": "video", "video": frames}]}],
    )
    cramp(
        harness.model.vision.blocks[1],
        "mlp",
        lambda x, *_: idle in harness.worker.encoder_runner.embeddings or len(x) > 64,
    )
    for messages in [user(picture(2, 112, 112))], video:
        assert harness.answer(messages).token_ids == make().answer(messages).token_ids


def test_an_error_that_is_not_about_memory_is_not_swallowed(make):
    harness = make()
    harness.model.decoder.layers[0].mlp = lambda *_: torch.ones(2) @ torch.ones(3)
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        harness.answer(CONVERSATIONS[2])


def test_the_budget_grows_back_and_waits_longer_each_time_that_fails():
    budget, waits = TokenBudget(64), []
    budget.shrink(64)
    for _ in range(3):
        waits.append(next(steps for steps in itertools.count() if budget.count_step() or budget.tokens == 64))
        budget.shrink(64)
    assert waits == [16, 32, 64]


@pytest.mark.parametrize(
    ("leak", "message"),
    [
        (lambda harness: harness.pool.allocate(), "255 of 256 pages are free, and 1 are held"),
        (lambda harness: (cache := harness.core.scheduler.embeddings).hold(*cache), "still held"),
        (
            lambda harness: harness.worker.encoder_runner.embeddings.update({b"stray": None}),
            "not those that the scheduler",
        ),
    ],
)
def test_an_idle_engine_notices_a_leak(tiny_checkpoint, leak, message):
    harness = Harness(tiny_checkpoint)
    harness.answer(CONVERSATIONS[0])
    leak(harness)
    with pytest.raises(EngineDeadError, match=message):
        harness.core.check_idle()
