"""Chooses each token's experts, sorts the pairs of token and expert, and sums their results, all on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vl_kernels.experts import Routing
from vl_kernels.gpu.tiles import ceil_div, power_of_two

ROUTED_TOKENS = 4  # in a program: one for each warp
SORTED_PAIRS = 2048  # that a program looks at at once
SUM_COLUMNS = 1024


def route(logits: Tensor, slots: Tensor | None, chosen: int, held: range) -> Routing:
    tokens, count = logits.shape
    experts, weights = (logits.new_empty((tokens, chosen), dtype=each) for each in (torch.int32, torch.float32))
    has_slots = int(slots is not None)  # no constant, so that one compilation serves both
    slots = logits.new_empty(1, dtype=torch.int64) if slots is None else slots
    _route[(ceil_div(tokens, ROUTED_TOKENS),)](
        experts, weights, logits, slots, has_slots, tokens, logits.stride(0), held.start, len(held),
        count, chosen, power_of_two(count), power_of_two(chosen), ROUTED_TOKENS,
    )  # fmt: skip
    return Routing(experts, weights)


def sort_pairs(routing: Routing, count: int) -> tuple[Tensor, Tensor]:
    """int32: the pairs in the order of their experts, and where each expert's begin, [count + 1].

    Skipped pairs are left out, so the end of the order holds anything.
    """
    pairs = routing.experts.numel()
    order, starts = routing.experts.new_empty(pairs), routing.experts.new_empty(count + 1)
    _sort_pairs[(count + 1,)](order, starts, routing.experts, pairs, SORTED_PAIRS, num_warps=8)
    return order, starts


def weighted_sum(results: Tensor, routing: Routing) -> Tensor:
    """[pairs, width] -> [tokens, width]. The rows of skipped pairs are not read."""
    (tokens, chosen), width = routing.experts.shape, results.shape[1]
    out = results.new_empty((tokens, width))
    _weighted_sum[tokens, ceil_div(width, SUM_COLUMNS)](
        out, results, routing.experts, routing.weights, width, chosen, SUM_COLUMNS
    )
    return out


@triton.jit(do_not_specialize=["slots", "has_slots", "tokens", "stride", "first_held", "held"])
def _route(
    experts, weights, logits, slots, has_slots, tokens, stride, first_held, held,
    COUNT: tl.constexpr, CHOSEN: tl.constexpr, COLUMNS: tl.constexpr, PLACES: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """One program takes the largest logits of ROWS tokens, one after another. Bound by latency."""
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column, place = tl.arange(0, COLUMNS)[None, :], tl.arange(0, PLACES)[None, :]
    values = tl.load(logits + token * stride + column, (token < tokens) & (column < COUNT), other=0.0).to(tl.float32)
    values = tl.where(column < COUNT, values, float("-inf"))
    largest, ids = tl.full((ROWS, PLACES), float("-inf"), tl.float32), tl.zeros((ROWS, PLACES), tl.int32)
    for index in tl.static_range(CHOSEN):
        peak = tl.max(values, 1, keep_dims=True)
        expert = tl.min(tl.where(values == peak, column, COUNT - 1), 1, keep_dims=True)  # in range, even for a NaN
        largest, ids = tl.where(place == index, peak, largest), tl.where(place == index, expert, ids)
        values = tl.where(column == expert, float("-inf"), values)
    shares = tl.exp(largest - tl.max(largest, 1, keep_dims=True))
    slot = tl.load(slots + token, (token < tokens) & (has_slots != 0), other=0)
    kept = (ids >= first_held) & (ids < first_held + held) & (slot >= 0)
    inside = (token < tokens) & (place < CHOSEN)
    tl.store(experts + token * CHOSEN + place, tl.where(kept, ids - first_held, -1), inside)
    tl.store(weights + token * CHOSEN + place, shares / tl.sum(shares, 1, keep_dims=True), inside)


@triton.jit(do_not_specialize=["pairs"])
def _sort_pairs(order, starts, experts, pairs, BLOCK: tl.constexpr):
    """One program counts the pairs of earlier experts, and lists its own expert's after them. Bound by the L2 cache."""
    expert, earlier = tl.program_id(0), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        ids = tl.load(experts + pair, pair < pairs, other=-1)
        earlier += ((ids >= 0) & (ids < expert)).to(tl.int32)
    row = tl.sum(earlier, 0)
    tl.store(starts + expert, row)
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        own = (tl.load(experts + pair, pair < pairs, other=-1) == expert).to(tl.int32)
        tl.store(order + row + tl.cumsum(own, 0) - 1, pair, own != 0)
        row += tl.sum(own, 0)


@triton.jit
def _weighted_sum(out, results, experts, weights, WIDTH: tl.constexpr, CHOSEN: tl.constexpr, COLUMNS: tl.constexpr):
    """One program sums COLUMNS values over one token's experts, in the order of its choice. Bound by memory."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.static_range(CHOSEN):
        pair = token * CHOSEN + choice
        kept = tl.load(experts + pair) >= 0
        values = tl.load(results + pair * WIDTH + column, kept & (column < WIDTH), other=0.0)
        total += values.to(tl.float32) * tl.load(weights + pair, kept, other=0.0)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)
