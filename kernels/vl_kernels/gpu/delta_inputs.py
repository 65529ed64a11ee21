"""What a Gated DeltaNet layer computes for each token before its recurrence: the convolution and the gates."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vl_kernels.delta import LENGTH_EPS, DeltaState, DeltaWeights, StateBatch
from vl_kernels.gpu.tiles import ceil_div, power_of_two

# Tokens in a tile. It is at least the window, so that only a sequence's first tile reads its slot.
DECODE_TILE, PREFILL_TILE = 4, 16
MOST_SPLITS = 32  # programs that share a chunk's head


class DeltaInputs(NamedTuple):
    """Rows of other sequences than those asked for may hold anything."""

    q: Tensor  # [T, key heads, K], of unit length
    k: Tensor  # the same
    v: Tensor  # [T, H, V]
    log_decays: Tensor  # float32 [T, H]
    betas: Tensor  # float32 [T, H]


def prepare_inputs(
    mixed: Tensor,
    ba: Tensor,
    weights: DeltaWeights,
    state: DeltaState,
    batch: StateBatch,
    *,
    decodes: bool,
    writes_targets: bool = True,
) -> DeltaInputs:
    """For the decodes, or else for the chunks. It writes the journal's inputs, and the windows of saves and targets."""
    shapes, tokens = state.shapes, batch.num_decodes if decodes else len(mixed)
    inputs = DeltaInputs(
        q=mixed.new_empty((tokens, shapes.key_heads, shapes.key_dim)),
        k=mixed.new_empty((tokens, shapes.key_heads, shapes.key_dim)),
        v=mixed.new_empty((tokens, shapes.value_heads, shapes.value_dim)),
        log_decays=mixed.new_empty((tokens, shapes.value_heads), dtype=torch.float32),
        betas=mixed.new_empty((tokens, shapes.value_heads), dtype=torch.float32),
    )
    heads, splits = 2 * shapes.key_heads + shapes.value_heads, min(ceil_div(tokens, 4 * PREFILL_TILE), MOST_SPLITS)
    _prepare[(batch.num_decodes, heads, 1) if decodes else (batch.num_chunks, heads, splits)](
        *inputs, mixed, ba, weights.taps, weights.decay_rate, weights.dt_bias, state.windows, state.inputs,
        batch.sources, batch.targets, batch.saves, batch.tentative, batch.query_starts, batch.num_decodes,
        decodes, writes_targets, mixed.shape[1], shapes.key_heads, shapes.value_heads, shapes.key_dim, shapes.value_dim,
        DECODE_TILE if decodes else PREFILL_TILE, power_of_two(max(shapes.key_dim, shapes.value_dim)), LENGTH_EPS,
    )  # fmt: skip
    return inputs


@triton.jit
def locate_sequence(index, targets, tentative, query_starts, decodes, DECODES: tl.constexpr):
    """Of decode or chunk `index`: its sequence, the bounds of its tokens, and whether it is tentative.

    A run's first decode gets all its tokens. The others get none, and neither does padding.
    """
    if DECODES:
        sequence = index.to(tl.int64)
        target = tl.load(targets + sequence)
        leads = (target >= 0) & (tl.load(targets + sequence - 1, sequence > 0, other=-1) != target)
        start = sequence
        end = sequence
        while leads & (tl.load(targets + end, end < decodes, other=-1) == target):
            end += 1
        is_tentative = tl.load(tentative + sequence) != 0
    else:
        sequence = index.to(tl.int64) + decodes
        start = tl.load(query_starts + sequence)
        end = tl.where(tl.load(targets + sequence) >= 0, tl.load(query_starts + sequence + 1), start)
        is_tentative = sequence < 0
    return sequence, start, end, is_tentative


@triton.jit
def _window_inputs(rows, STRIDE: tl.constexpr, windows, CHANNELS: tl.constexpr, source, start, token, channel, wanted):
    """The convolution's inputs at these tokens: from `rows`, or before `start` from the window of slot `source`."""
    own = tl.load(rows + token * STRIDE + channel, wanted & (token >= start), other=0.0)
    place = (source * 3 + 3 + token - start) * CHANNELS + channel
    return tl.where(token >= start, own, tl.load(windows + place, wanted & (token < start) & (source >= 0), other=0.0))


@triton.jit
def write_window(rows, STRIDE: tl.constexpr, windows, CHANNELS: tl.constexpr, source, target, start, end, channel, own):
    """Gives slot `target` the last three inputs before `end`, in those of the channels [1, n] that are `own`."""
    age = tl.arange(0, 4)[:, None]
    wanted = (age < 3) & own
    last = _window_inputs(rows, STRIDE, windows, CHANNELS, source, start, end - 3 + age, channel, wanted)
    tl.debug_barrier()  # the target is usually the source, which every thread must have read
    tl.store(windows + (target * 3 + age) * CHANNELS + channel, last, wanted)


@triton.jit(do_not_specialize=["sources", "targets", "saves", "tentative", "query_starts", "decodes"])
def _prepare(
    q, k, v, log_decays, betas, mixed, ba, taps, decay_rate, dt_bias, windows, journal,
    sources, targets, saves, tentative, query_starts, decodes,
    DECODES: tl.constexpr, TARGETS: tl.constexpr, STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr, EPS: tl.constexpr,
):  # fmt: skip
    """One program takes one head of q, k or v, for its share of one sequence's tiles. Bound by memory."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    sequence, start, end, is_tentative = locate_sequence(
        tl.program_id(0), targets, tentative, query_starts, decodes, DECODES
    )
    if start + tl.program_id(2) * TILE >= end:
        return
    source, head = tl.load(sources + sequence), tl.program_id(1)
    value_head = head - 2 * KEY_HEADS
    column = tl.arange(0, COLUMNS)[None, :]
    in_head = column < tl.where(value_head < 0, K, V)
    channel = tl.where(value_head < 0, head * K, 2 * KEY_HEADS * K + value_head * V) + column

    at = start + tl.program_id(2) * TILE
    while at < end:
        token = at + tl.arange(0, TILE)[:, None]
        inside = (token < end) & in_head
        save = tl.load(saves + token, token < end, other=-1)
        total = tl.zeros((TILE, COLUMNS), tl.float32)
        for tap in tl.static_range(4):
            x = _window_inputs(mixed, STRIDE, windows, CHANNELS, source, start, token - 3 + tap, channel, inside)
            total += x.to(tl.float32) * tl.load(taps + tap * CHANNELS + channel, in_head, other=0.0)
            if tap > 0:
                tl.store(windows + (save * 3 + tap - 1) * CHANNELS + channel, x, inside & (save >= 0))
            if DECODES and tap == 3:
                tl.store(journal + token * CHANNELS + channel, x, inside & is_tentative)
        total = total / (1 + tl.exp(-total))
        if value_head < 0:
            total *= tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) + EPS)
            place = (token * KEY_HEADS + head % KEY_HEADS) * K + column
            tl.store(q + place, total, inside & (head < KEY_HEADS))
            tl.store(k + place, total, inside & (head >= KEY_HEADS))
        else:
            tl.store(v + (token * HEADS + value_head) * V + column, total, inside)
            b = tl.load(ba + token * (2 * HEADS) + value_head, token < end, other=0.0).to(tl.float32)
            a = tl.load(ba + token * (2 * HEADS) + HEADS + value_head, token < end, other=0.0).to(tl.float32)
            log_decay = tl.load(decay_rate + value_head) * _softplus(a + tl.load(dt_bias + value_head))
            tl.store(log_decays + token * HEADS + value_head, log_decay, token < end)
            tl.store(betas + token * HEADS + value_head, 1 / (1 + tl.exp(-b)), token < end)
        at += tl.num_programs(2) * TILE

    if TARGETS:
        wanted = in_head & (tl.program_id(2) == 0) & ~is_tentative
        write_window(mixed, STRIDE, windows, CHANNELS, source, tl.load(targets + sequence), start, end, channel, wanted)


@triton.jit
def _softplus(x):
    """log(1 + e^x). Where e^-|x| is small, 1 + it would lose its digits, so the series takes over."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
