"""Tells a hung engine from a slow one, within seconds. The engine's own stall timeout takes minutes, since it kills."""

import contextlib
from collections import deque
from collections.abc import Iterable, Mapping

import psutil

TICK_S = 0.5
_LATE_TICKS = 2  # an engine reports twice a second, or after each step if that takes longer
_STILL_TICKS = 6
_STILL_CPU_S = 0.03  # a rank that uses less over those ticks is stopped, or blocked
# A rank spins while it waits for a GPU, so there only the time tells. No step takes nearly this long.
_LONGEST_GPU_STEP_S = 10.0
_SHARE_OF_STALL_TIMEOUT = 1 / 6


class Watchdog:
    """It counts in ticks, so that a pause of the whole replica is not taken for its engine's."""

    def __init__(self, on_gpu: bool, stall_timeout_s: float | None = None) -> None:
        self._on_gpu = on_gpu
        self._longest_step_s = max(_LONGEST_GPU_STEP_S, (stall_timeout_s or 0.0) * _SHARE_OF_STALL_TIMEOUT)
        self._silent_ticks = 0
        self._cpu_s: deque[Mapping[int, float]] = deque(maxlen=_STILL_TICKS + 1)
        self.hung = False

    @property
    def late_s(self) -> float:
        """How long the engine has been silent, or 0 if that is no longer than usual."""
        return self._silent_ticks * TICK_S if self._silent_ticks >= _LATE_TICKS else 0.0

    def tick(self, heard: bool, cpu_s: Mapping[int, float]) -> None:
        """Call it every `TICK_S`, with whether the engine has reported since, and each rank's CPU time by its pid."""
        self._cpu_s.append(cpu_s)
        self._silent_ticks = 0 if heard else self._silent_ticks + 1
        if heard:
            self.hung = False
        elif self._silent_ticks >= _STILL_TICKS:
            still = any(cpu_s[pid] - then < _STILL_CPU_S for pid, then in self._cpu_s[0].items() if pid in cpu_s)
            self.hung = self.hung or still or (self._on_gpu and self.late_s >= self._longest_step_s)


def cpu_seconds(pids: Iterable[int]) -> dict[int, float]:
    """The CPU time of each process that still runs."""
    seconds = {}
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = psutil.Process(pid).cpu_times()
            seconds[pid] = times.user + times.system
    return seconds
