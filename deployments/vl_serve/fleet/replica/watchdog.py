"""Tells a hung engine from a slow one, within seconds. The engine's own stall timeout takes minutes, since it kills."""

import contextlib
import math
from collections import deque
from collections.abc import Iterable, Mapping

import psutil

TICK_S = 0.5
_STILL_SHARE = 0.01  # of a core: a rank that uses less is stopped, or blocked
# Times `hang_timeout_s`. An engine reports twice a second, or after each step if that takes longer.
_LATE = 1 / 3
# The least that a busy engine is given for a step. A CPU's may compile kernels, or share its cores with decoders.
_GPU_STEP, _CPU_STEP = 3, 10
_ESTIMATES = 5  # a step may take this many times its estimate, which leaves out the length of the context


class Watchdog:
    """It counts in ticks, so that a pause of the whole replica is not taken for its engine's."""

    def __init__(self, hang_timeout_s: float, on_gpu: bool) -> None:
        self._timeout_s, self._on_gpu = hang_timeout_s, on_gpu
        self._silent_s = self._step_s = 0.0
        self._busy_s = 0.0  # the part of the silence in which the engine ran
        self._cpu_s: deque[Mapping[int, float]] = deque(maxlen=math.ceil(hang_timeout_s / TICK_S) + 1)
        self.hung = False
        self.stopped = False  # it is hung and uses no CPU time, so this is no slow step

    @property
    def late_s(self) -> float:
        """How long the engine has been silent, or 0 if that is no longer than usual."""
        return self._silent_s if self.hung or self._silent_s >= max(_LATE * self._timeout_s, 2 * TICK_S) else 0.0

    def tick(self, heard: bool, cpu_s: Mapping[int, float], step_s: float = 0.0) -> None:
        """Call it every `TICK_S`, with whether the engine has reported since, and each rank's CPU time by its pid.

        `step_s` is the estimate of the longest step that the open requests could make.
        """
        self._cpu_s.append(cpu_s)
        if heard:
            self._silent_s, self._busy_s, self._step_s = 0.0, 0.0, step_s
            self.hung = self.stopped = False
            return
        if not self.late_s:  # a request that comes later is not in the step
            self._step_s = max(self._step_s, step_s)
        self._silent_s += TICK_S
        # A rank spins while it waits for a GPU. On a CPU, the time that other programs take from it does not count.
        self._busy_s += TICK_S if self._on_gpu else min(self._least_used_s(ticks=1), TICK_S)
        if not self.stopped and self.late_s >= self._timeout_s:
            self.stopped = self._least_used_s(ticks=len(self._cpu_s)) < _STILL_SHARE * self._timeout_s
            least_s = (_GPU_STEP if self._on_gpu else _CPU_STEP) * self._timeout_s
            self.hung |= self.stopped or self._busy_s >= max(least_s, _ESTIMATES * self._step_s)

    def _least_used_s(self, ticks: int) -> float:
        """The CPU time of the idlest rank in the last ticks."""
        before, now = self._cpu_s[max(len(self._cpu_s) - 1 - ticks, 0)], self._cpu_s[-1]
        return min((now[pid] - seconds for pid, seconds in before.items() if pid in now), default=0.0)


def cpu_seconds(pids: Iterable[int]) -> dict[int, float]:
    """The CPU time of each process that still runs."""
    seconds = {}
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = psutil.Process(pid).cpu_times()
            seconds[pid] = times.user + times.system
    return seconds
