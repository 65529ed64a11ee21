"""Times a candidate on a GPU, and keeps the times on disk so that a later start makes the same choice without them."""

import hashlib
import json
import math
import statistics
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from importlib import metadata
from itertools import pairwise
from pathlib import Path

import torch

from vl_kernels.device import device_name
from vl_kernels.folders import cache_folder
from vl_kernels.selection.candidates import KernelTarget

WARM_UP_RUNS = 3
TIMED_RUNS = 7
RUNS_IN_A_GRAPH = 32
SOURCE = Path(__file__).parents[1]


def can_time(device: torch.device) -> bool:
    """A CPU has one sensible order of candidates, and the timing cases would take it minutes."""
    return device.type == "cuda"


def median_seconds(run: Callable[[], object]) -> float:
    """Between CUDA events. The runs are queued without a pause, so the host's time counts only if the GPU waits."""
    for _ in range(WARM_UP_RUNS):
        run()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(TIMED_RUNS + 1)]
    events[0].record()
    for event in events[1:]:
        run()
        event.record()
    events[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(events)) / 1000


def replayed_seconds(run: Callable[[], object]) -> float:
    """One run and a small matrix product before it, as a graph replays them in a decode step."""
    x, weight = (torch.zeros(rows, 2048, device="cuda", dtype=torch.bfloat16) for rows in (1, 2048))

    def after_a_product() -> None:
        torch.nn.functional.linear(x, weight)
        run()

    after_a_product()  # compiles, which cannot happen during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(RUNS_IN_A_GRAPH):
            after_a_product()
    return median_seconds(graph.replay) / RUNS_IN_A_GRAPH


class TimingCache:
    """Seconds by candidate id, in a file for each card, dtype, model shape and version of the software.

    It only orders the candidates, so a file that is missing, damaged or cannot be written costs time and no more.
    """

    def __init__(self, target: KernelTarget) -> None:
        self._target = target

    def get(self, candidate_id: str) -> float | None:
        return self._seconds.get(candidate_id)

    def put(self, candidate_id: str, seconds: float) -> None:
        self._seconds[candidate_id] = seconds
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path.parent) as folder:  # other ranks write the same file
                draft = Path(folder, self._path.name)
                draft.write_text(json.dumps(self._seconds, indent=1))
                draft.replace(self._path)

    @cached_property
    def _seconds(self) -> dict[str, float]:
        try:
            stored = json.loads(self._path.read_text())
            return {name: value for name, value in stored.items() if isinstance(value, float) and 0 < value < math.inf}
        except (OSError, ValueError, AttributeError):
            return {}

    @cached_property
    def _path(self) -> Path:
        target = self._target
        triton_versions = [package.version for package in metadata.distributions(name="triton")]
        key = device_name(target.device), target.dtype, target.shapes, torch.__version__, triton_versions
        digest = hashlib.sha256(repr(key).encode())
        for file in sorted(SOURCE.rglob("*.py")):
            digest.update(file.read_bytes())
        return cache_folder("kernel-times") / f"{digest.hexdigest()[:32]}.json"
