"""The pool of child processes in which native code reads untrusted input, under limits on time and memory."""

import contextlib
import functools
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import CancelledError
from multiprocessing.connection import wait
from typing import Any

import psutil

from vl_engine.cores import usable_cores
from vl_engine.errors import EngineError, RequestError

QUICK_NICENESS = 5  # running streams come first
_PATIENCE_S = 120  # beyond its CPU time, for a child on a busy machine or a slow disk
_POLL_S = 0.01
_BUSY_WAIT_S = 0.02  # for a child to become free, before one more is started
_CROWDED_WAIT_S = 0.25  # the same once each core has a child, when one more would only get past slow calls
_IDLE_S = 300.0  # a child that has had no call for this long ends
_TOO_BUSY = "The server is too busy to read the input. Try again."


class ChildCrashError(Exception):
    """The input made the child crash."""


class ChildMemoryError(ChildCrashError):
    """The child was stopped for taking too much memory."""


class Child:
    """A process that has imported `module`. It ends when its parent does."""

    def __init__(self, module: str, niceness: int) -> None:
        self.last_key: Hashable = None
        self.last_used = time.monotonic()
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", "vl_engine.inputs.child_program", module, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,  # libraries quote the input there
                stderr=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(),),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
                process_group=0,  # Ctrl-C is for the parent
            )
        self._stream, self.process = self._socket.makefile("rwb"), psutil.Process(self._popen.pid)
        with self._stopping_on_errors():
            self.process.nice(os.nice(0) + niceness)
            if not wait([self._socket], _PATIENCE_S):
                raise EngineError(_TOO_BUSY)
            self._receive(math.inf)

    @property
    def is_running(self) -> bool:
        return self._popen.poll() is None

    def call(
        self, name: str, arguments: tuple, seconds: float, memory: int, wanted: Callable[[], bool] = lambda: True
    ) -> Any:
        """Passes on the function's result or RequestError, or raises TimeoutError, ChildCrashError or CancelledError.

        `seconds` are of CPU time, so the outcome does not depend on how busy the machine is. Memory is polled, not
        capped by an rlimit: a library may survive a failed allocation here, and then make the same one in an engine.
        """
        deadline = time.monotonic() + seconds + _PATIENCE_S
        with self._stopping_on_errors():
            seconds_before, memory_before = self.usage()
            pickle.dump((name, arguments), self._stream, pickle.HIGHEST_PROTOCOL)
            self._stream.flush()
            while not wait([self._socket], _POLL_S):
                seconds_now, memory_now = self.usage()
                if not wanted():
                    raise CancelledError
                if time.monotonic() > deadline:
                    raise EngineError(_TOO_BUSY)
                if seconds_now - seconds_before > seconds:
                    raise TimeoutError
                if memory_now - memory_before > memory:
                    raise ChildMemoryError
            return self._receive(seconds)

    def usage(self) -> tuple[float, int]:
        """Its CPU seconds so far, and its bytes of memory."""
        return sum(self.process.cpu_times()[:2]), self.process.memory_info().rss

    def stop(self) -> None:
        self._popen.kill()
        self._popen.wait()
        for end in (self._stream, self._socket, self._popen.stdin):
            with contextlib.suppress(OSError):
                end.close()  # type: ignore[union-attr]

    def _receive(self, seconds: float) -> Any:
        result, trace, used_s = pickle.load(self._stream)
        if trace:
            raise EngineError("The input could not be read.") from RuntimeError(trace)
        if used_s > seconds:  # it ended between two polls
            raise TimeoutError
        if isinstance(result, RequestError):
            raise result
        return result

    @contextlib.contextmanager
    def _stopping_on_errors(self) -> Iterator[None]:
        """Input that failed or was refused may have left the child in any state."""
        try:
            yield
        except BaseException as error:
            self.stop()
            if not isinstance(error, EOFError | ConnectionError | pickle.UnpicklingError | psutil.Error):
                raise
            if (status := self._popen.returncode) >= 0 or -status in (signal.SIGKILL, signal.SIGTERM):
                raise EngineError("The process that read the input was stopped. Try again.") from None
            raise ChildCrashError from None


class ChildPool:
    """Starting Python costs far more than most calls do, so a child serves later calls too.

    A child is started at once while the cores that this process may use outnumber them. Beyond that, one is started
    only for a call that would wait behind slow ones, so the callers' threads bound them.
    """

    def __init__(self, module: str, niceness: int) -> None:
        self._module, self._niceness = module, niceness
        self.idle: list[Child] = []
        self._started: list[Child] = []  # `_starting` guards it
        self._lock = threading.Condition()
        self._starting = threading.Lock()  # one at a time, since the first to start may be enough for quick calls

    @contextlib.contextmanager
    def lend(self, most_idle_bytes: int, key: Hashable = None) -> Iterator[Child]:
        """Prefers a child that was last lent for `key`. One that is left with over `most_idle_bytes` ends."""
        child = self._take(key)
        try:
            yield child
        finally:
            if child.is_running and child.usage()[1] <= most_idle_bytes:
                child.last_key, child.last_used = key, time.monotonic()
                with self._lock:
                    self.idle.append(child)
                    self._lock.notify()
            else:
                child.stop()

    def _take(self, key: Hashable) -> Child:
        if child := self._take_idle(key, 0):
            return child
        deadline = time.monotonic() + _CROWDED_WAIT_S
        with self._starting:
            self._started = [each for each in self._started if each.is_running]
            is_crowded = len(self._started) >= usable_cores()
            if child := self._take_idle(key, max(_BUSY_WAIT_S, deadline - time.monotonic() if is_crowded else 0)):
                return child
            self._started.append(child := Child(self._module, self._niceness))
        threading.Thread(target=self._stop_when_idle, args=(child,), name="vl-child-idle", daemon=True).start()
        return child

    def _take_idle(self, key: Hashable, seconds: float) -> Child | None:
        with self._lock:
            while self._lock.wait_for(lambda: self.idle, seconds):
                child = max(self.idle, key=lambda each: (each.last_key == key, each.last_used))
                self.idle.remove(child)
                if child.is_running:
                    return child
                child.stop()
        return None

    def _stop_when_idle(self, child: Child) -> None:
        while child.is_running:
            time.sleep(_IDLE_S / 10)
            with self._lock:
                if child in self.idle and time.monotonic() - child.last_used > _IDLE_S:
                    self.idle.remove(child)
                    child.stop()


def pool_of(module: str, niceness: int = QUICK_NICENESS) -> ChildPool:
    return _pool(module, niceness, os.getcwd(), os.getpid())


@functools.cache
def _pool(module: str, niceness: int, folder: str, pid: int) -> ChildPool:
    """A child reads relative paths from the folder in which it started, and a fork must not share its parent's."""
    return ChildPool(module, niceness)
