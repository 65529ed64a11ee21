"""The kernels that a device gets without a self-test."""

import torch

from vl_kernels import cpu, reference
from vl_kernels.cpu.library import why_unavailable
from vl_kernels.device import platform_of
from vl_kernels.interface import Kernels


def select_kernels(device: torch.device, dtype: torch.dtype | None = None) -> Kernels:
    """Each operation's first candidate: Triton on a GPU or in its interpreter, else Numba or the reference."""
    if platform_of(device) != "cpu":
        from vl_kernels import gpu  # Triton takes a while to import, and a CPU build of torch lacks it

        return gpu.KERNELS
    if device.type == "cpu" and dtype == torch.float32 and not why_unavailable():
        return cpu.KERNELS
    return reference.KERNELS
