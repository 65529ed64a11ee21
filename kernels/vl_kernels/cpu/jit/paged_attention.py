"""Causal attention over the paged cache, for decodes and prefill chunks. Memory bounds it for a few queries.

A run is some consecutive tokens of one sequence, and a job has several runs if they share a prefix. All its queries for
one KV head share each read of their common keys, which are taken in spans of SPAN. A span's softmax starts afresh, and
the spans are merged in order. So a token's result does not depend on its job, or on whether the spans were shared out
among threads.

A softmax's state is `width` weighted sums, then the highest score and the total of the weights.
"""

import math
from typing import Any

from numba import float32, int8, int64, uint8

from vl_kernels.cpu.host import LANES, PANEL, SPAN, TILE_ROWS, VECTORS
from vl_kernels.cpu.jit.compiler import inline
from vl_kernels.cpu.jit.functions import LOG2_E, divide_up, power_of_two
from vl_kernels.cpu.jit.tiles import add_outer, for_any_rows, store_tile, transpose
from vl_kernels.cpu.jit.vectors import (
    LINE_BYTES,
    Activations,
    Bytes,
    Floats,
    Ints,
    Longs,
    address_of,
    bfloat16,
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

BLOCKS = SPAN // LANES  # of keys that lie together in a page
FETCH_AHEAD = 2  # blocks
JOB_FIELDS = 7  # its first run, its runs, its tokens, the spans that they share; spans from, to; its first state
RUN_FIELDS = 4  # its first token, its tokens, its sequence, its first token's length
MERGE_FIELDS = 6  # a run's; its first state, and the states from one span to the next


@inline
def _score_tile(sums: Any, arguments: Any) -> None:
    """Some queries times a panel of transposed keys. With each dimension it fetches `step` bytes of upcoming keys."""
    (scores, queries, width, keys, head_dim), (upcoming, fetched, step) = arguments
    for at in range(head_dim):
        for block in range(VECTORS):
            prefetch(pointer_to(uint8, upcoming[block] + fetched + at * step))
        sums = add_outer(sums, queries + at, width, load(keys + at * PANEL, PANEL))
    store_tile(scores, SPAN, sums)


@inline
def _value_tile(sums: Any, arguments: Any) -> None:
    """Some rows of weights times a panel of the values' dimensions. With each key it fetches upcoming values."""
    (out, out_stride, weights, count, blocks, at, width), (upcoming, fetched, step, row_bytes) = arguments
    for block in range(divide_up(count, LANES)):
        values, ahead = pointer_to(float32, blocks[block]) + at, pointer_to(uint8, upcoming[block] + fetched)
        for key in range(block * LANES, min((block + 1) * LANES, count)):
            for part in range(VECTORS):
                prefetch(ahead + part * step)
            sums = add_outer(sums, weights + key, SPAN, load(values, PANEL))
            values, ahead = values + width, ahead + row_bytes
    store_tile(out, out_stride, sums)


_score, _weigh_values = for_any_rows(_score_tile), for_any_rows(_value_tile)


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
def _finish(out: Activations, state: Floats, width: int, head_dim: int) -> None:
    for at in range(0, head_dim, LANES):
        store_first(out + at, head_dim - at, load(state + at, LANES) / state[width + 1])


def _copy_unscaled(dtype: Any) -> Any:
    @inline
    def copy(out: Floats, width: int, cache: Bytes, scales: Floats, slot: int, count: int, head_dim: int) -> None:
        for row in range(count):
            for at in range(0, width, LANES):
                source = pointer_to(dtype, cache) + ((slot + row) * head_dim + at)
                store(out + (row * width + at), load_first(source, head_dim - at, LANES))

    return copy


@inline
def _copy_int8(out: Floats, width: int, cache: Bytes, scales: Floats, slot: int, count: int, head_dim: int) -> None:
    for row in range(count):
        for at in range(0, width, LANES):
            codes = load_first(pointer_to(int8, cache) + ((slot + row) * head_dim + at), head_dim - at, LANES)
            store(out + (row * width + at), convert(float32, codes) * scales[slot + row])


@inline
def _locate(slots: Longs, stream: Longs, span: Any, pages: Any, caches: Any) -> None:
    """Lists the blocks' slots. `stream` gets addresses: of the keys, the values, and both in the next span."""
    (start, blocks, ahead, longest), (table, origin, page_size), (k_cache, v_cache, row_bytes) = span, pages, caches
    for block in range(blocks):
        position, later = start + block * LANES, min(start + ahead + block * LANES, longest - 1)
        slots[block] = slot = (origin + table[position // page_size]) * page_size + position % page_size
        later_slot = (origin + table[later // page_size]) * page_size + later % page_size
        for index in range(4):
            first = (v_cache if index % 2 else k_cache) + (slot if index < 2 else later_slot) * row_bytes
            stream[index * blocks + block] = address_of(first)
            prefetch(first)  # so that the processor begins to translate the address


@inline
def _transpose_block(keys: Floats, block: int, source: Floats, head_dim: int, width: int, fetch: Any) -> None:
    (upcoming, itemsize), target = fetch, keys + (block // VECTORS * width * PANEL + block % VECTORS * LANES)
    for at in range(0, head_dim, LANES):
        for line in range(0, LANES * LANES * itemsize, LINE_BYTES):
            prefetch(pointer_to(uint8, upcoming + at * LANES * itemsize + line))
        transpose(target + at * PANEL, PANEL, source + at, width)


@inline
def _clear_last_panel(keys: Floats, blocks: int, head_dim: int, width: int) -> None:
    """What was on the stack could be subnormal, and slow to multiply."""
    for block in range(blocks, divide_up(blocks, VECTORS) * VECTORS):
        for at in range(head_dim):
            store(keys + ((block // VECTORS * width + at) * PANEL + block % VECTORS * LANES), splat(0, LANES))


def attention(stored_as: str) -> Any:
    dtype, itemsize = {"float32": (float32, 4), "bfloat16": (bfloat16, 2), "int8": (int8, 1)}[stored_as]
    copy = _copy_int8 if stored_as == "int8" else _copy_unscaled(dtype)

    def kernel(
        task: int,
        jobs: Longs,
        job_count: int,
        all_runs: Longs,
        table: Ints,
        table_stride: int,
        partial_states: Floats,
        heads: int,
        kv_heads: int,
        pages: int,
        page_size: int,
        head_dim: int,
        out: Activations,
        q: Activations,
        q_stride: int,
        k_cache: Bytes,
        k_scales: Floats,
        v_cache: Bytes,
        v_scales: Floats,
    ) -> None:
        """One KV head of a job: some spans of its runs. A job with a place in `partial_states` leaves the merging."""
        kv_head, job = task // job_count, jobs + task % job_count * JOB_FIELDS
        runs, run_count, tokens, shared_spans = all_runs + job[0] * RUN_FIELDS, job[1], job[2], job[3]
        first_span, end_span, place = job[4], job[5], job[6]
        group, width, row_bytes = heads // kv_heads, divide_up(head_dim, PANEL) * PANEL, head_dim * itemsize
        rows, state_size = tokens * group, width + LANES
        in_place = itemsize == 4 and head_dim == width  # or else each block is first copied, as padded floats

        queries, states, latest = scratch(rows * width), scratch(rows * state_size), scratch(TILE_ROWS * state_size)
        keys, scores = scratch(SPAN * width), scratch(TILE_ROWS * SPAN)  # keys are [SPAN / PANEL, width, PANEL]
        copied_keys, copied_values = scratch(LANES * width), scratch(0 if in_place else SPAN * width)
        slots = pointer_to(int64, scratch(2 * 6 * BLOCKS))
        values, stream = slots + BLOCKS, slots + 2 * BLOCKS  # `values` has the address of each block's

        # For each row: its context's length, and its head, counted through the step's tokens and through the job's.
        lengths = pointer_to(int64, scratch(2 * 3 * rows))
        in_step, in_job = lengths + rows, lengths + 2 * rows

        scale, row = float32(LOG2_E / math.sqrt(head_dim)), 0
        for index in range(run_count):
            run = runs + index * RUN_FIELDS
            for token in range(run[0], run[0] + run[1]):
                for head in range(kv_head * group, (kv_head + 1) * group):
                    lengths[row] = run[3] + token - run[0]
                    in_step[row], in_job[row] = token * heads + head, row // group * heads + head
                    source = q + (token * q_stride + head * head_dim)
                    for at in range(0, head_dim, LANES):
                        store(queries + (row * width + at), load_first(source + at, head_dim - at, LANES) * scale)
                    row += 1

        # Part -1 is the prefix, for all the rows. Each other part is the rest of one run's context.
        end_row = 0
        for part in range(-1, run_count):
            run = runs + max(part, 0) * RUN_FIELDS
            if part < 0:
                first_row, end_row, longest = 0, rows, shared_spans * SPAN
                span_from, span_to = first_span, min(end_span, shared_spans)
            else:
                first_row = end_row if part else 0
                end_row, longest = first_row + run[1] * group, run[3] + run[1] - 1
                span_from, span_to = max(first_span, shared_spans), min(end_span, divide_up(longest, SPAN))
            own_pages = table + run[2] * table_stride, kv_head * pages, page_size
            for span in range(span_from, span_to):
                start, ahead = span * SPAN, SPAN if span + 1 < span_to else 0
                count = min(SPAN, longest - start)
                blocks = divide_up(count, LANES)
                _locate(slots, stream, (start, blocks, ahead, longest), own_pages, (k_cache, v_cache, row_bytes))
                # The slots past `count` may hold anything. Their scores are masked, and their values are not used.
                for block in range(blocks):
                    own_keys, values[block] = pointer_to(float32, stream[block]), stream[blocks + block]
                    if not in_place:
                        own_keys, own_values = copied_keys, copied_values + block * LANES * width
                        copy(own_keys, width, k_cache, k_scales, slots[block], LANES, head_dim)
                        copy(own_values, width, v_cache, v_scales, slots[block], LANES, head_dim)
                        values[block] = address_of(own_values)
                    _transpose_block(keys, block, own_keys, head_dim, width, (stream[block + FETCH_AHEAD], itemsize))
                _clear_last_panel(keys, blocks, head_dim, width)

                top = first_row + max(start + 1 - lengths[first_row], 0) * group  # the first row that sees this span
                tiles = divide_up(end_row - top, TILE_ROWS)
                # Several tiles share fetching the next span. One is too quick: the processor would drop most of that.
                key_step = value_step = divide_up(LANES * itemsize, tiles) if ahead and tiles > 1 else 0
                next_values = stream + 3 * blocks
                if not key_step:
                    next_values, value_step = stream + (blocks + FETCH_AHEAD), LANES * itemsize
                for tile in range(tiles):
                    height = divide_up(end_row - top, tiles - tile)
                    seen = min(count, lengths[top + height - 1] - start)
                    for at in range(0, seen, PANEL):
                        operands = scores + at, queries + top * width, width, keys + at * width, head_dim
                        next_keys = stream + (2 * blocks + at // LANES)
                        _score(height, (operands, (next_keys, tile * head_dim * key_step, key_step)))
                    for row in range(height):
                        own = min(seen, lengths[top + row] - start)
                        _softmax(scores + row * SPAN, own, seen, latest + (row * state_size + width))
                    for at in range(0, head_dim, PANEL):
                        weighted = latest + at, state_size, scores, seen, values, at, width
                        _weigh_values(
                            height,
                            (weighted, (next_values, at * itemsize + tile * VECTORS * key_step, value_step, row_bytes)),
                        )
                    for row in range(top, top + height):
                        state = states + row * state_size
                        if place >= 0:
                            state = partial_states + ((place + span * tokens) * heads + in_job[row]) * state_size
                        _merge(state, latest + (row - top) * state_size, width, place >= 0 or span == 0)
                    top += height

        for row in range(rows if place < 0 else 0):
            _finish(out + in_step[row] * head_dim, states + row * state_size, width, head_dim)

    return kernel


def merge_spans(task: int, merges: Longs, partial_states: Floats, heads: int, head_dim: int, out: Activations) -> None:
    """One run. Its job's states are [spans, tokens, heads]."""
    run, width = merges + task * MERGE_FIELDS, divide_up(head_dim, PANEL) * PANEL
    first_token, rows, first_length, state_size = run[0], run[1] * heads, run[3], width + LANES
    for row in range(rows):
        state = partial_states + (run[4] * heads + row) * state_size
        for span in range(1, divide_up(first_length + row // heads, SPAN)):
            _merge(state, state + span * run[5] * heads * state_size, width, False)
        _finish(out + (first_token * heads + row) * head_dim, state, width, head_dim)
