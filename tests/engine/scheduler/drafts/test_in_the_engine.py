"""The speculator in an engine: each source saves steps, and no answer changes."""

import dataclasses

import pytest

from testbed.harness import Harness, user
from vl_engine import SamplingParams, StructuredOutputsParams
from vl_engine.core.rates import RateEstimator
from vl_engine.protocol.messages import Submit
from vl_engine.scheduler.drafts.proposer import StepCost
from vl_engine.scheduler.drafts.speculator import Speculator

MESSAGES = [user("Tell me about the harbour.")]
PARAMS = SamplingParams(seed=2, temperature=2, max_tokens=60, min_tokens=60, frequency_penalty=0.3)
KEYS = ("the number of boats in the harbour", "the colour of the lighthouse door")
SCHEMA = {"properties": {key: {"type": "boolean"} for key in KEYS}, "required": KEYS, "additionalProperties": False}


@pytest.fixture(scope="module", params=[False, True], ids=["in turn", "overlapped"])
def harness(request, tiny_checkpoint):
    return Harness(tiny_checkpoint, async_scheduling=request.param, speculative_config={"method": "suffix"})


@pytest.fixture
def answer(harness, monkeypatch):
    """Returns the new tokens, and the steps that they took. The costs are fixed, so that no clock decides a test."""
    monkeypatch.setattr(RateEstimator, "step_cost", lambda *_: StepCost(0.02, 0.001, 0.001))
    speculator = Speculator(
        harness.settings, harness.checkpoint.eos_token_ids, harness.limits.max_logits, pytest.fail, 0
    )
    post = harness.core.post

    def answer(params=PARAMS, *, drafts=True, salt=b"", prediction=(), delivered=()):
        def post_changed(submit):
            choices = (dataclasses.replace(submit.request.choices[0], output_ids=tuple(delivered)),)
            request = dataclasses.replace(submit.request, prediction_ids=tuple(prediction), choices=choices)
            post(Submit(request, submit.seq_ids))

        monkeypatch.setattr(harness.core, "post", post_changed)
        harness.core.planner.proposer, before = speculator if drafts else None, harness.core.counters.steps
        result = harness.answer(dataclasses.replace(harness.prompt(MESSAGES), salt=salt), params)
        assert result.error is None and not speculator._drafters
        return result.token_ids, harness.core.counters.steps - before

    return answer


def test_a_prediction_saves_steps_also_after_a_failover(answer):
    plain, _ = answer(drafts=False)
    prediction = [*plain[:30], 7, 10**6, *plain[33:]]
    tokens, steps = answer(prediction=prediction)
    assert tokens == plain and steps < 25
    tokens, steps = answer(prediction=prediction, delivered=plain[:20], salt=b"another replica")
    assert tokens == plain[20:] and steps < 22


def test_an_earlier_answer_saves_steps_under_its_own_salt_alone(answer):
    (first, _), (again, few), (other, many) = (answer(salt=salt) for salt in (b"ours", b"ours", b"theirs"))
    assert first == again == other
    assert few < 15 and many > 50


def test_the_tokens_that_a_grammar_forces_save_steps_also_after_a_failover(answer):
    constraint = StructuredOutputsParams(json=SCHEMA | {"type": "object"}, disable_any_whitespace=True)
    params = SamplingParams(seed=1, max_tokens=200, structured_outputs=constraint)
    (plain, _), (tokens, steps) = answer(params, drafts=False), answer(params)
    assert tokens == plain and steps < 0.7 * len(plain)
    assert answer(params, delivered=plain[:5], salt=b"another replica")[0] == plain[5:]
