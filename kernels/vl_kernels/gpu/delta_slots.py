"""Writes state slots after a prefill that has computed each token's delta: a state is a weighted sum of those."""

import triton
import triton.language as tl
from torch import Tensor

from vl_kernels.delta import DeltaState
from vl_kernels.gpu.delta_inputs import DeltaInputs
from vl_kernels.gpu.tiles import ceil_div, dot_width

TILE_TOKENS, VALUE_COLUMNS = 64, 64


def write_slots(
    out: Tensor,
    outputs: Tensor,  # that the chunks' rows of `out` get
    deltas: Tensor,  # [T, H, V]
    inputs: DeltaInputs,
    initial: Tensor,  # float32 [chunks, H, K, V]
    state: DeltaState,
    targets: Tensor,  # [chunks]
    saves: Tensor,
    starts: Tensor,  # [chunks + 1]
) -> None:
    shapes = state.shapes
    _write_slots[len(targets), shapes.value_heads, ceil_div(shapes.value_dim, VALUE_COLUMNS)](
        out, outputs, inputs.k, deltas, inputs.log_decays, initial, state.matrices, targets, saves, starts,
        shapes.key_heads, shapes.value_heads, shapes.key_dim, shapes.value_dim,
        TILE_TOKENS, dot_width(shapes.key_dim), VALUE_COLUMNS, num_warps=8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["targets", "saves"])
def _write_slots(
    out, outputs, k, deltas, log_decays, initial, matrices, targets, saves, starts,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    TILE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One program takes COLUMNS columns of one head's state through a chunk, a tile or the way to a save at a time.

    It copies those columns of the outputs as it goes. The latency of each tile bounds it.
    """
    sequence, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    at, end, target = tl.load(starts + sequence), tl.load(starts + sequence + 1), tl.load(targets + sequence)
    if (at >= end) | (target < 0):
        return
    row, column = tl.arange(0, ROWS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    cells, inside = (head * K + row[:, None]) * V + column[None, :], (row < K)[:, None] & (column < V)[None, :]
    matrix = tl.load(initial + sequence * (HEADS * K * V) + cells, inside, other=0.0)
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
