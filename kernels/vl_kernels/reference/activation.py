"""SwiGLU and GELU."""

import torch.nn.functional as F
from torch import Tensor


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")
