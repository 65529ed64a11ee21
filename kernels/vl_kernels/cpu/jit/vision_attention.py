"""The ViT's attention within windows or whole images, as flash attention. Arithmetic bounds it.

A panel of queries lies across the lanes of a tile's row. Both products then broadcast keys and values, a head may have
any size, and the softmax needs no operation across lanes.
"""

import math
from typing import Any

from vl_kernels.cpu.host import LANES, PANEL, TILE_ROWS
from vl_kernels.cpu.jit.compiler import inline
from vl_kernels.cpu.jit.functions import LOG2_E, divide_up, power_of_two
from vl_kernels.cpu.jit.tiles import add_outer, for_any_rows, load_like, scale_columns, store_tile, transpose
from vl_kernels.cpu.jit.vectors import (
    Floats,
    Longs,
    fma,
    load,
    load_first,
    maximum,
    prefetch,
    scratch,
    splat,
    store,
    store_first,
)

KEYS = 96  # at most, whose scores stay in the first-level cache


@inline
def _score_tile(sums: Any, arguments: Any) -> None:
    """The scores of some keys, which also raise `peaks`."""
    scores, peaks, keys, width, queries, head_dim = arguments
    for at in range(head_dim):
        sums = add_outer(sums, keys + at, width, load(queries + at * PANEL, PANEL))
    store_tile(scores, PANEL, sums)
    highest = load(peaks, PANEL)
    for row in range(len(sums)):
        highest = maximum(sums[row], highest)
    store(peaks, highest)


@inline
def _value_tile(sums: Any, arguments: Any) -> None:
    """Scales some dimensions of the output by `kept`, and adds the weighted values."""
    out, kept, values, width, weights, count = arguments
    sums = scale_columns(load_like(sums, out, PANEL), load(kept, PANEL))
    for key in range(count):
        sums = add_outer(sums, values + key * width, 1, load(weights + key * PANEL, PANEL))
    store_tile(out, PANEL, sums)


_score, _add_values = for_any_rows(_score_tile), for_any_rows(_value_tile)


@inline
def _height(left: int) -> int:
    """Of the next tile. A short one would wait for its own sums, so the last two share what is left."""
    return TILE_ROWS if left >= 2 * TILE_ROWS else left if left <= TILE_ROWS else left // 2


@inline
def _copy_rows(target: Floats, width: int, source: Floats, stride: int, rows: int, head_dim: int, scale: float) -> None:
    for row in range(rows):
        for at in range(0, width, LANES):
            store(target + (row * width + at), load_first(source + (row * stride + at), head_dim - at, LANES) * scale)


def attention(task: int, out: Floats, qkv: Floats, blocks: Longs, block_count: int, heads: int, head_dim: int) -> None:
    """One head of a block of queries. A block is its first patch and its end, and then its segment's."""
    head, block = task // block_count, blocks + 4 * (task % block_count)
    first, end, first_key, end_key = block[0], block[1], block[2], block[3]
    stride, width, panels = 3 * heads * head_dim, divide_up(head_dim, LANES) * LANES, divide_up(end - first, PANEL)
    q, size = qkv + head * head_dim, width * PANEL
    k, v = q + heads * head_dim, q + 2 * heads * head_dim
    queries, sums = scratch(panels * size), scratch(panels * size)  # [panels, width, PANEL]
    peaks, totals, kept = scratch(panels * PANEL), scratch(panels * PANEL), scratch(PANEL)
    # In qkv, one head's rows are so far apart that few stay in the cache.
    keys, values, scores = scratch(KEYS * width), scratch(KEYS * width), scratch(KEYS * PANEL)

    for row in range(0, panels * PANEL, LANES):
        for at in range(0, LANES * width, LANES):
            store(keys + at, splat(0, LANES))
        rows = min(end - first - row, LANES)
        _copy_rows(keys, width, q + (first + row) * stride, stride, rows, head_dim, LOG2_E / math.sqrt(head_dim))
        for at in range(0, width, LANES):
            transpose(queries + (row // PANEL * size + at * PANEL + row % PANEL), PANEL, keys + at, width)
        store(peaks + row, splat(-math.inf, LANES))
        store(totals + row, splat(0, LANES))
    for at in range(0, panels * size, LANES):
        store(sums + at, splat(0, LANES))

    for start in range(first_key, end_key, KEYS):
        count = min(KEYS, end_key - start)
        _copy_rows(keys, width, k + start * stride, stride, count, head_dim, 1.0)
        _copy_rows(values, width, v + start * stride, stride, count, head_dim, 1.0)
        for panel in range(panels):
            own_peaks, own_totals, key = peaks + panel * PANEL, totals + panel * PANEL, 0
            store(kept, load(own_peaks, PANEL))
            while key < count:
                height, own = _height(count - key), queries + panel * size
                _score(height, (scores + key * PANEL, own_peaks, keys + key * width, width, own, head_dim))
                key += height
            highest, added = load(own_peaks, PANEL), splat(0, PANEL)
            # The panels share fetching the next keys and values, a line of each with every row of scores.
            ahead, at = start + KEYS + KEYS * panel // panels, 0
            for key in range(count):
                prefetch(k + (ahead * stride + at))
                prefetch(v + (ahead * stride + at))
                ahead, at = (ahead, at + 16) if at + 16 < head_dim else (ahead + 1, 0)
                weights = power_of_two(load(scores + key * PANEL, PANEL) - highest)
                store(scores + key * PANEL, weights)
                added += weights
            store(kept, power_of_two(load(kept, PANEL) - highest))
            store(own_totals, fma(load(own_totals, PANEL), load(kept, PANEL), added))
            at = 0
            while at < head_dim:
                height = _height(head_dim - at)
                _add_values(height, (sums + (panel * size + at * PANEL), kept, values + at, width, scores, count))
                at += height

    for row in range(0, end - first, LANES):
        for at in range(0, width, LANES):
            transpose(keys + at, width, sums + (row // PANEL * size + at * PANEL + row % PANEL), PANEL)
        for index in range(min(end - first - row, LANES)):
            target, scale = out + ((first + row + index) * heads + head) * head_dim, 1 / totals[row + index]
            for at in range(0, head_dim, LANES):
                store_first(target + at, head_dim - at, load(keys + (index * width + at), LANES) * scale)
