"""Causal attention over the paged KV cache: split-KV for decodes, flash attention for prefill chunks.

In both, the query heads that share a KV head share a tile, so each key is read once for all of them. So do the decodes
of a draft, and those that have a prefix in common: see decode_plan.py.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from vl_kernels.batch import Int8Pages, PagedBatch, Pages
from vl_kernels.device import PROGRAMS_PER_MULTIPROCESSOR, programs_to_fill
from vl_kernels.gpu.decode_plan import ITEM_FIELDS, MAX_SPLITS, PLACE_FIELDS, DecodePlan, TileBudget, plan_decodes
from vl_kernels.gpu.softmax import score_scale, softmax_step
from vl_kernels.gpu.tiles import Tile, dot_width, locate_tile, power_of_two, ragged_grid, tiles_for

# The splits aim to fill the card this many times. A multiprocessor holds one wide tile at a time.
NARROW_WAVES, WIDE_WAVES = 3, 2
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a row that sees no key of a split gives no NaN


def decode_attention(
    out: Tensor, q: Tensor, k_cache: Pages, v_cache: Pages, batch: PagedBatch, tile: Tile | None = None
) -> None:
    """The grids depend on the number of decodes alone, so a CUDA graph can replay them for any lengths and groups."""
    heads, (kv_heads, pages, page_size, head_dim) = q.shape[1], k_cache.shape
    group, dims = heads // kv_heads, dot_width(head_dim)
    if (key := f"triton decode {tile}") not in batch.plans:
        batch.plans[key] = plan_launches(q, k_cache, batch, tile)
    plan, launches = batch.plans[key]
    partials = q.new_empty(plan.slots, heads, head_dim, dtype=torch.float32)
    log_totals = q.new_empty(plan.slots, heads, dtype=torch.float32)
    for items, each in launches:
        _decode[kv_heads, len(items) - 1](
            out, partials, log_totals, q, *_tensors(k_cache), *_tensors(v_cache), batch.page_table, items, plan.places,
            q.stride(0), batch.page_table.stride(0), pages,
            score_scale(head_dim), group, kv_heads, head_dim, page_size, each.queries, each.keys, dims,
            num_warps=each.warps, num_stages=each.stages,
        )  # fmt: skip
    _decode_merge[batch.num_decodes, heads](out, partials, log_totals, plan.places, heads, head_dim, MAX_SPLITS, dims)


def plan_launches(
    q: Tensor, k_cache: Pages, batch: PagedBatch, tile: Tile | None = None
) -> tuple[DecodePlan, list[tuple[Tensor, Tile]]]:
    """A step's plan, and the items and the tile of each launch of `_decode`."""
    kv_heads, _, _, head_dim = k_cache.shape
    tiles, group = tiles_for(q.device, q.dtype, isinstance(k_cache, Int8Pages), head_dim), q.shape[1] // kv_heads
    narrow, wide = (
        replace(each, queries=max(each.queries, power_of_two(group))) for each in (tile or tiles.decode[0], tiles.wide)
    )
    fill = programs_to_fill(q.device)
    plan = plan_decodes(
        batch,
        TileBudget(narrow.queries // group, NARROW_WAVES * fill // kv_heads),
        TileBudget(wide.queries // group, WIDE_WAVES * fill // PROGRAMS_PER_MULTIPROCESSOR // kv_heads),
    )
    return plan, [(items, each) for items, each in ((plan.wide, wide), (plan.narrow, narrow)) if items is not None]


def prefill_attention(
    out: Tensor, q: Tensor, k_cache: Pages, v_cache: Pages, batch: PagedBatch, tile: Tile | None = None
) -> None:
    """Without the chunks' lengths on the host, the grid has room for every token to be in a chunk."""
    tokens, heads, _ = q.shape
    kv_heads, pages, page_size, head_dim = k_cache.shape
    tile = tile or tiles_for(q.device, q.dtype, isinstance(k_cache, Int8Pages), head_dim).prefill[0]
    group, decodes = heads // kv_heads, batch.num_decodes
    prefills = batch.seq_lens.shape[0] - decodes
    chunk_tokens = tokens if batch.chunks is None else tokens - decodes
    _prefill[(ragged_grid(chunk_tokens * group, prefills, tile.queries) * kv_heads,)](
        out, q, *_tensors(k_cache), *_tensors(v_cache), batch.page_table, batch.seq_lens, batch.query_starts,
        q.stride(0), batch.page_table.stride(0), pages, decodes, prefills,
        score_scale(head_dim), group, kv_heads, head_dim, page_size,
        tile.queries, tile.keys, dot_width(head_dim),
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def _tensors(cache: Pages) -> tuple[Tensor, Tensor | None]:
    """A kernel is compiled without the code for scales that are None."""
    return (cache.codes, cache.scales) if isinstance(cache, Int8Pages) else (cache, None)


@triton.jit(
    do_not_specialize=["page_table", "seq_lens", "query_starts", "table_stride", "pages", "decodes", "prefills"]
)
def _prefill(
    out, q, k_cache, k_scales, v_cache, v_scales, page_table, seq_lens, query_starts,
    q_stride, table_stride, pages, decodes, prefills,
    SCALE: tl.constexpr, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """One program attends QUERIES rows of one chunk to one KV head. Bound by arithmetic.

    A row is a pair of a token and a head of the group, so a group of 5 or 7 fills a tile as well as one of 8.
    """
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # a chunk's last tiles see the most keys, so they start first
    kv_head = program % KV_HEADS
    seq, first_row = locate_tile(program // KV_HEADS, query_starts + decodes, prefills, GROUP, QUERIES)
    seq += decodes
    first_token = tl.load(query_starts + seq)
    chunk = (tl.load(query_starts + seq + 1) - first_token).to(tl.int32)
    length = tl.load(seq_lens + seq).to(tl.int32)
    if (first_row >= chunk * GROUP) | (length == 0):
        return
    past = length - chunk

    row = (first_row + tl.arange(0, QUERIES))[:, None]
    token = row // GROUP
    dim = tl.arange(0, DIMS)[None, :]
    column = (kv_head * GROUP + row % GROUP) * HEAD_DIM + dim
    inside = (token < chunk) & (dim < HEAD_DIM)
    queries = tl.load(q + (first_token + token) * q_stride + column, inside, other=0.0)

    table = page_table + seq.to(tl.int64) * table_stride
    first_slot = kv_head.to(tl.int64) * pages * PAGE
    seen_by_all = (past + first_row // GROUP + 1) // KEYS * KEYS
    end = past + tl.minimum((first_row + QUERIES - 1) // GROUP + 1, chunk)
    acc = tl.full((QUERIES, DIMS), 0.0, tl.float32)
    peak = tl.full((QUERIES,), float("-inf"), tl.float32)
    total = tl.full((QUERIES,), 0.0, tl.float32)
    acc, peak, total = _attend(
        acc, peak, total, queries, past + token, k_cache, k_scales, v_cache, v_scales, first_slot,
        table, 0, seen_by_all, SCALE, HEAD_DIM, PAGE, KEYS, DIMS, MASKED=False,
    )  # fmt: skip
    # A tile or two, which need no pipeline. With one, Triton 3.6's ptxas serialises every wgmma of a 128x128 tile.
    acc, peak, total = _attend(
        acc, peak, total, queries, past + token, k_cache, k_scales, v_cache, v_scales, first_slot,
        table, seen_by_all, end, SCALE, HEAD_DIM, PAGE, KEYS, DIMS, MASKED=True, STAGES=1,
    )  # fmt: skip
    tl.store(out + (first_token + token) * (KV_HEADS * GROUP * HEAD_DIM) + column, acc / total[:, None], inside)


@triton.jit(do_not_specialize=["page_table", "table_stride", "pages"])
def _decode(
    out, partials, log_totals, q, k_cache, k_scales, v_cache, v_scales, page_table, items, places,
    q_stride, table_stride, pages,
    SCALE: tl.constexpr, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """One program attends one item's decodes to its keys, for one KV head. Bound by memory, unless its tile is wide.

    It writes the output of a decode that has only this part.
    """
    if tl.program_id(1) >= tl.load(items):
        return
    kv_head = tl.program_id(0)
    item = items + (1 + tl.program_id(1)) * ITEM_FIELDS
    live, place, head = _item_rows(item, places, kv_head, GROUP, QUERIES)
    dim = tl.arange(0, DIMS)[None, :]
    token = tl.load(place, live, other=0).to(tl.int64)
    inside = live[:, None] & (dim < HEAD_DIM)
    queries = tl.load(q + (token * q_stride + head * HEAD_DIM)[:, None] + dim, inside, other=0.0)

    end = tl.load(item + 4)
    last_visible = tl.minimum(tl.load(place + 1, live, other=0), end)[:, None] - 1
    table = page_table + tl.load(item + 2).to(tl.int64) * table_stride
    first_slot = kv_head.to(tl.int64) * pages * PAGE
    acc = tl.full((QUERIES, DIMS), 0.0, tl.float32)
    peak = tl.full((QUERIES,), _NO_SCORE, tl.float32)
    total = tl.full((QUERIES,), 0.0, tl.float32)
    acc, peak, total = _attend(
        acc, peak, total, queries, last_visible, k_cache, k_scales, v_cache, v_scales, first_slot,
        table, tl.load(item + 3), end, SCALE, HEAD_DIM, PAGE, KEYS, DIMS, MASKED=True,
    )  # fmt: skip
    total = tl.where(total == 0, 1.0, total)  # a row that saw no key gives 0
    result = acc / total[:, None]
    live, place, head = _item_rows(item, places, kv_head, GROUP, QUERIES)
    is_whole = tl.load(place + 3, live, other=0) == 1
    is_part = live & ~is_whole
    output = tl.load(place, live, other=0) * (KV_HEADS * GROUP) + head
    tl.store((out + output * HEAD_DIM)[:, None] + dim, result, is_whole[:, None] & (dim < HEAD_DIM))
    part = (tl.load(place + 2, live, other=0) + tl.load(item + 5)) * (KV_HEADS * GROUP) + head
    tl.store((partials + part * HEAD_DIM)[:, None] + dim, result, is_part[:, None] & (dim < HEAD_DIM))
    tl.store(log_totals + part, peak + tl.log2(total), is_part)


@triton.jit
def _item_rows(item, places, kv_head, GROUP: tl.constexpr, QUERIES: tl.constexpr):
    """For each row of an item's tile: whether it is in use, its decode's place, and its head.

    The loads are volatile, so that a second call computes these again and no register holds them in between.
    """
    row = tl.arange(0, QUERIES)
    first, count = tl.load(item, volatile=True), tl.load(item + 1, volatile=True)
    return row // GROUP < count, places + (first + row // GROUP) * PLACE_FIELDS, kv_head * GROUP + row % GROUP


@triton.jit
def _decode_merge(
    out, partials, log_totals, places,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PARTS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """One program merges the parts of one head of one decode. Bound by the latency of its loads."""
    place, head = places + tl.program_id(0) * PLACE_FIELDS, tl.program_id(1)
    token, first_slot, parts = tl.load(place).to(tl.int64), tl.load(place + 2), tl.load(place + 3)
    if parts == 1:
        return
    dim = tl.arange(0, DIMS)
    merged = tl.full((DIMS,), 0.0, tl.float32)
    peak = tl.full((), _NO_SCORE, tl.float32)
    total = tl.full((), 0.0, tl.float32)
    for first in range(0, parts, PARTS):
        index = first + tl.arange(0, PARTS)
        part = (first_slot + index) * HEADS + head
        inside = (index[:, None] < parts) & (dim[None, :] < HEAD_DIM)
        values = tl.load(partials + part[:, None] * HEAD_DIM + dim[None, :], inside, other=0.0)
        log_total = tl.load(log_totals + part, index < parts, other=_NO_SCORE)
        new_peak = tl.maximum(peak, tl.max(log_total, 0))
        weights, decay = tl.exp2(log_total - new_peak), tl.exp2(peak - new_peak)
        merged = merged * decay + tl.sum(values * weights[:, None], 0)
        peak, total = new_peak, total * decay + tl.sum(weights, 0)
    tl.store(out + (token * HEADS + head) * HEAD_DIM + dim, merged / total, dim < HEAD_DIM)


@triton.jit
def _attend(
    acc, peak, total, queries, last_visible, k_cache, k_scales, v_cache, v_scales, first_slot, table, start, end,
    SCALE: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr,
    KEYS: tl.constexpr, DIMS: tl.constexpr, MASKED: tl.constexpr, STAGES: tl.constexpr = None,
):  # fmt: skip
    """Folds the keys from start to end into the running softmax. Unless MASKED, they are whole tiles that all rows see.

    Slots past `end` may hold NaN, which a weight of 0 would not cancel, so they are never loaded. The scales of an
    8-bit cache multiply the scores and the weights, which are fewer than its keys and values.
    """
    k_head, v_head = k_cache + first_slot * HEAD_DIM, v_cache + first_slot * HEAD_DIM
    dim = tl.arange(0, DIMS)[None, :]
    for first in tl.range(start, end, KEYS, num_stages=STAGES):
        position = first + tl.arange(0, KEYS)
        if MASKED:
            page = tl.load(table + position // PAGE, position < end, other=0)
            inside = (position[:, None] < end) & (dim < HEAD_DIM)
        else:
            page = tl.load(table + position // PAGE)
            inside = dim < HEAD_DIM
        slot = page.to(tl.int64) * PAGE + position % PAGE
        keys = _widened(tl.load((k_head + slot * HEAD_DIM)[:, None] + dim, inside, other=0.0), queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if k_scales is not None:
            scores *= _widened_scales(k_scales + first_slot + slot, position < end)
        if MASKED:
            scores = tl.where(position[None, :] <= last_visible, scores, float("-inf"))
        weights, decay, peak, total = softmax_step(scores, peak, total, SCALE)
        if v_scales is not None:
            weights *= _widened_scales(v_scales + first_slot + slot, position < end)
        values = _widened(tl.load((v_head + slot * HEAD_DIM)[:, None] + dim, inside, other=0.0), queries.dtype)
        acc = tl.dot(weights.to(values.dtype), values, acc * decay, input_precision="ieee")
    return acc, peak, total


@triton.jit
def _widened(stored, DTYPE: tl.constexpr):
    """A code becomes a 128th of itself. Its scale is then so much larger, or a weight times it would underflow float16.

    Ampere converts integers at an eighth of its usual rate, so the code is added to the bits of 1.5 * 2^16 instead.
    """
    if stored.dtype == tl.int8:
        stored = ((stored.to(tl.int32) + 0x47C00000).to(tl.float32, bitcast=True) - 98304.0).to(DTYPE)
    return stored


@triton.jit
def _widened_scales(scales, inside):
    return (tl.load(scales, inside, other=0.0) * 128)[None, :]
