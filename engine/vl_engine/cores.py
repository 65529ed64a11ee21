"""How many cores this process may keep busy. It needs no library, since the engine runs on stock torch images."""

import math
import os
from pathlib import Path

_CPU_MAX = Path("/sys/fs/cgroup/cpu.max")  # a container's quota and period in cgroup v2, or "max" for no quota


def usable_cores() -> int:
    """It heeds the process's affinity and a container's CPU quota. torch and `os` count cores that the quota denies."""
    cores = len(os.sched_getaffinity(0))
    if not _CPU_MAX.exists():
        return cores
    quota, period = _CPU_MAX.read_text().split()
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))
