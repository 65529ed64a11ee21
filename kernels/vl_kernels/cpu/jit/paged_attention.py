"""Causal attention over the paged cache, for decodes and prefill chunks. Memory bounds it for a few queries.

A run is some consecutive tokens of one sequence. All its queries for one KV head share each read of the context, which
is taken in spans of SPAN keys. A span's softmax starts afresh, and the spans are merged in order. So a token's result
does not depend on its run, or on whether the spans were shared out among threads.

A softmax's state is `width` weighted sums, then the highest score and the total of the weights.
"""

import math
from typing import Any

from numba import float32, int8

from vl_kernels.cpu.host import LANES, PANEL, SPAN, TILE_ROWS
from vl_kernels.cpu.jit.compiler import inline
from vl_kernels.cpu.jit.functions import LOG2_E, divide_up, power_of_two
from vl_kernels.cpu.jit.tiles import add_outer, for_any_rows, store_tile, transpose
from vl_kernels.cpu.jit.vectors import (
    LINE_BYTES,
    Bytes,
    Floats,
    Ints,
    Longs,
    convert,
    fma,
    keep_first,
    load,
    load_first,
    max_of,
    maximum,
    pointer_to,
    prefetch,
    scratch,
    splat,
    store,
    store_first,
    sum_of,
)

JOB_FIELDS = 7  # a run's first token, its tokens, its sequence, its first token's length; spans from, to; states


@inline
def _multiply_tile(sums: Any, arguments: Any) -> None:
    out, out_stride, factors, stride, terms, count = arguments
    for index in range(count):
        sums = add_outer(sums, factors + index, stride, load(terms + index * PANEL, PANEL))
    store_tile(out, out_stride, sums)


_multiply = for_any_rows(_multiply_tile)


@inline
def _softmax(scores: Floats, count: int, end: int, statistics: Floats) -> None:
    """Turns `count` scores into weights, and those after them, up to `end`, into zeros."""
    whole, peaks = count // PANEL * PANEL, splat(-math.inf, PANEL)
    for at in range(0, whole, PANEL):
        peaks = maximum(load(scores + at, PANEL), peaks)
    if whole < count:
        peaks = maximum(keep_first(load(scores + whole, PANEL), count - whole, -math.inf), peaks)
    peak, totals = max_of(peaks), splat(0, PANEL)
    for at in range(0, end, PANEL):
        weights = power_of_two(load(scores + at, PANEL) - peak)
        if at >= whole:
            weights = keep_first(weights, count - at, 0)
        store(scores + at, weights)
        totals += weights
    statistics[0], statistics[1] = peak, sum_of(totals)


@inline
def _merge(state: Floats, later: Floats, width: int, is_first: bool) -> None:
    if is_first:
        for at in range(0, width + LANES, LANES):
            store(state + at, load(later + at, LANES))
        return
    peak = max(state[width], later[width])
    kept, added = power_of_two(splat(state[width] - peak, LANES)), power_of_two(splat(later[width] - peak, LANES))
    total = fma(kept, state[width + 1], added * later[width + 1])
    for at in range(0, width, LANES):
        store(state + at, fma(kept, load(state + at, LANES), added * load(later + at, LANES)))
    store(state + width, total)
    state[width] = peak


@inline
def _finish(out: Floats, state: Floats, width: int, head_dim: int) -> None:
    for at in range(0, head_dim, LANES):
        store_first(out + at, head_dim - at, load(state + at, LANES) / state[width + 1])


@inline
def _read_floats(cache: Bytes, scales: Floats, slot: int, at: int, head_dim: int) -> Any:
    return load_first(pointer_to(float32, cache) + (slot * head_dim + at), head_dim - at, LANES)


@inline
def _read_int8(cache: Bytes, scales: Floats, slot: int, at: int, head_dim: int) -> Any:
    codes = load_first(pointer_to(int8, cache) + (slot * head_dim + at), head_dim - at, LANES)
    return convert(float32, codes) * scales[slot]


def attention(stored_as: str) -> Any:
    read, itemsize = {"float32": (_read_floats, 4), "int8": (_read_int8, 1)}[stored_as]

    def kernel(
        task: int,
        jobs: Longs,
        job_count: int,
        table: Ints,
        table_stride: int,
        partial_states: Floats,
        heads: int,
        kv_heads: int,
        pages: int,
        page_size: int,
        head_dim: int,
        out: Floats,
        q: Floats,
        q_stride: int,
        k_cache: Bytes,
        k_scales: Floats,
        v_cache: Bytes,
        v_scales: Floats,
    ) -> None:
        """One KV head of a job: some spans of a run. A job with a place in `partial_states` leaves the merging."""
        kv_head, job = task // job_count, jobs + task % job_count * JOB_FIELDS
        first_token, tokens, own_pages, first_length = job[0], job[1], table + job[2] * table_stride, job[3]
        group, width, place = heads // kv_heads, divide_up(head_dim, PANEL) * PANEL, job[6]
        rows, state_size, longest = tokens * group, width + LANES, first_length + tokens - 1
        queries, states, latest = scratch(rows * width), scratch(rows * state_size), scratch(TILE_ROWS * state_size)
        keys = scratch(SPAN * width)  # [SPAN / PANEL, width, PANEL]
        values = scratch(SPAN * width)  # [width / PANEL, SPAN, PANEL]
        scores, square = scratch(TILE_ROWS * SPAN), scratch(LANES * width)

        scale = float32(LOG2_E / math.sqrt(head_dim))
        for row in range(rows):
            source = q + ((first_token + row // group) * q_stride + (kv_head * group + row % group) * head_dim)
            for at in range(0, head_dim, LANES):
                store(queries + (row * width + at), load_first(source + at, head_dim - at, LANES) * scale)

        for span in range(job[4], job[5]):
            start = span * SPAN
            count = min(SPAN, longest - start)
            for first in range(0, divide_up(count, PANEL) * PANEL, LANES):
                position, later = min(start + first, longest - 1), min(start + first + 2 * page_size, longest - 1)
                slot = (kv_head * pages + own_pages[position // page_size]) * page_size + position % page_size
                ahead = (kv_head * pages + own_pages[later // page_size]) * page_size + later % page_size
                for key in range(LANES):
                    for at in range(0, head_dim * itemsize, LINE_BYTES):
                        prefetch(k_cache + ((ahead + key) * head_dim * itemsize + at))
                        prefetch(v_cache + ((ahead + key) * head_dim * itemsize + at))
                    for at in range(0, width, LANES):
                        key_part = value_part = splat(0, LANES)
                        if first + key < count and at < head_dim:
                            key_part = read(k_cache, k_scales, slot + key, at, head_dim)
                            value_part = read(v_cache, v_scales, slot + key, at, head_dim)
                        store(square + (key * width + at), key_part)
                        store(values + ((at // PANEL * SPAN + first + key) * PANEL + at % PANEL), value_part)
                for at in range(0, head_dim, LANES):
                    transpose(keys + ((first // PANEL * width + at) * PANEL + first % PANEL), PANEL, square + at, width)

            top = max(start + 1 - first_length, 0) * group  # the first row that sees this span
            tiles = divide_up(rows - top, TILE_ROWS)
            for tile in range(tiles):
                height = divide_up(rows - top, tiles - tile)
                seen = min(count, first_length + (top + height - 1) // group - start)
                for at in range(0, seen, PANEL):
                    _multiply(height, (scores + at, SPAN, queries + top * width, width, keys + at * width, head_dim))
                for row in range(height):
                    own = min(seen, first_length + (top + row) // group - start)
                    _softmax(scores + row * SPAN, own, seen, latest + (row * state_size + width))
                for at in range(0, head_dim, PANEL):
                    _multiply(height, (latest + at, state_size, scores, SPAN, values + at * SPAN, seen))
                for row in range(top, top + height):
                    state = states + row * state_size
                    if place >= 0:
                        token = place + span * tokens + row // group
                        state = partial_states + (token * heads + kv_head * group + row % group) * state_size
                    _merge(state, latest + (row - top) * state_size, width, place >= 0 or span == 0)
                top += height

        for row in range(rows if place < 0 else 0):
            head = (first_token + row // group) * heads + kv_head * group + row % group
            _finish(out + head * head_dim, states + row * state_size, width, head_dim)

    return kernel


def merge_spans(task: int, runs: Longs, partial_states: Floats, heads: int, head_dim: int, out: Floats) -> None:
    """One run, whose states are [spans, tokens, heads]."""
    run, width = runs + task * JOB_FIELDS, divide_up(head_dim, PANEL) * PANEL
    first_token, rows, first_length, state_size = run[0], run[1] * heads, run[3], width + LANES
    for row in range(rows):
        state = partial_states + (run[6] * heads + row) * state_size
        for span in range(1, divide_up(first_length + row // heads, SPAN)):
            _merge(state, state + span * rows * state_size, width, False)
        _finish(out + (first_token * heads + row) * head_dim, state, width, head_dim)
