"""Runs each kernel test on every implementation that this process can run.

Triton reads TRITON_INTERPRET when it is imported, so the interpreter gets a process of its own: test_interpreter.py.
"""

import os
from dataclasses import dataclass

import pytest
import torch

from vl_kernels import select_kernels
from vl_kernels.cpu.library import why_unavailable

# The largest error allowed, as a share of the expected value plus the root mean square of its row.
# A 16-bit result may be rounded up to four times, each by at most half of its type's epsilon.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2 * 2**-10, torch.bfloat16: 2 * 2**-7}


@dataclass(frozen=True)
class Target:
    name: str
    device: torch.device
    dtype: torch.dtype

    @property
    def kernels(self):
        kernels = select_kernels(self.device, self.dtype if self.name == "numba" else None)
        if self.name == "reference":  # Numba's quantised products take every type
            kernels.prepare_quantized = {}
        return kernels

    def random(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def assert_close(self, actual, expected):
        assert (actual.shape, actual.dtype, actual.device.type) == (expected.shape, self.dtype, self.device.type)
        scale = expected.abs() + expected.square().mean(dim=-1, keepdim=True).sqrt()
        error = (actual.double() - expected).abs()
        assert (error <= TOLERANCE[self.dtype] * scale).all(), f"relative error {(error / scale).max()}"


def targets():
    cpu, cuda = torch.device("cpu"), torch.device("cuda")
    if os.environ.get("TRITON_INTERPRET") == "1":  # where tl.dot on bfloat16 gives garbage
        return [Target("interpreter", cpu, dtype) for dtype in (torch.float32, torch.float16)]
    on_gpu = [Target("gpu", cuda, dtype) for dtype in TOLERANCE if torch.cuda.is_available()]
    numba = [] if why_unavailable() else [Target("numba", cpu, dtype) for dtype in (torch.float32, torch.bfloat16)]
    return [Target("reference", cpu, dtype) for dtype in TOLERANCE] + numba + on_gpu


@pytest.fixture(params=targets(), ids=lambda target: f"{target.name}-{str(target.dtype).removeprefix('torch.')}")
def target(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=[torch.bfloat16], ids=["gpu-bfloat16"])
def gpu_target(request):
    """For sizes that the interpreter cannot reach."""
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)
    return Target("gpu", torch.device("cuda"), request.param)
