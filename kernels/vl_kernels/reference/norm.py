"""The norms, alone and after a residual add."""

import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    # transformers rounds to the weight's type before it applies the weight.
    return F.rms_norm(x.to(weight.dtype), weight.shape, eps=eps).mul_(weight).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return rms_norm(residual.add_(x), weight, eps), residual


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return F.layer_norm(residual.add_(x), weight.shape, weight, bias, eps), residual
