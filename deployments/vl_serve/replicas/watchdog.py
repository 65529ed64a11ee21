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
_LONGEST_GPU_STEP = 3  # a rank spins while it waits for a GPU, so there only the time tells


class Watchdog:
    """It counts in ticks, so that a pause of the whole replica is not taken for its engine's."""

    def __init__(self, hang_timeout_s: float, on_gpu: bool) -> None:
        self._timeout_s, self._on_gpu = hang_timeout_s, on_gpu
        self._silent_s = 0.0
        self._cpu_s: deque[Mapping[int, float]] = deque(maxlen=math.ceil(hang_timeout_s / TICK_S) + 1)
        self.hung = False

    @property
    def late_s(self) -> float:
        """How long the engine has been silent, or 0 if that is no longer than usual."""
        return self._silent_s if self.hung or self._silent_s >= max(_LATE * self._timeout_s, 2 * TICK_S) else 0.0

    def tick(self, heard: bool, cpu_s: Mapping[int, float]) -> None:
        """Call it every `TICK_S`, with whether the engine has reported since, and each rank's CPU time by its pid."""
        self._cpu_s.append(cpu_s)
        self._silent_s = 0.0 if heard else self._silent_s + TICK_S
        if heard:
            self.hung = False
        elif not self.hung and self.late_s >= self._timeout_s:
            used_s = [cpu_s[pid] - before for pid, before in self._cpu_s[0].items() if pid in cpu_s]
            still = min(used_s, default=0.0) < _STILL_SHARE * self._timeout_s
            self.hung = still or (self._on_gpu and self._silent_s >= _LONGEST_GPU_STEP * self._timeout_s)


def cpu_seconds(pids: Iterable[int]) -> dict[int, float]:
    """The CPU time of each process that still runs."""
    seconds = {}
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = psutil.Process(pid).cpu_times()
            seconds[pid] = times.user + times.system
    return seconds
