"""Writes state slots after a prefill that has computed each token's delta: a state is a weighted sum of those."""

import triton
import triton.language as tl
from torch import Tensor

from vl_kernels.delta import DeltaState, StateBatch
from vl_kernels.gpu.delta_inputs import DeltaInputs, locate_sequence, write_window
from vl_kernels.gpu.tiles import ceil_div, dot_width, power_of_two

TILE_TOKENS, VALUE_COLUMNS = 64, 64


def write_slots(
    out: Tensor,
    outputs: Tensor,  # that the chunks' rows of `out` get
    deltas: Tensor,  # [T, H, V]
    mixed: Tensor,
    inputs: DeltaInputs,
    state: DeltaState,
    batch: StateBatch,
) -> None:
    shapes, blocks = state.shapes, ceil_div(state.shapes.value_dim, VALUE_COLUMNS)
    _write_slots[batch.num_chunks, shapes.value_heads, blocks](
        out, outputs, deltas, mixed, inputs.k, inputs.log_decays, state.matrices, state.windows,
        batch.sources, batch.targets, batch.saves, batch.query_starts, batch.num_decodes,
        mixed.shape[1], shapes.key_heads, shapes.value_heads, shapes.key_dim, shapes.value_dim,
        TILE_TOKENS, dot_width(shapes.key_dim), VALUE_COLUMNS,
        power_of_two(ceil_div(shapes.channels, shapes.value_heads * blocks)), num_warps=8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["sources", "targets", "saves", "query_starts", "decodes"])
def _write_slots(
    out, outputs, deltas, mixed, k, log_decays, matrices, windows, sources, targets, saves, query_starts, decodes,
    STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    TILE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WINDOW_COLUMNS: tl.constexpr,
):  # fmt: skip
    """One program takes COLUMNS columns of one head's state through a chunk, a tile or the way to a save at a time.

    It also copies those columns of the outputs, and its share of the window. The latency of each tile bounds it.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    sequence, at, end, _ = locate_sequence(tl.program_id(0), targets, targets, query_starts, decodes, False)
    if at >= end:
        return
    head, source, target = tl.program_id(1), tl.load(sources + sequence), tl.load(targets + sequence)
    channel = (tl.program_id(2) * HEADS + head) * WINDOW_COLUMNS + tl.arange(0, WINDOW_COLUMNS)[None, :]
    write_window(mixed, STRIDE, windows, CHANNELS, source, target, at, end, channel, channel < CHANNELS)

    row, column = tl.arange(0, ROWS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    cells, inside = (head * K + row[:, None]) * V + column[None, :], (row < K)[:, None] & (column < V)[None, :]
    matrix = tl.load(matrices + source * (HEADS * K * V) + cells, inside & (source >= 0), other=0.0)
    while at < end:
        token = at + tl.arange(0, TILE)
        slots = tl.load(saves + token, token < end, other=-1)
        at = tl.minimum(tl.min(tl.where(slots >= 0, token + 1, at + TILE)), end)
        live = token < at
        log_decay = tl.load(log_decays + token * HEADS + head, live, other=0.0)
        # What is left of each token's update at the tile's end. Summed from there, so that no digits cancel.
        later = tl.load(log_decays + (token + 1) * HEADS + head, token + 1 < at, other=0.0)
        share = tl.exp(tl.cumsum(later, 0, reverse=True))
        of_keys = (token[None, :] * KEY_HEADS + head // (HEADS // KEY_HEADS)) * K + row[:, None]
        keys = tl.load(k + of_keys, live[None, :] & (row < K)[:, None], other=0.0)
        of_values, wanted = (token[:, None] * HEADS + head) * V + column[None, :], live[:, None] & (column < V)[None, :]
        updates = (tl.load(deltas + of_values, wanted, other=0.0).to(tl.float32) * share[:, None]).to(keys.dtype)
        matrix = matrix * tl.exp(tl.sum(log_decay)) + tl.dot(keys, updates, input_precision="ieee")
        tl.store(out + of_values, tl.load(outputs + of_values, wanted), wanted)
        save = tl.max(tl.where(live, slots, -1))
        if save >= 0:
            tl.store(matrices + save * (HEADS * K * V) + cells, matrix, inside)
    tl.store(matrices + target * (HEADS * K * V) + cells, matrix, inside)
