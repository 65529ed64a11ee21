"""The Gated DeltaNet layer: its convolution and recurrence in one kernel, its roll-back, and its gated norm.

A task is one key head of one sequence, with that head's value heads, so no two tasks share a value of a slot. Tokens
go one at a time: that takes less arithmetic than the form with matrix products, and gives the same bits wherever a
prompt is cut. Memory bounds a decode, and the first-level cache a chunk.
"""

import math
from typing import Any

from numba import float32

from vl_kernels.cpu.host import LANES
from vl_kernels.cpu.jit.compiler import function, inline
from vl_kernels.cpu.jit.functions import divide_up, exponential
from vl_kernels.cpu.jit.vectors import (
    LINE_BYTES,
    Activations,
    Floats,
    Longs,
    fma,
    load_first,
    max_of,
    prefetch,
    scratch,
    splat,
    store_first,
    sum_of,
)

_WINDOW = 3
_COLUMNS = 4 * LANES  # of a state that are updated together. Their two sums fill eight registers
_TOKENS = 16  # whose convolution is done before their recurrence
_PREFETCH_TOKENS = 4
_NEGLIGIBLE = 1e-20  # a smaller decay counts as 0, since products with it would be subnormal, and slow


@inline
def _copy(target: Activations, source: Activations, count: int) -> None:
    for at in range(0, count, LANES):
        store_first(target + at, count - at, load_first(source + at, count - at, LANES))


@inline
def _clear(target: Activations, count: int) -> None:
    for at in range(0, count, LANES):
        store_first(target + at, count - at, splat(0, LANES))


@inline
def _dot(a: Activations, b: Activations, count: int) -> Any:
    total = splat(0, LANES)
    for at in range(0, count, LANES):
        total = fma(load_first(a + at, count - at, LANES), load_first(b + at, count - at, LANES), total)
    return sum_of(total)


@inline
def _silu(x: Any) -> Any:
    return x / (1.0 + exponential(x * -1.0))


@inline
def _exp(x: Any) -> Any:
    return max_of(exponential(splat(x, LANES)))


@inline
def _softplus(x: Any) -> Any:
    """log(1 + e^x), from the series of log(1 + u) = 2 artanh(u / (2 + u)) at u = e^-|x|."""
    small = _exp(-abs(x))
    ratio, series = small / (2.0 + small), 0.0
    for odd in range(15, 0, -2):
        series = series * ratio * ratio + 1.0 / odd
    return float32(max(x, 0.0) + 2.0 * ratio * series)


@inline
def _leads_run(targets: Longs, row: int) -> Any:
    return targets[row] >= 0 and (row == 0 or targets[row - 1] != targets[row])


@function
def _convolve(
    result: Floats,
    width: int,
    count: int,
    x: Activations,
    stride: int,
    window: Floats,
    taps: Floats,
    channels: int,
    saved: Activations,
    saves: Longs,
) -> None:
    """Takes `width` channels through `count` tokens, into [count, width]. `window` is [3, width], and moves along."""
    for token in range(count):
        row = x + token * stride
        for at in range(0, width, LINE_BYTES // 4):
            prefetch(row + (_PREFETCH_TOKENS * stride + at))
        for at in range(0, width, LANES):
            left, weights = width - at, taps + at
            oldest, older = load_first(window + at, left, LANES), load_first(window + (width + at), left, LANES)
            old, new = load_first(window + (2 * width + at), left, LANES), load_first(row + at, left, LANES)
            total = fma(older, load_first(weights + channels, left, LANES), oldest * load_first(weights, left, LANES))
            total = fma(old, load_first(weights + 2 * channels, left, LANES), total)
            total = fma(new, load_first(weights + 3 * channels, left, LANES), total)
            store_first(result + (token * width + at), left, _silu(total))
            store_first(window + at, left, older)
            store_first(window + (width + at), left, old)
            store_first(window + (2 * width + at), left, new)
        if saves[token] >= 0:
            for age in range(_WINDOW):
                _copy(saved + (saves[token] * _WINDOW + age) * channels, window + age * width, width)


@inline
def _to_unit_length(head: Floats, width: int, eps: float, length: float) -> None:
    scale = float32(length / math.sqrt(_dot(head, head, width) + eps))
    for at in range(0, width, LANES):
        store_first(head + at, width - at, load_first(head + at, width - at, LANES) * scale)


@inline
def _step(old: Any, new: Any, rows: int, left: int, q: Floats, k: Floats, value: Any, gates: Any) -> Any:
    """Updates a block of a state's columns by one token, and returns its delta and its output.

    `old` and `new` are each a block's place and the stride of its rows. The output of the new state is that of the
    old one plus (k . q) delta, so one pass gives both sums.
    """
    (source, source_stride), (target, target_stride), (decay, beta, overlap) = old, new, gates
    recalled, read = splat(0, _COLUMNS), splat(0, _COLUMNS)
    for row in range(rows):
        cells = load_first(source + row * source_stride, left, _COLUMNS)
        recalled, read = fma(cells, k[row], recalled), fma(cells, q[row], read)
    delta = (value - recalled * decay) * beta
    for row in range(rows):
        cells = load_first(source + row * source_stride, left, _COLUMNS)
        store_first(target + row * target_stride, left, fma(delta, k[row], cells * decay))
    return delta, fma(delta, overlap, read * decay)


@inline
def _part(part: int, head: int, key_heads: int, key_dim: int, values: int) -> Any:
    """The first channel and the width of a task's q (0), k (1) or v (2)."""
    if part < 2:
        return (part * key_heads + head) * key_dim, key_dim
    return 2 * key_heads * key_dim + head * values, values


def advance(
    task: int,
    first_sequence: int,
    decodes: int,
    stride: int,
    key_heads: int,
    group: int,
    key_dim: int,
    value_dim: int,
    out: Activations,
    mixed: Activations,
    ba: Floats,
    taps: Floats,
    decay_rate: Floats,
    dt_bias: Floats,
    matrices: Floats,
    windows: Activations,
    journal_decays: Floats,
    journal_keys: Floats,
    journal_deltas: Floats,
    journal_inputs: Activations,
    sources: Longs,
    targets: Longs,
    saves: Longs,
    tentative: Longs,
    query_starts: Longs,
    eps: float,
) -> None:
    sequence, key_head = first_sequence + task // key_heads, task % key_heads
    heads, values, source, target = key_heads * group, group * value_dim, sources[sequence], targets[sequence]
    channels, cells = key_heads * (2 * key_dim + values), key_dim * value_dim
    if sequence < decodes:
        start, end, is_tentative = sequence, sequence, tentative[sequence] != 0
        if target < 0:
            _clear(out + (sequence * key_heads + key_head) * values, values)
        while _leads_run(targets, sequence) and end < decodes and targets[end] == target:
            end += 1
    else:
        start, end, is_tentative = query_starts[sequence], query_starts[sequence + 1], False
    if start >= end or target < 0:
        return

    # Between its first token and its last, a state lies in blocks of columns, each of which fits the first-level cache.
    blocks, block_size = divide_up(value_dim, _COLUMNS), key_dim * _COLUMNS
    state, window = scratch(blocks * block_size * group), scratch(_WINDOW * (2 * key_dim + values))
    q, overlaps, gates = scratch(_TOKENS * (2 * key_dim + values)), scratch(_TOKENS), scratch(2 * _TOKENS)
    k, v = q + _TOKENS * key_dim, q + 2 * _TOKENS * key_dim
    for part in range(3):
        channel, width = _part(part, key_head, key_heads, key_dim, values)
        for age in range(_WINDOW):
            own = window + (part * _WINDOW * key_dim + age * width)
            if source < 0:
                _clear(own, width)
            else:
                _copy(own, windows + ((source * _WINDOW + age) * channels + channel), width)

    for first in range(start, end, _TOKENS):
        count = min(_TOKENS, end - first)
        for part in range(3):
            channel, width = _part(part, key_head, key_heads, key_dim, values)
            x, own = mixed + (first * stride + channel), window + part * _WINDOW * key_dim
            result = q + part * _TOKENS * key_dim
            _convolve(result, width, count, x, stride, own, taps + channel, channels, windows + channel, saves + first)
            for index in range(count if is_tentative else 0):
                _copy(journal_inputs + ((first + index) * channels + channel), x + index * stride, width)
        for index in range(count):
            _to_unit_length(q + index * key_dim, key_dim, eps, 1 / math.sqrt(key_dim))
            _to_unit_length(k + index * key_dim, key_dim, eps, 1.0)
            overlaps[index] = _dot(q + index * key_dim, k + index * key_dim, key_dim)
            if is_tentative:
                _copy(journal_keys + ((first + index) * key_heads + key_head) * key_dim, k + index * key_dim, key_dim)

        for member in range(group):
            head, own = key_head * group + member, state + member * blocks * block_size
            for index in range(count):
                raw = ba + ((first + index) * 2 * heads + head)
                decay = _exp(decay_rate[head] * _softplus(raw[heads] + dt_bias[head]))
                gates[2 * index] = 0 if decay < _NEGLIGIBLE else decay
                gates[2 * index + 1] = 1 / (1 + _exp(-raw[0]))
                if is_tentative:
                    journal_decays[(first + index) * heads + head] = gates[2 * index]
            if first == start and source < 0:
                _clear(own, blocks * block_size)
            for column in range(0, value_dim, _COLUMNS):
                block, left, of_slot = own + column * key_dim, value_dim - column, matrices + (head * cells + column)
                for index in range(count):
                    token, at, old, new = first + index, index * key_dim, (block, _COLUMNS), (block, _COLUMNS)
                    if token == start and source >= 0:
                        old = of_slot + source * heads * cells, value_dim
                        if not column:  # memory gives the head sooner in order than block by block
                            for line in range(0, cells, LINE_BYTES // 4):
                                prefetch(old[0] + line)
                    if token == end - 1 and not is_tentative:
                        new = of_slot + target * heads * cells, value_dim
                    value = load_first(v + (index * values + member * value_dim + column), left, _COLUMNS)
                    own_gates = gates[2 * index], gates[2 * index + 1], overlaps[index]
                    delta, output = _step(old, new, key_dim, left, q + at, k + at, value, own_gates)
                    place = (token * heads + head) * value_dim + column
                    store_first(out + place, left, output)
                    if is_tentative:
                        store_first(journal_deltas + place, left, delta)
                    for row in range(key_dim if saves[token] >= 0 else 0):
                        saved = of_slot + (saves[token] * heads * cells + row * value_dim)
                        _copy(saved, new[0] + row * new[1], min(left, _COLUMNS))

    for part in range(0 if is_tentative else 3):
        channel, width = _part(part, key_head, key_heads, key_dim, values)
        for age in range(_WINDOW):
            own = window + (part * _WINDOW * key_dim + age * width)
            _copy(windows + ((target * _WINDOW + age) * channels + channel), own, width)


def replay(
    task: int,
    layers: int,
    slots: int,
    journal_rows: int,
    key_heads: int,
    group: int,
    key_dim: int,
    value_dim: int,
    matrices: Floats,
    windows: Activations,
    decays: Floats,
    keys: Floats,
    deltas: Floats,
    inputs: Activations,
    sources: Longs,
    targets: Longs,
    tentative: Longs,
    kept: Longs,
) -> None:
    """A task is one key head of one run in one layer. Its arithmetic is `_step`'s, so it gives the same bits."""
    first, layer, key_head = task // (layers * key_heads), task // key_heads % layers, task % key_heads
    if not (_leads_run(targets, first) and tentative[first]):
        return
    heads, values, is_new = key_heads * group, group * value_dim, sources[first] < 0
    source, target = layer * slots + sources[first], layer * slots + targets[first]
    start, channels = layer * journal_rows + first, key_heads * (2 * key_dim + values)
    end = start + kept[first]
    for head in range(key_head * group, (key_head + 1) * group):
        for row in range(key_dim):
            for column in range(0, value_dim, _COLUMNS):
                left, cells = value_dim - column, splat(0, _COLUMNS)
                if not is_new:
                    place = ((source * heads + head) * key_dim + row) * value_dim + column
                    cells = load_first(matrices + place, left, _COLUMNS)
                for entry in range(start, end):
                    delta = load_first(deltas + ((entry * heads + head) * value_dim + column), left, _COLUMNS)
                    key = keys[(entry * key_heads + key_head) * key_dim + row]
                    cells = fma(delta, key, cells * decays[entry * heads + head])
                store_first(matrices + (((target * heads + head) * key_dim + row) * value_dim + column), left, cells)
    for part in range(3):
        channel, width = _part(part, key_head, key_heads, key_dim, values)
        for age in range(_WINDOW):  # oldest first, so that a row is read before it is overwritten
            entry, own = end - _WINDOW + age, windows + ((target * _WINDOW + age) * channels + channel)
            if entry >= start:
                _copy(own, inputs + (entry * channels + channel), width)
            elif is_new:
                _clear(own, width)
            else:
                _copy(own, windows + ((source * _WINDOW + age + end - start) * channels + channel), width)


def gated_norm(
    task: int,
    share: int,
    tokens: int,
    width: int,
    stride: int,
    value_dim: int,
    x: Activations,
    mixed: Activations,
    gain: Floats,
    eps: float,
) -> None:
    """A task is a run of `share` tokens."""
    for token in range(task * share, min((task + 1) * share, tokens)):
        for first in range(0, width, value_dim):
            head, z = x + (token * width + first), mixed + ((token + 1) * stride - width + first)
            scale = float32(1 / math.sqrt(_dot(head, head, value_dim) / value_dim + eps))
            for at in range(0, value_dim, LANES):
                left = value_dim - at
                normed = load_first(head + at, left, LANES) * scale * load_first(gain + at, left, LANES)
                store_first(head + at, left, normed * _silu(load_first(z + at, left, LANES)))
