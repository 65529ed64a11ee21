"""A child that has answered takes the next call, and one that has failed does not."""

import os
import signal

import psutil
import pytest

from testbed.clusters import wait_until
from vl_engine.errors import EngineError
from vl_engine.inputs import isolation
from vl_engine.inputs.isolation import ChildCrashError, run_isolated

PID = "__import__('os').getpid()"


def evaluate(expression, seconds=10, memory=2**30):
    return run_isolated("builtins:eval", expression, {}, seconds=seconds, memory=memory)


def test_a_child_takes_the_next_call_with_all_its_time():
    first = evaluate(PID)
    busy = "next(1 for t in [__import__('time').process_time] for s in [t()] for _ in iter(int, 1) if t() - s > 0.3)"
    assert [evaluate(busy, seconds=0.5) for _ in range(2)] == [1, 1]
    assert evaluate(PID) == first != os.getpid()


@pytest.mark.parametrize(
    ("expression", "error"),
    [("1 / 0", EngineError), ("__import__('os').abort()", ChildCrashError), ("all(iter(object, 1))", TimeoutError)],
)
def test_a_child_that_failed_is_replaced(expression, error):
    first = evaluate(PID)
    with pytest.raises(error):
        evaluate(expression, seconds=0.2)
    assert not psutil.pid_exists(first) and evaluate(PID) != first


def test_a_child_that_died_while_idle_fails_no_call():
    os.kill(first := evaluate(PID), signal.SIGKILL)
    wait_until(lambda: psutil.Process(first).status() == psutil.STATUS_ZOMBIE)
    assert evaluate(PID) != first


def test_an_idle_child_is_ended(monkeypatch):
    monkeypatch.setattr(isolation, "_IDLE_S", 0.01)
    first = evaluate(PID)
    wait_until(lambda: not psutil.pid_exists(first))
    assert evaluate(PID) != first
