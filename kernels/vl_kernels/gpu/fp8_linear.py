"""FP8 weights times FP8 activations through torch's `scaled_mm`, at twice the 16-bit rate of the tensor cores.

That pays only where arithmetic is the bound. Up to a number of rows that the self-test times, the weights' bytes are,
and the weight-only kernel reads them once without rounding the activations.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from vl_kernels.gpu.fp8_rows import quantize_rows
from vl_kernels.gpu.quantized_linear import PackedLinear
from vl_kernels.linear import Linear
from vl_kernels.quantized import FP8, FP8_BLOCK, Fp8Layout, Fp8Linear, Fp8Rows, QuantizedMatrix

_ALIGNMENT = 16  # that `scaled_mm` asks of the outputs


def prepare_quantized(matrix: QuantizedMatrix, bias: Tensor | None, fused_tokens: int) -> Linear:
    packed, weight_format = PackedLinear(matrix, bias), matrix.format
    if not weight_format.fp8_activations or weight_format.group_size not in (None, FP8_BLOCK):
        return packed
    return packed if packed.outputs % _ALIGNMENT else ScaledLinear(packed, bool(weight_format.group_size), fused_tokens)


class ScaledLinear(Fp8Linear):
    """It shares the weight-only kernel's tensors. Those have a scale for each output, so a rank may cut a block."""

    def __init__(self, packed: PackedLinear, by_block: bool, fused_tokens: int) -> None:
        self._packed, self._fused_tokens = packed, fused_tokens
        self._weight = packed.weights.codes.narrow(0, 0, packed.outputs).view(FP8).t()
        self._scales = packed.weights.groups.view(torch.float32).narrow(1, 0, packed.outputs).contiguous()
        self._layout = Fp8Layout(len(self._weight), by_block)

    def __call__(self, x: Tensor) -> Tensor:
        layout = self.layout(len(x))
        return self.multiply(quantize_rows(x, layout)) if layout else self._packed.fused(x)

    def layout(self, tokens: int) -> Fp8Layout | None:
        return self._layout if tokens > self._fused_tokens else None

    def multiply(self, rows: Fp8Rows) -> Tensor:
        bias = self._packed.bias
        if not self._layout.by_block:
            scales = rows.scales.view(-1, 1)
            return torch._scaled_mm(rows.codes, self._weight, scales, self._scales, bias, out_dtype=rows.dtype)
        blocks = F.ScalingType.BlockWise1x128
        out = F.scaled_mm(
            rows.codes, self._weight, rows.scales.t(), blocks, self._scales.t(), blocks, output_dtype=rows.dtype
        ).narrow(0, 0, rows.tokens)
        return out if bias is None else out.add_(bias)
