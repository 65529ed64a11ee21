"""Starts the ranks' processes, carries messages to and from the core, and notices when a rank dies or hangs."""

import contextlib
import logging
import os
import pickle
import platform
import queue
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Container
from multiprocessing.connection import Connection, wait
from pathlib import Path

from vl_engine.config.settings import EngineSettings
from vl_engine.errors import EngineDeadError, StartupError
from vl_engine.protocol.messages import Input, Output, Ready
from vl_engine.protocol.startup import (
    EXPANDABLE_SEGMENTS,
    CandidateCrashed,
    RankAssignment,
    StageStarted,
    StartupReport,
    TrialStarted,
)

logger = logging.getLogger(__name__)

# Not `multiprocessing`, which would run the user's script again in each rank unless it had a main guard.
_PROGRAM = "from vl_engine.core.process import main; main()"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ENVIRONMENT = {  # the user's own values win
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    # NCCL would register a graph's buffers as if each were one allocation, which an expandable segment is not.
    "NCCL_GRAPH_REGISTER": "0",
}
# Without this, torch's allocator cannot join the free blocks that steps and images of different sizes leave behind.
_ALLOCATOR_VARIABLES, _ALLOCATOR = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"), "expandable_segments:True"
_TICK_S = 0.5
TRIAL_TIMEOUT_S = 300  # for one candidate of the self-test, with its compilation, or for one timed stage


def log_report(report: StartupReport) -> None:
    if report.lines:
        logger.info("%s", "\n".join(report.lines))
    for warning in report.warnings:
        logger.warning("%s", warning)


def rank_environment(excluded: Container[str] = ()) -> dict[str, str]:
    # Under WSL2, expandable segments can pass their trial and fail once the card is fuller.
    refused = EXPANDABLE_SEGMENTS in excluded or "microsoft" in platform.release().lower()
    allocator = {} if refused or os.environ.keys() & _ALLOCATOR_VARIABLES else {_ALLOCATOR_VARIABLES[0]: _ALLOCATOR}
    return _ENVIRONMENT | allocator | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}


class Supervisor:
    def __init__(
        self,
        settings: EngineSettings,
        on_report: Callable[[StartupReport], None] = log_report,
        measure_rates: bool = False,
    ) -> None:
        self._settings, self._on_report, self._measure_rates = settings, on_report, measure_rates
        self._outbox: queue.SimpleQueue[bytes | Input | None] = queue.SimpleQueue()
        self._stall_timeout_s = 0.0
        self._excluded: dict[str, str] = {}  # the self-test's candidates that have stopped a rank, and how
        self._start_ranks()

    def wait_until_ready(self) -> Ready:
        """Waits as long as it takes, since weights may have to be downloaded.

        If a candidate of the self-test stops a rank, all the ranks start again without it.
        """
        while True:
            try:
                ready = self._read_until_ready()
                break
            except CandidateCrashed as crash:
                if crash.candidate_id in self._excluded:
                    raise
                self._on_report(StartupReport((), (f"{crash}. The ranks start again without it.",)))
                self._excluded[crash.candidate_id] = crash.reason
                self._stop_ranks()
                self._start_ranks()
        self._stall_timeout_s = ready.stall_timeout_s
        threading.Thread(target=self._write, name="engine-writer", daemon=True).start()
        return ready

    def send(self, message: bytes | Input) -> None:
        """Never waits: a thread of its own pickles the message, unless it is a pickle already, and writes it."""
        self._outbox.put(message)

    def receive(self) -> Output:
        """The core's next message. It speaks twice a second even when idle, so a long silence is a stall."""
        silence = 0.0  # counted in ticks, so that suspending the whole program does not look like a stall
        while not wait(self._connections, _TICK_S):
            silence += _TICK_S
            if silence > self._stall_timeout_s:
                raise EngineDeadError(f"The engine made no progress for {self._stall_timeout_s:g} s.")
        message = self._read()
        assert isinstance(message, Output)
        return message

    def stop(self) -> None:
        """Kills the ranks. They hold nothing worth saving, and one may be stuck in a collective."""
        self._outbox.put(None)
        self._stop_ranks()

    def _start_ranks(self) -> None:
        # It holds the ranks' rendezvous file, which NCCL needs again whenever it makes a communicator.
        self._folder = Path(tempfile.mkdtemp(prefix="vl-serve-ranks-"))
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []  # to each rank
        self._trials: dict[int, str | None] = {}  # the candidate that each rank is testing
        self._stages: dict[int, str | None] = {}  # the timed stage that each rank is in
        pairs = [socket.socketpair() for _ in range(self._settings.tensor_parallel_size - 1)]
        self._spawn([leader for leader, _ in pairs])
        for _, follower in pairs:
            self._spawn([follower])

    def _stop_ranks(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()
            assert process.stdin
            with contextlib.suppress(OSError):
                process.stdin.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _spawn(self, peers: list[socket.socket]) -> None:
        ours, theirs = socket.socketpair()
        rank, peer_fds = len(self._processes), tuple(peer.fileno() for peer in peers)
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, f"vl-serve rank {rank}"],
            stdin=subprocess.PIPE,
            pass_fds=(theirs.fileno(), *peer_fds),
            env=rank_environment(self._excluded),
        )
        self._processes.append(process)
        self._connections.append(Connection(ours.detach()))
        assert process.stdin
        store = self._folder / "store"
        assignment = RankAssignment(
            self._settings, rank, store, theirs.fileno(), peer_fds, self._excluded, self._measure_rates
        )
        pickle.dump(assignment, process.stdin)
        process.stdin.flush()
        for inherited in (theirs, *peers):
            inherited.close()

    def _read_until_ready(self) -> Ready:
        silence = 0.0
        while True:
            if not wait(self._connections, _TICK_S):
                silence += _TICK_S
                if silence > TRIAL_TIMEOUT_S:
                    self._raise_if_hung()
                continue
            silence = 0.0
            try:
                if isinstance(message := self._read(), Ready):
                    return message
            except EngineDeadError as error:
                raise self._crashed_candidate() or StartupError(f"The engine could not start. {error}") from None

    def _raise_if_hung(self) -> None:
        """Raises if a rank is at work that should not take long. Downloading and loading weights may."""
        for candidate in filter(None, self._trials.values()):
            raise CandidateCrashed(candidate, f"it did not finish in {TRIAL_TIMEOUT_S} s")
        for stage in filter(None, self._stages.values()):
            raise StartupError(f"Start-up made no progress for {TRIAL_TIMEOUT_S} s while {stage}.")

    def _crashed_candidate(self) -> CandidateCrashed | None:
        """A rank that was killed from outside, as for lack of memory, says nothing about its candidate."""
        for rank, candidate in self._trials.items():
            status = self._processes[rank].poll()
            if candidate and status and status < 0 and -status not in (signal.SIGKILL, signal.SIGTERM):
                return CandidateCrashed(candidate, f"the process died of {signal.Signals(-status).name}")
        return None

    def _read(self) -> Output | Ready | None:
        """Followers are heard first: once ready they speak only when they fail, and the core would echo that."""
        speaking = wait(self._connections[1:], 0) if len(self._connections) > 1 else []
        rank = self._connections.index(speaking[0]) if speaking else 0  # type: ignore[arg-type]
        try:
            message = self._recv(rank)
        except (EOFError, ConnectionError):
            if self._processes[rank].wait() < 0 and rank:  # the core would only report a broken collective
                raise self._exited(rank) from None
            raise self._reported_failure() or self._exited(self._signalled_rank(rank)) from None
        if isinstance(message, StartupError):
            raise message
        if isinstance(message, Exception):
            if not rank and (killed := self._killed_follower()):
                raise self._exited(killed)
            refusal = self._reported_failure()
            raise (
                refusal if isinstance(refusal, StartupError) else EngineDeadError(f"Rank {rank} failed with {message}")
            )
        return message

    def _recv(self, rank: int) -> Output | Ready | Exception | None:
        """None for news of the start, which is handled here."""
        message = self._connections[rank].recv()
        if isinstance(message, TrialStarted):
            self._trials[rank] = message.candidate_id
        elif isinstance(message, StageStarted):
            self._stages[rank] = message.description
        elif isinstance(message, StartupReport):
            self._on_report(message)
        else:
            return message
        return None

    def _killed_follower(self) -> int | None:
        """Waits a moment, since a killed follower's collective can break before its own connection does."""
        if len(self._connections) == 1 or not wait(self._connections[1:], _TICK_S):
            return None
        for rank, process in enumerate(self._processes[1:], 1):
            with contextlib.suppress(subprocess.TimeoutExpired):
                if process.wait(_TICK_S) < 0:
                    return rank
        return None

    def _reported_failure(self) -> Exception | None:
        """A failure that a rank has sent and that is still unread. One rank's failure ends the others in silence."""
        for rank, connection in enumerate(self._connections):
            with contextlib.suppress(EOFError, ConnectionError):
                while connection.poll():
                    if isinstance(message := self._recv(rank), StartupError):
                        return message
                    if isinstance(message, Exception):
                        return EngineDeadError(f"Rank {rank} failed with {message}")
        return None

    def _signalled_rank(self, otherwise: int) -> int:
        statuses = [process.poll() for process in self._processes]
        return next((rank for rank, status in enumerate(statuses) if status and status < 0), otherwise)

    def _exited(self, rank: int) -> EngineDeadError:
        status = self._processes[rank].returncode
        hint = " The system may have run out of memory." if status == -9 else ""
        return EngineDeadError(f"Rank {rank} exited with status {status}.{hint}")

    def _write(self) -> None:
        """As a stream of pickles. `Connection.send` would copy a large file, holding the GIL at both ends."""
        try:
            with open(self._connections[0].fileno(), "wb", closefd=False) as core:
                while message := self._outbox.get():
                    if isinstance(message, bytes):
                        core.write(message)
                    else:
                        pickle.dump(message, core, pickle.HIGHEST_PROTOCOL)
                    core.flush()
                    del message  # or a file would stay in memory until the next message
        except ConnectionError:
            pass  # the reader reports a core that has gone
        except Exception:
            self._processes[0].kill()  # a core that gets no more requests must not look healthy
            raise
