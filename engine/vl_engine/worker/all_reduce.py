"""Tests the all-reduce at start-up, and chooses between NCCL and torch's one-shot kernel for small tensors.

A decode step has two all-reduces in each layer, of a few kilobytes each, so their latency counts and not their
bandwidth. In the one-shot kernel, each GPU reads the others' values directly from symmetric memory.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from vl_engine.errors import StartupError
from vl_engine.layers.parallel import TensorParallelGroup
from vl_engine.worker.graphs import cuda_capture
from vl_engine.worker.startup_channel import StartupChannel
from vl_kernels import KernelTrial
from vl_kernels.device import device_name
from vl_kernels.selection.timing import median_seconds

AllReduce = Callable[[Tensor], object]  # sums in place

SIZES = tuple(2**power for power in range(13, 22, 2))  # bytes: from one token of the 7B to 256 of them
PCIE_ADVICE = "With PCIe cards, try NCCL_P2P_DISABLE=1"
_OPERATION, _ONE_SHOT = "all_reduce", "one_shot"
_TIMED_TOGETHER = 20


def choose_all_reduce(
    group: TensorParallelGroup, device: torch.device, dtype: torch.dtype, channel: StartupChannel
) -> None:
    """Every rank calls this, and all come to the same choice."""
    if group.tp.size == 1:
        return
    backend, card = dist.get_backend(), device_name(device)
    if not all(channel.all_gather(_matches_exact_sums(group.all_reduce, group, device, dtype))):
        raise StartupError(f"{backend}'s all-reduce gives wrong sums on {card}. {PCIE_ADVICE}.")
    trials = [KernelTrial(_OPERATION, backend, "chosen"), _try_one_shot(group, device, dtype, channel)]
    channel.report_trials([f"  {trial}" for trial in trials], trials, card)


def _try_one_shot(
    group: TensorParallelGroup, device: torch.device, dtype: torch.dtype, channel: StartupChannel
) -> KernelTrial:
    trial, candidate_id = partial(KernelTrial, _OPERATION, _ONE_SHOT), f"{_OPERATION}/{_ONE_SHOT}"
    if reason := channel.excluded.get(candidate_id):
        return trial("failed", reason=reason)
    if reason := next(filter(None, channel.all_gather(why_unavailable(device, dtype, group.tp.size))), None):
        return trial("unavailable", reason=reason)
    with channel.risky_trial(candidate_id):
        one_shot = one_shot_all_reduce(device, dtype)
        if not all(channel.all_gather(_matches_exact_sums(one_shot, group, device, dtype))):
            return trial("failed", reason="its sums are wrong")
        for size in SIZES:
            x = torch.zeros(size // dtype.itemsize, dtype=dtype, device=device)
            times = channel.all_gather((seconds_of(one_shot, x), seconds_of(dist.all_reduce, x)))
            if max(ours for ours, _ in times) >= max(theirs for _, theirs in times):
                break
            group.small_all_reduce, group.small_bytes = one_shot, size
    if group.small_all_reduce:
        return trial("chosen", reason=f"faster up to {group.small_bytes // 1024} KiB")
    return trial("passed", reason="no faster")


def why_unavailable(device: torch.device, dtype: torch.dtype, ranks: int) -> str | None:
    if device.type != "cuda" or dtype == torch.float16:
        return "it needs GPUs, and bfloat16 or float32"
    if not all(torch.cuda.can_device_access_peer(device, peer) for peer in range(ranks) if peer != device.index):
        return "the GPUs cannot read each other's memory"
    return None


def one_shot_all_reduce(device: torch.device, dtype: torch.dtype) -> AllReduce:
    """Every rank must call this. The result takes contiguous tensors of up to the largest of SIZES."""
    import torch.distributed._symmetric_memory as symmetric_memory  # torch documents it under this name

    assert dist.group.WORLD
    buffer = symmetric_memory.empty(SIZES[-1] // dtype.itemsize, dtype=dtype, device=device)
    name = dist.group.WORLD.group_name
    symmetric_memory.rendezvous(buffer, name)

    def all_reduce(x: Tensor) -> None:
        # The kernel reads the buffer alone, so its output may be the tensor that was copied there.
        flat = x.view(-1)
        torch.ops.symm_mem.one_shot_all_reduce_out(buffer[: len(flat)].copy_(flat), "sum", name, flat)

    return all_reduce


def seconds_of(all_reduce: AllReduce, x: Tensor) -> float:
    """Inside a graph, as in a decode step: launched one by one, both candidates would measure the host."""
    replay = cuda_capture()(lambda: [all_reduce(x) for _ in range(_TIMED_TOGETHER)])
    return median_seconds(replay) / _TIMED_TOGETHER


def _matches_exact_sums(
    all_reduce: AllReduce, group: TensorParallelGroup, device: torch.device, dtype: torch.dtype
) -> bool:
    """With small whole numbers, whose sums bfloat16 holds exactly. Every rank runs every size, whatever it finds."""
    results = []
    for size in SIZES[0], SIZES[-1]:
        places = torch.arange(size // dtype.itemsize, device=device)
        shares = [((places * (rank + 1) + size) % 13).to(dtype) for rank in range(group.tp.size)]
        expected, x = torch.stack(shares).sum(0), shares[group.tp.rank]
        all_reduce(x)
        results.append(torch.equal(x, expected))
    return all(results)
