"""A mixture of experts in four launches: a sort, two grouped products and a sum. A few tokens need no sort.

The grids depend on the number of tokens alone, so a graph replays them whatever the routing.
"""

from collections.abc import Iterable

import torch
import triton
import triton.language as tl
from torch import Tensor

from vl_kernels.experts import Expert, Matrix, Routing, select_outputs, shape_of
from vl_kernels.gpu.packed_weights import PackedWeights, packed_product, tile_for
from vl_kernels.gpu.routing import sort_pairs, weighted_sum
from vl_kernels.gpu.tiles import ceil_div, locate_tile, ragged_grid
from vl_kernels.shapes import TILE_INPUTS

# With up to one pair for so many experts, few pairs share an expert, and reading that twice costs less than the sort.
UNSORTED_SHARE = 4
_UNEVEN = 1.5  # a tile has room for this many times an expert's average rows
_INPUTS = tl.constexpr(TILE_INPUTS)


class StackedMatrices:
    """One matrix for each expert: [experts, outputs, inputs] if they are dense, or else stacked `PackedWeights`."""

    def __init__(self, count: int) -> None:
        self._count = count

    def put(self, index: int, matrix: Matrix) -> None:
        """From the first to the last."""
        if isinstance(matrix, Tensor):  # which has no groups, but the same arguments
            packed = PackedWeights(matrix, matrix.new_empty((0, len(matrix)), dtype=torch.int32), ("dense", 0, 0))
        else:
            packed = PackedWeights.of(matrix)
        if index == 0:
            (self.outputs, self.inputs), self.format = shape_of(matrix), packed.format
            self.codes = packed.codes.new_empty((self._count, *packed.codes.shape))
            self.groups = packed.groups.new_empty((self._count, *packed.groups.shape))
        self.codes[index], self.groups[index] = packed.codes, packed.groups

    def multiply(self, x: Tensor, routing: Routing, sort: tuple[Tensor, Tensor] | None, gated: bool) -> Tensor:
        """A row for each pair. With `gated`, x has a row for each token, and the result has been through SwiGLU."""
        pairs, count = routing.experts.numel(), self._count
        tile = tile_for(_UNEVEN * pairs / count if sort else 1, x)
        # Dense weights take twice the shared memory or more, so the larger tiles take half the inputs at a time.
        dense_inputs = TILE_INPUTS if tile.tokens < 64 else TILE_INPUTS // 2
        out = x.new_empty((pairs, self.outputs // (1 + gated)))
        output_tiles = ceil_div(self.outputs, tile.outputs)
        row_tiles = ragged_grid(pairs, count, tile.tokens) if sort else pairs
        _expert_product[(row_tiles * output_tiles,)](
            out, x, self.codes, self.groups, *(sort or (routing.experts, None)), count,
            routing.experts.shape[1] if gated else 1, self.outputs, self.inputs, self.groups.shape[2],
            self.codes[0].numel(), self.groups[0].numel(), output_tiles, *self.format, gated, tile.tokens, tile.outputs,
            dense_inputs, tile.stages, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return out


class FusedExperts:
    """The rows of the gate and of the up matrix alternate, so that one dot gives both operands of the activation."""

    def __init__(self, experts: Iterable[Expert], count: int) -> None:
        self.count, self.gate_up, self.down = count, StackedMatrices(count), StackedMatrices(count)
        for index, expert in enumerate(experts):
            self.down.put(index, expert.down)
            halves = torch.arange(2 * self.down.inputs, device=self.down.codes.device).view(2, -1)
            self.gate_up.put(index, select_outputs(expert.gate_up, halves.t().flatten()))

    def __call__(self, x: Tensor, routing: Routing) -> Tensor:
        sort = sort_pairs(routing, self.count) if routing.experts.numel() * UNSORTED_SHARE > self.count else None
        hidden = self.gate_up.multiply(x, routing, sort, gated=True)
        return weighted_sum(self.down.multiply(hidden, routing, sort, gated=False), routing)


@triton.jit(do_not_specialize=["experts", "pairs_in_a_row", "output_tiles"])
def _expert_product(
    out, x, codes, groups, order, starts, experts, pairs_in_a_row, outputs, inputs, padded_outputs,
    codes_stride, groups_stride, output_tiles, KIND: tl.constexpr, GROUP: tl.constexpr, SHARED: tl.constexpr,
    GATED: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DENSE_INPUTS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One program multiplies up to ROWS pairs of one expert by OUTPUTS of its outputs.

    Memory bounds it until an expert has some hundred pairs. Without `starts`, `order` has each pair's expert, and a
    program takes one pair.
    """
    row_tile, first_output = tl.program_id(0) // output_tiles, tl.program_id(0) % output_tiles * OUTPUTS
    row = tl.arange(0, ROWS)
    if starts is None:
        expert = tl.load(order + row_tile)
        rows = (expert >= 0).to(tl.int32)
        pair = row_tile + row * 0
    else:
        expert, first_row = locate_tile(row_tile, starts, experts, 1, ROWS)
        first_row += tl.load(starts + expert)
        rows = tl.load(starts + expert + 1) - first_row
        pair = tl.load(order + first_row + row, row < rows, other=0)
    if rows > 0:
        sources, live = x + (pair // pairs_in_a_row).to(tl.int64)[None, :] * inputs, row[None, :] < rows
        output = (first_output + tl.arange(0, OUTPUTS)) % padded_outputs  # the last tile may reach past the end
        weights = codes + expert.to(tl.int64) * codes_stride
        if KIND == "dense":
            acc = _dense_product(sources, live, weights + output[:, None] * inputs, inputs, DENSE_INPUTS)
        else:
            acc = packed_product(
                sources, live, weights, groups + expert * groups_stride, output, inputs, padded_outputs,
                0, (inputs + (_INPUTS - 1)) // _INPUTS, KIND, GROUP, SHARED, STAGES,
            )  # fmt: skip
        if GATED:
            gate, up = tl.split(tl.trans(acc).reshape(ROWS, OUTPUTS // 2, 2))
            result = gate / (1 + tl.exp(-gate)) * up
            column, width = first_output // 2 + tl.arange(0, OUTPUTS // 2)[None, :], outputs // 2
        else:
            result = tl.trans(acc)
            column, width = first_output + tl.arange(0, OUTPUTS)[None, :], outputs
        tl.store(out + pair.to(tl.int64)[:, None] * width + column, result, (row[:, None] < rows) & (column < width))


@triton.jit
def _dense_product(rows, live, weights, inputs, STEP: tl.constexpr):
    """As `packed_product`. `weights` points to each output's, [outputs, 1]."""
    acc = tl.zeros((weights.shape[0], rows.shape[1]), tl.float32)
    for first in range(0, inputs, STEP):
        column = first + tl.arange(0, STEP)
        x = tl.load(rows + column[:, None], live & (column[:, None] < inputs), other=0.0)
        tile = tl.load(weights + column[None, :], column[None, :] < inputs, other=0.0)
        acc = tl.dot(tile, x, acc, input_precision="ieee")
    return acc
