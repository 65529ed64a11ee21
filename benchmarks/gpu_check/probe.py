"""The check's way into a rank's process: it notes what the rank does, and runs the check's functions between steps.

On a GPU the rank is otherwise the one that users get. On a CPU, graphs and the one-shot all-reduce get stand-ins.
"""

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection, Listener
from typing import Any, NamedTuple

import torch

from benchmarks.gpu_check.peak_memory import PeakMemory
from benchmarks.gpu_check.sizes import StepLoad
from vl_engine.core import startup
from vl_engine.core.loop import EngineCore
from vl_engine.planning.limits import EngineLimits
from vl_engine.planning.memory import MemoryPlan
from vl_engine.protocol.stats import Counters
from vl_engine.protocol.step import StepInputs
from vl_engine.scheduler.budget import TokenBudget
from vl_engine.worker import all_reduce, graphs
from vl_engine.worker.worker import Worker
from vl_kernels import ALL_GRAPHS, KernelTrial

SOCKET = "probe"  # in the ranks' private folder
TOTAL_BYTES = "GPU_CHECK_TOTAL_BYTES"  # this variable makes a rank take its card for one of that size
_ARRIVAL_TIMEOUT_S = 20


class LoggedStep(NamedTuple):
    launched_at: float
    load: StepLoad
    replayed: bool


class StartupFindings(NamedTuple):
    limits: EngineLimits
    plan: MemoryPlan
    trials: list[KernelTrial]  # rank 0's
    all_reduce_times: list[tuple[str, int, float]]  # candidate, bytes, seconds


class RankProbe:
    """Rank 0, as the check's functions see it. They run on the core's thread."""

    def __init__(self, core: EngineCore, findings: StartupFindings) -> None:
        self.core, self.worker, self.findings = core, core.executor.worker, findings
        self.memory = PeakMemory(self.worker.model.copier.device)
        self.warm_up_peak = self.memory.read()
        self._graphs = self.worker.model_runner.graphs, self.worker.encoder_runner.graphs
        self._steps: list[LoggedStep] = []
        self._replays = {"decoder": 0, "vision": 0}
        self._awaited_requests = 0
        core.planner.proposer = None  # random weights repeat themselves, so drafts would flatter every time
        self._head, core.planner.head = core.planner.head, None
        core.step = partial(self._step, core.step)
        self.worker.model_runner.forward = partial(self._forward, self.worker.model_runner.forward)
        for kind, captured in zip(self._replays, self._graphs, strict=True):
            if captured:
                captured.replay = partial(self._replay, kind, captured.replay)

    def startup_findings(self) -> StartupFindings:
        return self.findings

    def take_log(self) -> tuple[list[LoggedStep], int]:
        """The decoder's steps and the number of the ViT's replays, since the last call."""
        log = self._steps, self._replays["vision"]
        self._steps, self._replays["vision"] = [], 0
        return log

    def counters(self) -> Counters:
        return self.core.stats().counters

    def use_graphs(self, on: bool) -> None:
        """Only for an engine of one rank."""
        self.worker.model_runner.graphs, self.worker.encoder_runner.graphs = self._graphs if on else (None, None)

    def use_head(self, guesses: int | None) -> None:
        """The MTP head makes so many guesses in every step, whatever they gain. None leaves it out."""
        assert self._head
        self.core.planner.head = None if guesses is None else self._head
        self._head.length = guesses or 0
        self._head.choose_length = lambda sequences, cost: guesses or 0

    def limit_step_tokens(self, tokens: int | None) -> None:
        """As --max-num-batched-tokens would. None restores the engine's own budget."""
        self.core.scheduler._budget = TokenBudget(tokens or self.findings.limits.step_tokens)

    def await_requests(self, count: int) -> None:
        """No step runs until so many more requests have arrived, so that they are batched alike every time."""
        self._awaited_requests = self.core.counters.requests + count

    def serve(self, listener: Listener) -> None:
        with listener.accept() as connection:
            try:
                while True:
                    self.core._inbox.put(partial(self._answer, connection, *connection.recv()))
            except (EOFError, ConnectionError):
                return

    def _answer(self, connection: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        """An error stops the rank, with its traceback."""
        connection.send(function(self, *arguments))

    def _step(self, step: Callable[[], bool]) -> bool:
        while self.core.counters.requests < self._awaited_requests:
            assert self.core.wait(_ARRIVAL_TIMEOUT_S), "the awaited requests did not arrive"
        return step()

    def _forward(self, forward: Callable[[StepInputs], bool], inputs: StepInputs) -> bool:
        launched_at, replays = time.perf_counter(), self._replays["decoder"]
        fitted = forward(inputs)
        load = StepLoad(int(inputs.num_decodes), len(inputs.kv_slots))
        self._steps.append(LoggedStep(launched_at, load, self._replays["decoder"] > replays))
        return fitted

    def _replay(self, kind: str, replay: Callable[..., Any], *arguments: Any) -> Any:
        self._replays[kind] += 1
        return replay(*arguments)


class ProbedStartup(startup.RankStartup):
    def start_worker(self, *arguments: Any) -> Worker:
        if self._device.type == "cpu":
            _install_cpu_stand_ins()
        self._trials: list[KernelTrial] = []
        self._all_reduce_times: list[tuple[str, int, float]] = []
        report_trials, seconds_of = self._channel.report_trials, all_reduce.seconds_of

        def note_trials(lines: list[str], trials: list[KernelTrial], device: str) -> None:
            self._trials += trials
            report_trials(lines, trials, device)

        def note_seconds(candidate: all_reduce.AllReduce, x: torch.Tensor) -> float:
            name = torch.distributed.get_backend() if candidate is torch.distributed.all_reduce else "one_shot"
            self._all_reduce_times.append((str(name), x.nbytes, seconds := seconds_of(candidate, x)))
            return seconds

        self._channel.report_trials, all_reduce.seconds_of = note_trials, note_seconds
        return super().start_worker(*arguments)

    def start_core(self, *arguments: Any) -> tuple[EngineCore, Any]:
        core, ready = super().start_core(*arguments)
        probe = RankProbe(core, StartupFindings(self._limits, self.plan(), self._trials, self._all_reduce_times))
        listener = Listener(str(self._assignment.rendezvous.with_name(SOCKET)), "AF_UNIX")
        threading.Thread(target=probe.serve, args=(listener,), daemon=True).start()
        return core, ready


def install() -> None:
    """In a rank's process, before its program."""
    startup.RankStartup = ProbedStartup
    if total := os.environ.get(TOTAL_BYTES):
        mem_get_info = torch.cuda.mem_get_info
        torch.cuda.mem_get_info = lambda device=None: (mem_get_info(device)[0], int(total))


def _install_cpu_stand_ins() -> None:
    """A "replay" runs the captured function again, on the graph's padded buffers, which any kernel allows."""
    from testbed import plants

    graphs.capture_for = lambda device: lambda run: run
    startup.capturable_graphs = lambda kernels, dtype: ALL_GRAPHS
    plants.one_shot()
