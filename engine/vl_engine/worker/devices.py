"""Chooses a rank's device, and measures its memory."""

import os

import torch

from vl_engine.config.settings import EngineSettings
from vl_engine.cores import usable_cores
from vl_engine.errors import StartupError
from vl_engine.planning.limits import DeviceMemory
from vl_engine.protocol.startup import EXPANDABLE_SEGMENTS
from vl_engine.worker.startup_channel import StartupChannel
from vl_kernels import KernelTrial
from vl_kernels.device import device_name


def claim_device(settings: EngineSettings, rank: int) -> torch.device:
    size = settings.tensor_parallel_size
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        threads = torch.get_num_threads()
        if "OMP_NUM_THREADS" not in os.environ:
            threads = min(threads, usable_cores())
        torch.set_num_threads(max(threads // size, 1))
        return torch.device("cpu")
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # the second is what a CPU build of torch raises
        build = f"torch {torch.__version__} (built for CUDA {torch.version.cuda or 'none'})"
        raise StartupError(f"{build} cannot use a GPU here: {' '.join(str(error).split())}") from None
    if (visible := torch.cuda.device_count()) < size:
        raise StartupError(f"--tensor-parallel-size {size} needs {size} GPU(s), and torch sees {visible}.")
    if torch.cuda.get_device_capability(rank) < (8, 0):
        raise StartupError(f"The kernels need an Ampere GPU or a later one, not {torch.cuda.get_device_name(rank)}.")
    torch.cuda.set_device(rank)
    torch.set_num_threads(1)  # the host only stages small arrays, and decodes images in threads of its own
    # Only the cuDNN candidate, which has a fallback, turns this on. The reference kernels would get it by default.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda", rank)


def try_allocator(device: torch.device, channel: StartupChannel) -> None:
    """Makes the first allocation. If the driver refuses it, the ranks start again without expandable segments."""
    if reason := channel.excluded.get(EXPANDABLE_SEGMENTS):
        operation, _, name = EXPANDABLE_SEGMENTS.partition("/")
        channel.report_trials([], [KernelTrial(operation, name, "failed", reason=reason)], device_name(device))
        return
    with channel.risky_trial(EXPANDABLE_SEGMENTS):
        torch.empty(1, device=device)


def device_memory(device: torch.device, ranks: int) -> DeviceMemory:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return DeviceMemory(on_gpu=True, total=total, free=free)
    share = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // ranks
    return DeviceMemory(on_gpu=False, total=share, free=share)


def reset_peak(device: torch.device) -> None:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)


def free_at_peak(device: torch.device) -> int:
    """The bytes that were free when torch's allocator held the most, since `reset_peak`."""
    torch.cuda.synchronize(device)
    released = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
    return torch.cuda.mem_get_info(device)[0] - released
