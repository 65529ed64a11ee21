"""Products with a matrix that stays packed: 4-bit and 8-bit integers, and FP8.

Up to a number of rows that the self-test times, one kernel unpacks the weights in registers and multiplies. More rows
are bound by arithmetic, so the weights are dequantised into a scratch buffer, a slice of the outputs at a time, for
cuBLAS.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from vl_kernels.device import programs_to_fill
from vl_kernels.gpu.packed_weights import PackedWeights, load_groups, packed_product, tile_for, unpack_tile
from vl_kernels.gpu.tiles import ceil_div
from vl_kernels.quantized import QuantizedMatrix
from vl_kernels.shapes import FUSED_TOKENS, SCRATCH_WEIGHTS, TILE_INPUTS, TILE_OUTPUTS

MIN_SPLIT_TILES = 4  # below this, a split's partial result costs too much beside the weights that it reads
MERGE_ELEMENTS = 512
_SMALL_TILE = 64 * 64  # results. A multiprocessor holds fewer programs with larger tiles

_INPUTS = tl.constexpr(TILE_INPUTS)
_OUTPUTS = tl.constexpr(TILE_OUTPUTS)


class PackedLinear:
    def __init__(self, matrix: QuantizedMatrix, bias: Tensor | None, fused_tokens: int | None = None) -> None:
        (self.outputs, self.inputs), self.bias = matrix.codes.shape, bias
        self.weights, self.fused_tokens = PackedWeights.of(matrix), fused_tokens or FUSED_TOKENS
        self._padded_outputs, self._input_tiles = self.weights.groups.shape[1], ceil_div(self.inputs, TILE_INPUTS)
        self._wide_bias = matrix.scales.new_zeros(self._padded_outputs)
        if bias is not None:
            self._wide_bias = F.pad(bias.float(), (0, self._padded_outputs - self.outputs))

    def __call__(self, x: Tensor) -> Tensor:
        return self.fused(x) if len(x) <= self.fused_tokens else self.through_scratch(x)

    def fused(self, x: Tensor) -> Tensor:
        tokens, tile, weights = len(x), tile_for(len(x), x), self.weights
        token_tiles, output_tiles = ceil_div(tokens, tile.tokens), ceil_div(self.outputs, tile.outputs)
        programs = programs_to_fill(x.device) // ceil_div(tile.tokens * tile.outputs, _SMALL_TILE)
        wanted = programs // max(token_tiles * output_tiles, 1)
        split_tiles = max(ceil_div(self._input_tiles, max(wanted, 1)), MIN_SPLIT_TILES)
        splits = ceil_div(self._input_tiles, split_tiles)
        out = x.new_empty((tokens, self.outputs))
        partials = x.new_empty((splits if splits > 1 else 0, tokens, self.outputs), dtype=torch.float32)
        _quantized_product[token_tiles, output_tiles, splits](
            out, partials, x, weights.codes, weights.groups, self._wide_bias, tokens, self.outputs, self.inputs,
            self._padded_outputs, self._input_tiles, split_tiles, *weights.format, tile.tokens, tile.outputs,
            tile.stages, num_warps=tile.warps,
        )  # fmt: skip
        if splits > 1:
            _sum_splits[(ceil_div(out.numel(), MERGE_ELEMENTS),)](
                out, partials, tokens, self.outputs, splits, MERGE_ELEMENTS
            )
        return out

    def through_scratch(self, x: Tensor) -> Tensor:
        output_tiles, weights = self._padded_outputs // TILE_OUTPUTS, self.weights
        slices = ceil_div(output_tiles, max(SCRATCH_WEIGHTS // (TILE_OUTPUTS * self.inputs), 1))
        slice_outputs = ceil_div(output_tiles, slices) * TILE_OUTPUTS
        out, scratch = x.new_empty((len(x), self.outputs)), x.new_empty((slice_outputs, self.inputs))
        for first in range(0, self.outputs, slice_outputs):
            count = min(slice_outputs, self.outputs - first)
            _dequantize[ceil_div(count, TILE_OUTPUTS), self._input_tiles](
                scratch, weights.codes, weights.groups, first, self.inputs, self._padded_outputs, *weights.format
            )
            weight, part = scratch.narrow(0, 0, count).t(), out.narrow(1, first, count)
            if self.bias is None:
                torch.mm(x, weight, out=part)
            else:
                torch.addmm(self.bias.narrow(0, first, count), x, weight, out=part)
        return out


@triton.jit(do_not_specialize=["tokens", "input_tiles", "split_tiles"])
def _quantized_product(
    out, partials, x, codes, groups, bias, tokens, outputs, inputs, padded_outputs, input_tiles, split_tiles,
    KIND: tl.constexpr, GROUP: tl.constexpr, SHARED: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """One program multiplies TOKENS rows by OUTPUTS outputs, over one split of the inputs.

    It unpacks each of its weights once. Memory bounds the small tiles, and arithmetic the largest.
    """
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[None, :]
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    stored = output % padded_outputs  # the last tile may reach past the end
    split = tl.program_id(2)
    acc = packed_product(
        x + token * inputs, token < tokens, codes, groups, stored, inputs, padded_outputs,
        split * split_tiles, tl.minimum((split + 1) * split_tiles, input_tiles), KIND, GROUP, SHARED, STAGES,
    )  # fmt: skip
    acc += tl.load(bias + stored, split == 0, other=0.0)[:, None]
    place, inside = token * outputs + output[:, None], (token < tokens) & (output[:, None] < outputs)
    if tl.num_programs(2) == 1:
        tl.store(out + place, acc, inside)
    else:
        tl.store(partials + split * tokens * outputs + place, acc, inside)


@triton.jit(do_not_specialize=["tokens", "splits"])
def _sum_splits(out, partials, tokens, outputs, splits, ELEMENTS: tl.constexpr):
    """One program sums ELEMENTS results over the splits, always in one order. Bound by the latency of its loads."""
    place = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS)
    size = tokens * outputs
    total = tl.zeros((ELEMENTS,), tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(partials + split * size + place, place < size, other=0.0)
    tl.store(out + place, total, place < size)


@triton.jit
def _dequantize(
    scratch, codes, groups, first_output, inputs, padded_outputs,
    KIND: tl.constexpr, GROUP: tl.constexpr, SHARED: tl.constexpr,
):  # fmt: skip
    """One program writes one tile of weights. Bound by memory."""
    row, tile = tl.program_id(0) * _OUTPUTS + tl.arange(0, _OUTPUTS), tl.program_id(1)
    group = load_groups(groups, tile, first_output + row, padded_outputs, GROUP, SHARED)
    weights, scales = unpack_tile(codes, group, tile, first_output + row, inputs, padded_outputs, tl.float32, KIND)
    column = tile * _INPUTS + tl.arange(0, _INPUTS)[None, :]
    tl.store(scratch + row[:, None] * inputs + column, weights * scales, column < inputs)
