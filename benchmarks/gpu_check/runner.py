"""Runs stages in a child process, so that one which crashes or hangs costs the others nothing."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
_EXIT_TIMEOUT_S = 10


class StageRunner:
    """It has one child at a time. A stage ends it if it raises, crashes, hangs or names another process."""

    def __init__(self, size: str) -> None:
        self._size = size
        self._name: str | None = None  # of the running child
        self._cleanup = ExitStack()

    def run(self, module: str, process: str, limit_s: float, keep: Callable[[str, dict[str, Any]], None]) -> str:
        """Gives each result to `keep` as it arrives, and returns the stage's status."""
        deadline, status = time.monotonic() + limit_s, "passed"
        if process != self._name:
            self._start(process)
        try:
            self._connection.send(module)
            while (left_s := deadline - time.monotonic()) > 0 and self._connection.poll(left_s):
                if (message := self._connection.recv()) is None:
                    return status
                name, result = message
                keep(name, result)
                if not result.get("ok", True):
                    status = "failed"
                elif name == "skipped" and status == "passed":
                    status = "skipped"
            status = "timed out"
        except (EOFError, ConnectionError):
            status = "failed"
            keep("exit", {"ok": False, "status": self._process.wait()})
        self.close()
        return status

    def close(self) -> None:
        self._name = None
        self._cleanup.close()

    def _start(self, name: str) -> None:
        self.close()
        # The child's files go with it. So do the self-test's cached times, so that every candidate is run again.
        scratch = self._cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        paths = [ROOT / "engine", ROOT / "kernels", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            "TMPDIR": scratch,
            "XDG_CACHE_HOME": scratch,
        }
        self._connection, theirs = Pipe()
        self._cleanup.enter_context(self._connection)
        with theirs:
            command = [sys.executable, "-m", "benchmarks.gpu_check.stage", self._size, str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, cwd=ROOT, env=environment, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self._cleanup.callback(self._kill)
        self._name = name

    def _kill(self) -> None:
        """With the engines' ranks. They hold the GPU's memory until they have exited, which the next stage needs."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        deadline = time.monotonic() + _EXIT_TIMEOUT_S
        while _has_live_process(self._process.pid) and time.monotonic() < deadline:
            time.sleep(0.05)


def _has_live_process(process_group: int) -> bool:
    """A zombie counts only while one of its threads is still releasing what it held."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            fields = Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()
            state, group, threads = fields[0], int(fields[2]), int(fields[17])
            if group == process_group and (state != "Z" or threads > 1):
                return True
    return False
