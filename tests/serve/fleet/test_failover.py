import dataclasses

import pytest

from vl_engine.protocol.request import Choice, Prompt, Report, Request, Timings, Update
from vl_engine.sampling_params import SamplingParams
from vl_serve.fleet.failover import MAX_DRAINS, QUARANTINE_S, Quarantine, RetryBudget, StreamProgress
from vl_serve.fleet.replica.cost import RequestProfile
from vl_serve.fleet.replica.messages import EngineLost

REQUEST = Request(
    "r", Prompt([1, 2, 3]), SamplingParams(n=3, max_tokens=10), tuple(Choice(i, 40 + i) for i in range(3))
)


def test_the_remainder_holds_the_unfinished_choices_with_their_seeds_and_tokens():
    progress = StreamProgress(REQUEST)
    for update in (Update(0, [7]), Update(1, [8], finish_reason="stop"), Update(0, [9, 9])):
        progress.add(update, 0.0)
    remainder = progress.remainder()
    assert remainder.choices == (Choice(0, 40, (7, 9, 9)), Choice(2, 42, ()))
    assert RequestProfile.of(remainder)[:2] == (6, 2)
    assert not progress.finished


def test_a_resumed_choice_reports_its_first_prefill_and_its_whole_generation():
    progress = StreamProgress(REQUEST)
    progress.add(Update(0, [7], report=Report(0, (False,), Timings(prefill=2.0))), 10.0)
    progress.remainder()
    again = Report(48, (True,), Timings(prefill=0.1, generation=1.0))
    first, last = Update(0, [8], report=again), Update(0, [9], finish_reason="length", report=again)
    progress.add(first, 14.0)
    progress.add(last, 15.0)
    assert first.report is None
    assert last.report == Report(0, (False,), Timings(prefill=2.0, generation=5.0))


@pytest.mark.parametrize(
    ("drained", "progressed", "retries"),
    [
        pytest.param(False, False, 1, id="it kills each engine at once"),
        pytest.param(False, True, 3, id="engines die as it runs"),
        pytest.param(True, False, MAX_DRAINS, id="replicas are drained"),
    ],
)
def test_retries_are_bounded(drained, progressed, retries):
    budget, allowed = RetryBudget(), []
    for _ in range(20):
        budget.add_loss(
            drained, progressed, None if drained else EngineLost("", "this request" if budget.isolated else None)
        )
        allowed.append(budget.allow_retry(max_failovers=3))
    assert allowed == [True] * retries + [False] * (20 - retries)


def test_quarantine_knows_a_request_by_its_content_and_forgets_it():
    quarantine = Quarantine()
    quarantine.add(REQUEST, 0.0)
    assert quarantine.holds(dataclasses.replace(REQUEST, id="retry", choices=(Choice(0, 99),)), 1.0)
    assert not quarantine.holds(dataclasses.replace(REQUEST, prompt=Prompt([1, 2, 4])), 1.0)
    assert not quarantine.holds(dataclasses.replace(REQUEST, prompt=Prompt([1, 2, 3], salt=b"another tenant")), 1.0)
    assert not quarantine.holds(REQUEST, QUARANTINE_S)
