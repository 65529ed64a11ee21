"""The Gated DeltaNet layer's recurrence over state slots, its roll-back, and its gated norm."""

import triton
import triton.language as tl
from torch import Tensor

from vl_kernels.delta import DeltaState, DeltaWeights, StateBatch
from vl_kernels.gpu.delta_inputs import locate_sequence, prepare_inputs, write_window
from vl_kernels.gpu.tiles import ceil_div, power_of_two

VALUE_COLUMNS = 32  # of a state, in one program's registers
NORM_ELEMENTS = 2048


def decode(out: Tensor, mixed: Tensor, ba: Tensor, weights: DeltaWeights, state: DeltaState, batch: StateBatch) -> None:
    _advance(out, mixed, ba, weights, state, batch, decodes=True)


def prefill(
    out: Tensor, mixed: Tensor, ba: Tensor, weights: DeltaWeights, state: DeltaState, batch: StateBatch
) -> None:
    """Token by token. For long chunks, flash-linear-attention's kernels are the faster choice."""
    _advance(out, mixed, ba, weights, state, batch, decodes=False)


def replay(states: DeltaState, batch: StateBatch, kept: Tensor) -> None:
    shapes, (layers, slots), rows = states.shapes, states.matrices.shape[:2], states.decays.shape[1]
    programs = shapes.value_heads * ceil_div(shapes.value_dim, VALUE_COLUMNS)
    _replay[batch.num_decodes, programs, layers](
        *states.tensors, batch.sources, batch.targets, batch.tentative, kept, batch.num_decodes, slots, rows,
        shapes.key_heads, shapes.value_heads, shapes.key_dim, shapes.value_dim,
        power_of_two(shapes.key_dim), VALUE_COLUMNS, power_of_two(ceil_div(shapes.channels, programs)),
    )  # fmt: skip


def gated_norm(x: Tensor, mixed: Tensor, gain: Tensor, eps: float) -> Tensor:
    (tokens, width), (value_dim,) = x.shape, gain.shape
    heads, columns = width // value_dim, power_of_two(value_dim)
    rows = ceil_div(NORM_ELEMENTS, columns)
    _gated_norm[(ceil_div(tokens * heads, rows),)](
        x, mixed, gain, eps, tokens, mixed.shape[1], heads, value_dim, rows, columns
    )
    return x


def _advance(
    out: Tensor, mixed: Tensor, ba: Tensor, weights: DeltaWeights, state: DeltaState, batch: StateBatch, decodes: bool
) -> None:
    shapes, inputs = state.shapes, prepare_inputs(mixed, ba, weights, state, batch, decodes=decodes)
    sequences = batch.num_decodes if decodes else batch.num_chunks
    _recurrence[sequences, shapes.value_heads, ceil_div(shapes.value_dim, VALUE_COLUMNS)](
        out, *inputs, state.matrices, state.decays, state.keys, state.deltas,
        batch.sources, batch.targets, batch.saves, batch.tentative, batch.query_starts, batch.num_decodes,
        decodes, shapes.key_heads, shapes.value_heads, shapes.key_dim, shapes.value_dim, shapes.key_dim**-0.5,
        power_of_two(shapes.key_dim), VALUE_COLUMNS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["decays", "sources", "targets", "saves", "tentative", "query_starts", "decodes"])
def _recurrence(
    out, q, k, v, log_decays, betas, matrices, decays, keys, deltas,
    sources, targets, saves, tentative, query_starts, decodes,
    DECODES: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    SCALE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One program holds COLUMNS columns of one head's state, and takes a sequence's tokens in turn.

    Reading and writing the state bounds a decode, and the latency of each token a chunk.
    """
    sequence, start, end, is_tentative = locate_sequence(
        tl.program_id(0), targets, tentative, query_starts, decodes, DECODES
    )
    head, target = tl.program_id(1), tl.load(targets + sequence)
    row, column = tl.arange(0, ROWS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    if DECODES:
        zeros = tl.zeros((COLUMNS,), tl.float32)
        tl.store(out + (sequence * HEADS + head) * V + column, zeros, (column < V) & (target < 0))
    if start >= end:
        return
    cells = matrices + (head * K + row[:, None]) * V + column[None, :]
    inside = (row < K)[:, None] & (column < V)[None, :]
    source = tl.load(sources + sequence)
    matrix = tl.load(cells + source * (HEADS * K * V), inside & (source >= 0), other=0.0)

    token = start
    while token < end:
        gate = token * HEADS + head
        of_key, of_value = (token * KEY_HEADS + head // (HEADS // KEY_HEADS)) * K + row, gate * V + column
        query = tl.load(q + of_key, row < K, other=0.0).to(tl.float32)
        key = tl.load(k + of_key, row < K, other=0.0).to(tl.float32)
        value = tl.load(v + of_value, column < V, other=0.0).to(tl.float32)
        decay, beta, save = tl.exp(tl.load(log_decays + gate)), tl.load(betas + gate), tl.load(saves + token)
        matrix *= decay
        delta = beta * (value - tl.sum(matrix * key[:, None], 0))
        matrix += key[:, None] * delta[None, :]
        tl.store(out + of_value, tl.sum(matrix * query[:, None], 0) * SCALE, column < V)
        if save >= 0:
            tl.store(cells + save * (HEADS * K * V), matrix, inside)
        if DECODES:  # programs that share a key or a decay write the same values
            tl.store(decays + gate, decay, is_tentative)
            tl.store(keys + of_key, key, (row < K) & is_tentative)
            tl.store(deltas + of_value, delta, (column < V) & is_tentative)
        token += 1
    tl.store(cells + target * (HEADS * K * V), matrix, inside & ~is_tentative)


@triton.jit(do_not_specialize=["sources", "targets", "tentative", "kept", "decodes", "slots", "journal_rows"])
def _replay(
    matrices, windows, decays, keys, deltas, inputs, sources, targets, tentative, kept, decodes, slots, journal_rows,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, WINDOW_COLUMNS: tl.constexpr,
):  # fmt: skip
    """One program applies a run's kept rows to COLUMNS columns of one head's state in one layer, and to its share of
    the window. Bound by memory."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    first, start, end, is_tentative = locate_sequence(tl.program_id(0), targets, tentative, targets, decodes, True)
    if (start >= end) | ~is_tentative:
        return
    layer, source, target = tl.program_id(2).to(tl.int64), tl.load(sources + first), tl.load(targets + first)
    start += layer * journal_rows
    end = start + tl.load(kept + first)
    head, row = tl.program_id(1) % HEADS, tl.arange(0, ROWS)
    column = tl.program_id(1) // HEADS * COLUMNS + tl.arange(0, COLUMNS)
    cells = matrices + ((layer * slots * HEADS + head) * K + row[:, None]) * V + column[None, :]
    inside = (row < K)[:, None] & (column < V)[None, :]
    matrix = tl.load(cells + source * (HEADS * K * V), inside & (source >= 0), other=0.0)
    entry = start
    while entry < end:
        key = tl.load(keys + (entry * KEY_HEADS + head // (HEADS // KEY_HEADS)) * K + row, row < K, other=0.0)
        delta = tl.load(deltas + (entry * HEADS + head) * V + column, column < V, other=0.0)
        matrix *= tl.load(decays + entry * HEADS + head)
        matrix += key[:, None] * delta[None, :]
        entry += 1
    tl.store(cells + target * (HEADS * K * V), matrix, inside)

    windows += layer * slots * (3 * CHANNELS)
    channel = tl.program_id(1) * WINDOW_COLUMNS + tl.arange(0, WINDOW_COLUMNS)[None, :]
    write_window(inputs, CHANNELS, windows, CHANNELS, source, target, start, end, channel, channel < CHANNELS)


@triton.jit(do_not_specialize=["tokens"])
def _gated_norm(
    x, mixed, gain, eps, tokens,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, V: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One program normalises and gates ROWS heads in place. Bound by memory."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row // HEADS < tokens) & (column < V)
    values = tl.load(x + row * V + column, inside, other=0.0).to(tl.float32)
    of_gate = (row // HEADS + 1) * STRIDE + (row % HEADS - HEADS) * V + column
    z = tl.load(mixed + of_gate, inside, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / V + eps) * tl.load(gain + column, column < V, 0.0)
    tl.store(x + row * V + column, values * z / (1 + tl.exp(-z)), inside)
