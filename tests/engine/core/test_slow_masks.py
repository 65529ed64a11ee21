"""Token masks that are slow, held up here for as long as a test likes, delay only their own request."""

import dataclasses
import threading

import numpy as np
import pytest

from testbed.drafts import ScriptedDrafts
from testbed.harness import Harness, greedy, user
from testbed.standins import picture
from tests.engine.core.test_slow_inputs import step_until
from tests.engine.inputs.shorthand import opened
from tests.engine.structured.test_grammar import allowed, compiler
from vl_engine import SamplingParams, StructuredOutputsParams
from vl_engine.core import mask_scheduler
from vl_engine.protocol.messages import Abort
from vl_engine.structured import grammar
from vl_engine.structured.grammar import LarkGrammar, Matcher

AMBIGUOUS = "start: x\nx: x x x | x x | C\nC: /[a-z ]/"
HELLO = [user("Hello")]


def letters(param="structured_outputs"):
    return LarkGrammar(grammar=f"start: /[a-z ]{{200}}/ // {param}", param=param)


def test_other_requests_go_on_while_a_mask_is_computed(tiny_checkpoint, monkeypatch):
    release, fill, masks = threading.Event(), Matcher.fill, []

    def held_up(matcher, row):
        if matcher._param == "slow":
            masks.append(row)
            assert len(masks) < 10 or release.wait(30)
        fill(matcher, row)

    monkeypatch.setattr(Matcher, "fill", held_up)
    harness = Harness(tiny_checkpoint)
    *slow, aborted = harness.submit(HELLO, greedy(structured_outputs=letters("slow"), n=4))
    step_until(harness, lambda: len(masks) >= 10)
    others = harness.submit(HELLO, greedy(n=2))
    step_until(harness, lambda: all(len(answer.token_ids) == 8 for answer in others))
    [constrained] = harness.submit(HELLO, greedy(structured_outputs=letters()))
    step_until(harness, lambda: constrained.token_ids)
    assert all(len(answer.token_ids) < 8 and not answer.error for answer in slow)
    harness.core.post(Abort((aborted.seq_id,)))
    release.set()
    harness.finish()
    assert [answer.token_ids for answer in slow] == [constrained.token_ids] * 3


@pytest.mark.parametrize("overlapped, pages, drafted", [(False, 256, True), (True, 256, False), (True, 9, True)])
@pytest.mark.parametrize("limit", ["_QUICK_S", "_STEP_WAIT_S"])
def test_late_masks_change_no_answer(tiny_checkpoint, monkeypatch, limit, overlapped, pages, drafted):
    def answers(**settings):
        harness = Harness(tiny_checkpoint, async_scheduling=overlapped, max_model_len=128, **settings)
        prompt = harness.prompt([user(picture(0))])
        ends_in_an_image = dataclasses.replace(prompt, token_ids=prompt.token_ids[: prompt.spans[-1].end])
        options = {"max_tokens": 20, "temperature": 1, "seed": 0, "frequency_penalty": 1}
        params = SamplingParams(**options, n=2, prompt_logprobs=0, structured_outputs=letters())
        submitted = harness.submit(HELLO, params) + harness.submit(HELLO, SamplingParams(**options))
        submitted += harness.submit(ends_in_an_image, SamplingParams(**options, structured_outputs=letters()))
        harness.finish()
        assert submitted[0].prompt_logprobs and not any(answer.error for answer in submitted)
        return [answer.token_ids for answer in submitted]

    expected = answers()
    monkeypatch.setattr(mask_scheduler, limit, -1e-3)
    monkeypatch.setattr(grammar, "_QUICK_CALL_S", -1)

    def guess(sequence):
        return expected[sequence.seq_id][len(sequence.tokens) - sequence.prompt_len :][:2]

    assert answers(pages=pages, proposer=ScriptedDrafts(guess) if drafted else None) == expected


def test_a_grammar_that_stays_slow_fails_alone(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr(mask_scheduler, "_QUICK_S", 0)
    harness = Harness(tiny_checkpoint, grammar_timeout_s=1e-9)
    slow = harness.submit(HELLO, greedy(structured_outputs=StructuredOutputsParams(grammar=AMBIGUOUS), n=2))
    [other] = harness.submit(HELLO)
    harness.finish()
    assert all("grammar_timeout_s" in str(answer.error) for answer in slow) and len(other.token_ids) == 8


def test_only_a_mask_waits_for_a_grammar_that_another_thread_is_using():
    params, [letter] = StructuredOutputsParams(grammar='start: "a" "b"'), opened()[1].encode("a")
    matcher, other = compiler().compile(params), compiler().compile(params)
    with other._lock:
        assert not matcher.allows(letter) and not matcher.forced()
        matcher.accept(letter)
        fork = matcher.fork()
    assert np.array_equal(allowed(matcher), opened()[1].encode("b")) and allowed(fork) == allowed(matcher)
