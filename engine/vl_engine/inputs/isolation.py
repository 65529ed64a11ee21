"""Runs native code on untrusted input in a child process, under limits on its time and memory."""

import contextlib
import io
import os
import pickle
import pkgutil
import resource
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, cast

from vl_engine.errors import EngineError, RequestError

_QUICK_WORKERS, _SLOW_WORKERS = 6, 2
QUICK_NICENESS, _SLOW_NICENESS = 5, 15  # running streams come first
PATIENCE_S = 120  # beyond its CPU time, for a child on a busy machine or a slow disk
_IDLE_S = 60.0
_MOST_IDLE_BYTES = 192 * 2**20  # a larger child is ended, so that the next call has nearly all its memory


class ChildCrashError(Exception):
    """The child process crashed, or was killed for taking too much memory."""


class IsolatedRunner:
    """Runs calls in child processes, so that quick ones never wait for slow ones.

    A call first gets `quick_s` of CPU time. If that is too little it starts again, in a queue of its own and at a lower
    priority, with all its time. A call that is cancelled before it starts is never made.
    """

    def __init__(self, name: str, quick_s: float) -> None:
        self._quick_s = quick_s
        self._quick = ThreadPoolExecutor(_QUICK_WORKERS, name)
        self._slow = ThreadPoolExecutor(_SLOW_WORKERS, f"{name}-slow")

    async def run(self, function: str, *arguments: Any, seconds: float, memory: int) -> tuple[Any, bool]:
        """The result of `run_isolated`, and whether it was slow."""
        import asyncio  # each child imports this module, and would take a quarter longer

        call, loop = partial(run_isolated, function, *arguments, memory=memory), asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._quick, partial(call, seconds=min(seconds, self._quick_s))), False
        except TimeoutError:
            if seconds <= self._quick_s:
                raise
        return await loop.run_in_executor(self._slow, partial(call, seconds=seconds, niceness=_SLOW_NICENESS)), True


def run_isolated(function: str, *arguments: Any, seconds: float, memory: int, niceness: int = QUICK_NICENESS) -> Any:
    """Calls "module:name", and passes on its result or its RequestError, or raises TimeoutError or ChildCrashError.

    Starting Python costs far more than most calls do, so a child that has answered waits a while for the next one.
    """
    kind = function, niceness, os.getcwd()
    child = _idle.take(kind) or _Child(niceness)
    try:
        result, is_small = child.call(function, arguments, seconds, memory)
    except BaseException:
        child.end()
        raise
    if is_small and not isinstance(result, RequestError):  # a file that was refused may have left it in any state
        _idle.keep(kind, child)
    else:
        child.end()
    if isinstance(result, RequestError):
        raise result
    return result


class _Child:
    """It ends by itself when its parent does, since its input is then closed."""

    def __init__(self, niceness: int) -> None:
        command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=child_environment()
        )
        own = os.getpriority(os.PRIO_PROCESS, 0)
        with contextlib.suppress(ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, self._process.pid, own + niceness)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, function: str, arguments: tuple[Any, ...], seconds: float, memory: int) -> tuple[Any, bool]:
        """The result, and whether the child is still small.

        `seconds` are of CPU time, so the outcome does not depend on how busy the machine is. Memory is polled, not
        capped by an rlimit: a library may survive a failed allocation here, and then make the same one in an engine.
        """
        import psutil

        child, deadline, done = self._process, time.monotonic() + seconds + PATIENCE_S, threading.Event()
        assert child.stdin and child.stdout
        fault: Exception = ChildCrashError()

        def watch() -> None:
            nonlocal fault
            with contextlib.suppress(psutil.Error):
                while not done.wait(0.01):
                    if sum(process.cpu_times()[:2]) - spent > seconds:
                        fault = TimeoutError()
                    elif time.monotonic() > deadline:
                        fault = EngineError("The server is too busy to check the input. Try again.")
                    elif process.memory_info().rss <= memory:
                        continue
                    return child.kill()

        watcher, call = threading.Thread(target=watch, daemon=True), pickle.dumps((function, arguments))
        try:
            process = psutil.Process(child.pid)
            spent = sum(process.cpu_times()[:2])
            watcher.start()
            child.stdin.write(call)
            child.stdin.flush()
            result, trace, used_s = pickle.load(child.stdout)
            done.set()
            watcher.join()  # so that it cannot kill the child during a later call
            is_small = process.memory_info().rss <= _MOST_IDLE_BYTES
        except (OSError, EOFError, pickle.UnpicklingError, psutil.Error) as error:
            self.end(patience_s=1)
            if child.returncode < 0:
                raise fault from None
            raise EngineError("The input could not be checked.") from error
        finally:
            done.set()
        if trace:
            raise EngineError("The input could not be checked.") from RuntimeError(trace)
        if used_s > seconds:  # it ended between two polls
            raise TimeoutError
        return result, is_small

    def end(self, patience_s: float = 0) -> None:
        with contextlib.suppress(OSError), self._process:  # which closes the pipes, and waits
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(patience_s)
            self._process.kill()


class _IdleChildren:
    """At most one of each kind."""

    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self._children: dict[Hashable, tuple[_Child, threading.Timer]] = {}
        self._lock = threading.Lock()

    def take(self, kind: Hashable, only: _Child | None = None) -> _Child | None:
        with self._lock:
            if kind not in self._children or only not in (None, self._children[kind][0]):
                return None
            child, timer = self._children.pop(kind)
        timer.cancel()
        if child.is_alive:
            return child
        child.end()
        return None

    def keep(self, kind: Hashable, child: _Child) -> None:
        timer = threading.Timer(_IDLE_S, self._expire, (kind, child))
        timer.daemon = True
        with self._lock:
            if self._children.setdefault(kind, (child, timer))[0] is child:
                return timer.start()
        child.end()

    def _expire(self, kind: Hashable, child: _Child) -> None:
        if self.take(kind, only=child):
            child.end()


_idle = _IdleChildren()


def child_environment() -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}


def _run_child() -> None:
    # Half the stack of an engine's threads, so that what passes here cannot overflow there.
    stack, ceiling = resource.getrlimit(resource.RLIMIT_STACK)
    halved = 2**20 if stack == resource.RLIM_INFINITY else stack // 2
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    while cast(io.BufferedReader, sys.stdin.buffer).peek(1):
        sys.stdout.buffer.write(_answer((halved, ceiling)))
        sys.stdout.buffer.flush()


def _answer(stack_limits: tuple[int, int]) -> bytes:
    """The next call's result, any traceback and its CPU time, pickled. Nothing of its input outlives it."""
    started, result, trace = time.process_time(), None, ""
    try:
        function, arguments = pickle.load(sys.stdin.buffer)
        call = pkgutil.resolve_name(function)
        resource.setrlimit(resource.RLIMIT_STACK, stack_limits)
        result = call(*arguments)
    except RequestError as error:
        result = error
    except Exception:
        trace = traceback.format_exc()
    return pickle.dumps((result, trace, time.process_time() - started))


if __name__ == "__main__":
    _run_child()
