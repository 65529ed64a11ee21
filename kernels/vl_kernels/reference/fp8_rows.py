"""Activations rounded to FP8, alone and after a norm or SwiGLU."""

import torch.nn.functional as F
from torch import Tensor

from vl_kernels.quantized import FP8_MAX, Fp8Layout, Fp8Rows
from vl_kernels.reference import activation, norm

LEAST_PEAK = 1e-20  # so that zeros have a scale


def quantize_rows(x: Tensor, layout: Fp8Layout) -> Fp8Rows:
    rows = Fp8Rows.empty(x, layout)
    padded = F.pad(x.float(), (0, layout.width - x.shape[1], 0, len(rows.codes) - len(x)))
    blocks = padded.unflatten(1, (len(rows.scales), -1))
    scales = blocks.abs().amax(2, keepdim=True).clamp_(min=LEAST_PEAK).div_(FP8_MAX)
    rows.codes.copy_((blocks / scales).flatten(1))
    rows.scales.copy_(scales[:, :, 0].t())
    return rows


def rms_norm_fp8(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, layout: Fp8Layout) -> Fp8Rows:
    return quantize_rows(norm.rms_norm(x if residual is None else residual.add_(x), weight, eps), layout)


def swiglu_fp8(gate_up: Tensor, layout: Fp8Layout) -> Fp8Rows:
    return quantize_rows(activation.swiglu(gate_up), layout)
