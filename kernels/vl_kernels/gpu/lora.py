"""LoRA for a batch of many adapters: one kernel shrinks the tokens to the adapters' rank, and one expands them.

A tile of sorted tokens seldom has more than two adapters, and takes them in turn. The grids depend on no tensor's
values, so a graph replays them with any adapters.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vl_kernels.gpu.tiles import ceil_div, narrow_dots_race
from vl_kernels.lora import LoraRows, LoraStack
from vl_kernels.shapes import LORA_FEW_TOKENS, LORA_RANK_TILE, LORA_SPLITS

_RANKS = tl.constexpr(LORA_RANK_TILE)
INPUTS, OUTPUTS = 128, 128  # of a tile


def add_lora(y: Tensor, x: Tensor, stack: LoraStack, rows: LoraRows) -> None:
    (tokens, inputs), (_, rank, outputs), hidden_width = x.shape, stack.b.shape, stack.a.shape[1]
    # A few tokens make too few tiles to fill a card, so their inputs are split between programs.
    tile, warps, splits = 16, 4, min(LORA_SPLITS, ceil_div(inputs, 2 * INPUTS))
    if tokens > LORA_FEW_TOKENS:
        tile, warps, splits = 64, 8, 1
    hidden = torch.empty((splits, tokens, hidden_width), dtype=torch.float32, device=x.device)
    batch = rows.slots, rows.order, stack.ranks, tokens, rank, hidden_width, splits
    shrink_tile, shrink_warps = (16, 4) if narrow_dots_race(x.device) else (tile, warps)
    _shrink[ceil_div(tokens, shrink_tile), hidden_width // LORA_RANK_TILE, splits](
        hidden, x, stack.a, stack.a.stride(0), inputs, *batch, shrink_tile, INPUTS, num_warps=shrink_warps
    )
    _expand[ceil_div(tokens, tile), ceil_div(stack.widest, OUTPUTS), hidden_width // rank](
        y, hidden, stack.b, stack.b.stride(0), outputs, stack.starts, *batch, tile, OUTPUTS, num_warps=warps
    )


@triton.jit(do_not_specialize=["tokens", "splits"], do_not_specialize_on_alignment=["ranks"])
def _shrink(
    hidden, x, a, slot_stride, inputs, slots, order, ranks, tokens, rank, hidden_width, splits,
    ROWS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """One program multiplies one split of ROWS tokens by 16 rows of each of their adapters' A. Bound by memory."""
    row, own, token, low, high = _tile(slots, order, tokens, ROWS)
    first, split = tl.program_id(1) * _RANKS, tl.program_id(2)
    column = first + tl.arange(0, _RANKS)[None, :]
    for slot in range(low, high + 1):
        mine = (own == slot)[:, None]
        if (tl.max(mine.to(tl.int32)) > 0) & (first % rank < tl.load(ranks + slot)):
            factor = a + tl.cast(slot, tl.int64) * slot_stride + column * inputs
            total = tl.zeros((ROWS, _RANKS), tl.float32)
            for start in range(split * INPUTS, inputs, splits * INPUTS):
                at = start + tl.arange(0, INPUTS)
                values = tl.load(x + token[:, None] * inputs + at[None, :], mine & (at[None, :] < inputs), other=0.0)
                weights = tl.load(factor + at[:, None], at[:, None] < inputs, other=0.0)
                total = tl.dot(values, weights, total, input_precision="ieee")
            tl.store(hidden + (split * tokens + row[:, None]) * hidden_width + column, total, mine)


@triton.jit(do_not_specialize=["tokens", "splits"], do_not_specialize_on_alignment=["ranks"])
def _expand(
    y, hidden, b, slot_stride, outputs, starts, slots, order, ranks, tokens, rank, hidden_width, splits,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """One program adds to a ROWS x OUTPUTS tile of one part of y. Bound by memory."""
    row, own, token, low, high = _tile(slots, order, tokens, ROWS)
    part = tl.program_id(2)
    first, end = tl.load(starts + part) + tl.program_id(1) * OUTPUTS, tl.load(starts + part + 1)
    if first < end:
        column = first + tl.arange(0, OUTPUTS)[None, :]
        total = tl.zeros((ROWS, OUTPUTS), tl.float32)
        for slot in range(low, high + 1):
            mine = (own == slot)[:, None]
            factor = b + tl.cast(slot, tl.int64) * slot_stride + column
            for start in range(0, tl.load(ranks + slot) * tl.max(mine.to(tl.int32)), _RANKS):
                at = start + tl.arange(0, _RANKS)
                shrunk = tl.zeros((ROWS, _RANKS), tl.float32)
                for split in range(splits):  # always in one order
                    place = (split * tokens + row[:, None]) * hidden_width + part * rank + at[None, :]
                    shrunk += tl.load(hidden + place, mine, other=0.0)
                weights = tl.load(factor + at[:, None] * outputs, column < end, other=0.0)
                # Selected, since zeros times another adapter's overflow would not be zeros.
                total += tl.where(mine, tl.dot(shrunk.to(weights.dtype), weights, input_precision="ieee"), 0.0)
        target, adapted = y + token[:, None] * outputs + column, (own >= 0)[:, None] & (column < end)
        tl.store(target, tl.load(target, adapted, other=0.0).to(tl.float32) + total, adapted)


@triton.jit
def _tile(slots, order, tokens, ROWS: tl.constexpr):
    """The program's sorted rows, their slots and their tokens, and the range of those slots."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    own = tl.load(slots + row, row < tokens, other=-1).to(tl.int32)
    high = tl.max(own)
    return row, own, tl.load(order + row, row < tokens, other=0), tl.min(tl.where(own < 0, high + 1, own)), high
