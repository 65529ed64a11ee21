"""A child that has answered takes the next call, and one that has failed does not."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from testbed.clusters import wait_until
from vl_engine.errors import EngineError
from vl_engine.inputs import children
from vl_engine.inputs.children import ChildCrashError
from vl_engine.inputs.isolation import run_isolated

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


def test_an_idle_child_is_ended(monkeypatch, tmp_path):
    monkeypatch.setattr(children, "_IDLE_S", 0.01)
    monkeypatch.chdir(tmp_path)  # for a new child
    first = evaluate(PID)
    wait_until(lambda: not psutil.pid_exists(first))
    assert evaluate(PID) != first


def test_a_child_ends_with_its_parent_even_in_a_call_that_never_lets_go_of_the_gil(tmp_path):
    endless = f"open({str(tmp_path / 'pid')!r}, 'w').write(str({PID})) and all(iter(object, 1))"
    program = "import sys, vl_engine.inputs.isolation as i; i.run_isolated('builtins:eval', sys.argv[1], {}, "
    with subprocess.Popen([sys.executable, "-c", program + "seconds=60, memory=2**30)", endless]) as parent:
        try:
            wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
            child = psutil.Process(int((tmp_path / "pid").read_text()))
        finally:
            parent.kill()

    def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    try:
        wait_until(has_ended, 30)
    finally:
        if not has_ended():
            child.kill()


def test_a_child_that_never_starts_is_given_up(monkeypatch, tmp_path):
    (tmp_path / "never_imported.py").write_text("import time; time.sleep(600)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(children, "_PATIENCE_S", 0.05)
    before = psutil.Process().children()
    with pytest.raises(EngineError, match="too busy"):
        run_isolated("never_imported:any", seconds=1, memory=2**30)
    assert set(psutil.Process().children()) <= set(before)


def test_a_child_writes_nothing_to_the_output_of_its_parent(monkeypatch, tmp_path, capfd):
    monkeypatch.chdir(tmp_path)  # for a new child
    evaluate("[__import__('os').write(stream, b'private') for stream in (1, 2)]")
    assert capfd.readouterr() == ("", "")


def test_the_pool_is_crowded_by_the_cores_that_this_process_may_use(monkeypatch):
    pool, waits = children.ChildPool("builtins", 0), []
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    monkeypatch.setattr(children, "_CROWDED_WAIT_S", 1000)
    monkeypatch.setattr(pool, "_take_idle", lambda _, seconds: waits.append(seconds))
    with pool.lend(0), pool.lend(0):
        assert waits[1] < 1 < waits[3]
