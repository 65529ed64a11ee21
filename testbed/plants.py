"""Faults, and the graph recorder, to plant in a rank's own process. The variable PLANT lists these functions' names."""

import dataclasses
import os
import resource
import sys
import time
import weakref
from pathlib import Path

import torch.distributed as dist

from vl_kernels.reference.activation import swiglu
from vl_kernels.selection import runner, table
from vl_kernels.selection.candidates import KernelCandidate

FOLDER = Path(__file__).with_name("planted")  # for PYTHONPATH
FATAL_SEED = 666
CACHE_ROOM = 2**30  # what `measured_card` leaves for the KV cache on its fullest rank


def recorder():
    """Replays steps with the recorder, and writes the kind of each replay to the file that REPLAYS names."""
    from testbed.graph_recorder import record
    from vl_engine.worker import graphs

    def noting(replay, kind):
        def noted(self, inputs, shape):
            with open(os.environ["REPLAYS"], "a") as file:
                print(kind(inputs, shape), file=file)
            return replay(self, inputs, shape)

        return noted

    graphs.capture_for = lambda device: record
    graphs.VisionGraphs.replay = noting(graphs.VisionGraphs.replay, lambda *_: "vision")
    graphs.DecoderGraphs.replay = noting(graphs.DecoderGraphs.replay, _kind_of_step)


def wrong_kernel():
    _prefer("swapped_halves")


def crashing_kernel():
    """On the last rank only."""
    if sys.orig_argv[-1].endswith("rank 1"):
        _prefer("abort")


def hanging_kernel():
    _prefer("hang")


def hanging_collective():
    from vl_engine.layers.parallel import TensorParallelGroup

    TensorParallelGroup.join = lambda *_: time.sleep(600)


def poisoning_kernel():
    _prefer("illegal_address")


def no_working_kernel():
    broken = KernelCandidate("reference", f"{__name__}:not_finite", capturable=True)
    table.OPERATIONS["swiglu"] = dataclasses.replace(table.OPERATIONS["swiglu"], reference=broken, candidates=())


def refused_segments():
    """A driver on which any allocation fails if the segments are expandable."""
    import torch

    def refuse(*_, **__):
        raise RuntimeError("CUDA driver error: operation not supported")

    import vl_engine.core.startup  # noqa: F401  (so that the first allocation is the rank's own)

    if "expandable_segments:True" in os.environ.get("PYTORCH_ALLOC_CONF", ""):
        torch.empty = refuse


def measured_card():
    """The CPU passes for a card of 8 GiB with graphs, on which the warm-up takes far more than was planned."""
    from vl_engine.core import startup
    from vl_engine.planning.limits import DeviceMemory
    from vl_engine.protocol.prefix import PAGE_SIZE
    from vl_engine.worker import devices, graphs
    from vl_kernels import ALL_GRAPHS

    cache_bytes, make_worker = weakref.WeakKeyDictionary(), startup.Worker

    def noted_worker(model, limits, pages, *others):
        assert not cache_bytes, "the warm-up's worker still holds its memory"
        worker = make_worker(model, limits, pages, *others)
        cache_bytes[worker.model_runner] = pages * PAGE_SIZE * model.decoder.kv_token_bytes(model.dtype)
        return worker

    room = CACHE_ROOM * (1 if sys.orig_argv[-1].endswith("rank 1") else 2)
    startup.Worker, startup.capturable_graphs = noted_worker, lambda *_: ALL_GRAPHS
    graphs.capture_for = lambda device: lambda run: run
    devices.device_memory = lambda *_: DeviceMemory(on_gpu=True, total=2**33, free=2**33)
    devices.reset_peak, devices.free_at_peak = lambda _: None, lambda _: room - sum(cache_bytes.values())


def fatal_seed():
    """A request whose seed is `FATAL_SEED` kills the core as it arrives."""
    from vl_engine.core.loop import EngineCore

    add = EngineCore._add
    EngineCore._add = lambda core, new: os._exit(1) if new[0].params.seed == FATAL_SEED else add(core, new)


def one_shot(off_by=0):
    """Stands in for symmetric memory's all-reduce, with times that make it the faster up to 32 KiB."""
    from vl_engine.worker import all_reduce

    def planted(x):
        dist.all_reduce(x.add_(off_by))

    all_reduce.why_unavailable = lambda *_: None
    all_reduce.one_shot_all_reduce = lambda *_: planted
    all_reduce.seconds_of = lambda candidate, x: x.nbytes if candidate is planted else 50_000


def wrong_one_shot():
    one_shot(off_by=1)


def swapped_halves(gate_up):
    return swiglu(gate_up.roll(gate_up.shape[1] // 2, 1))


def not_finite(gate_up):
    return swiglu(gate_up) / 0


def abort(gate_up):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


def hang(gate_up):
    time.sleep(600)


def illegal_address(gate_up):
    runner.is_usable = lambda device: False
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def _prefer(kernel):
    operation = table.OPERATIONS["swiglu"]
    planted = KernelCandidate(kernel, f"{__name__}:{kernel}", capturable=True)
    candidates = (lambda target: [planted], *operation.candidates)
    table.OPERATIONS["swiglu"] = dataclasses.replace(operation, candidates=candidates)


def _kind_of_step(flat, shape):
    from vl_engine.worker.input_layout import split

    if not shape.chunks:
        return "decode"
    return "mixed" if split(flat, shape).seq_lens[0] else "prefill"
