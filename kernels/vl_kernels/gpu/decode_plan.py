"""Cuts a step's decode attention into work items of similar size, on the device, so that a CUDA graph can replay it.

A decode attends to two segments of keys: its group's prefix, and the rest, which it shares with its run. Each segment
is split in proportion to its length. An item is one split for as many decodes as fit a tile. A segment with few
decodes takes a narrow tile, and one with many takes a wide tile, so there are two lists of items.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vl_kernels import sharing
from vl_kernels.batch import PagedBatch

MAX_SPLITS = 64  # of one segment
MIN_SPLIT_TOKENS = 128  # below this, a split's partial result costs too much beside the keys that it reads
_SPLIT_MULTIPLE = 64  # tokens, so that only a segment's last tile of keys is ragged
_BLOCK = 256

# An item's fields: its first place in the sharing table, its decodes, the row of the page table that it reads, its
# first key, the end of its keys, and which of each decode's parts it computes.
ITEM_FIELDS = tl.constexpr(6)
# A place's fields: its decode's row, that decode's length, its first slot among the partial results, and its parts.
PLACE_FIELDS = tl.constexpr(4)

_FIELDS, _OFFSET, _PREFIX = map(tl.constexpr, (sharing.FIELDS, sharing.OFFSET, sharing.PREFIX))
_GROUP_BEFORE, _GROUP_AFTER = map(tl.constexpr, (sharing.GROUP_BEFORE, sharing.GROUP_AFTER))
_RUN_BEFORE, _RUN_AFTER = map(tl.constexpr, (sharing.RUN_BEFORE, sharing.RUN_AFTER))


class TileBudget(NamedTuple):
    decodes: int  # that fit the tile
    splits: int  # that the step's segments with this tile share. One that is due less than one still gets one


@dataclass(frozen=True)
class DecodePlan:
    """A list of items is int32 [1 + the most that it can hold, ITEM_FIELDS], and begins with its length."""

    places: Tensor  # int32 [decodes, PLACE_FIELDS]
    narrow: Tensor
    wide: Tensor | None  # None if no item can need it
    slots: int  # at least the parts of all decodes together


def plan_decodes(batch: PagedBatch, narrow: TileBudget, wide: TileBudget) -> DecodePlan:
    """The shapes depend only on the number of decodes, and on whether the batch has a sharing table."""
    decodes, shares = batch.num_decodes, batch.sharing is not None and batch.num_decodes > 1
    table = batch.seq_lens.new_zeros(decodes, sharing.FIELDS) if batch.sharing is None else batch.sharing
    segments, has_wide = decodes + shares * (decodes // 2), shares and decodes > narrow.decodes
    narrow_items, wide_items = (
        table.new_empty(1 + min(splits + count, MAX_SPLITS * count), ITEM_FIELDS.value, dtype=torch.int32)
        for splits, count in ((narrow.splits, segments), (wide.splits, _most_wide_tiles(decodes, narrow, wide)))
    )
    places = table.new_empty(decodes, PLACE_FIELDS.value, dtype=torch.int32)
    _plan_decodes[(1,)](
        places, narrow_items, wide_items, table, batch.seq_lens, decodes, *narrow, *wide,
        MIN_SPLIT_TOKENS, MAX_SPLITS, _SPLIT_MULTIPLE, _BLOCK,
    )  # fmt: skip
    split_parts = narrow.splits * (narrow.decodes if shares else 1) + has_wide * wide.splits * wide.decodes
    slots = min(2 * decodes + split_parts, 2 * MAX_SPLITS * decodes)
    return DecodePlan(places, narrow_items, wide_items if has_wide else None, slots)


def _most_wide_tiles(decodes: int, narrow: TileBudget, wide: TileBudget) -> int:
    """Among the groups, and again among the runs: the full tiles, and one more for each segment."""
    return 2 * (decodes // wide.decodes + decodes // (narrow.decodes + 1))


@triton.jit(
    do_not_specialize=["table", "seq_lens", "decodes", "narrow_decodes", "narrow_splits", "wide_decodes", "wide_splits"]
)
def _plan_decodes(
    places, narrow_items, wide_items, table, seq_lens, decodes,
    narrow_decodes, narrow_splits, wide_decodes, wide_splits,
    MIN_TOKENS: tl.constexpr, MOST: tl.constexpr, MULTIPLE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program plans the step: it adds up the keys that each list reads, and then writes the items."""
    narrow_keys = tl.full((), 0, tl.int64)
    wide_keys = tl.full((), 0, tl.int64)
    for first in range(0, decodes, BLOCK):
        place = first + tl.arange(0, BLOCK)
        for OWN in tl.static_range(2):
            _, start, end, count, is_wide = _segment(table, seq_lens, place, decodes, narrow_decodes, wide_decodes, OWN)
            keys = tl.where(count > 0, end - start, 0).to(tl.int64)
            narrow_keys += tl.sum(tl.where(is_wide, 0, keys))
            wide_keys += tl.sum(tl.where(is_wide, keys, 0))

    narrow_count = tl.full((), 0, tl.int32)
    wide_count = tl.full((), 0, tl.int32)
    slots = tl.full((), 0, tl.int32)
    for first in range(0, decodes, BLOCK):
        place = first + tl.arange(0, BLOCK)
        live = place < decodes
        parts = tl.full((BLOCK,), 0, tl.int32)
        for OWN in tl.static_range(2):
            row, start, end, count, is_wide = _segment(
                table, seq_lens, place, decodes, narrow_decodes, wide_decodes, OWN
            )
            due = (end - start).to(tl.int64) * tl.where(is_wide, wide_splits, narrow_splits)
            due = (due // tl.maximum(tl.where(is_wide, wide_keys, narrow_keys), 1)).to(tl.int32)
            size = tl.cdiv(end - start, tl.minimum(tl.maximum(due, 1), MOST))
            size = tl.maximum(tl.cdiv(size, MULTIPLE) * MULTIPLE, MIN_TOKENS)
            splits = tl.where(live, tl.maximum(tl.cdiv(end - start, size), OWN), 0)  # padding gets an empty one
            items = tl.where(count > 0, splits, 0)
            narrow_added, wide_added = tl.where(is_wide, 0, items), tl.where(is_wide, items, 0)
            index = tl.where(is_wide, wide_count + tl.cumsum(wide_added), narrow_count + tl.cumsum(narrow_added))
            for split in range(tl.max(items)):
                offset, key = (1 + index - items + split) * ITEM_FIELDS, start + split * size
                fields = place, count, row, key, tl.minimum(key + size, end), parts + split
                for field in tl.static_range(ITEM_FIELDS):
                    tl.store(narrow_items + offset + field, fields[field], split < narrow_added)
                    tl.store(wide_items + offset + field, fields[field], split < wide_added)
            narrow_count += tl.sum(narrow_added)
            wide_count += tl.sum(wide_added)
            parts += splits
        own_row = place + _field(table, place, decodes, _OFFSET)
        entry = places + place * PLACE_FIELDS
        tl.store(entry, own_row, live)
        tl.store(entry + 1, tl.load(seq_lens + own_row, live, other=0), live)
        tl.store(entry + 2, slots + tl.cumsum(parts) - parts, live)
        tl.store(entry + 3, parts, live)
        slots += tl.sum(parts)
    tl.store(narrow_items, narrow_count)
    tl.store(wide_items, wide_count)


@triton.jit
def _segment(table, seq_lens, place, decodes, narrow_decodes, wide_decodes, OWN: tl.constexpr):
    """Each place's prefix, or with OWN the rest of its keys.

    Returns a row of the page table that has those keys, their bounds, the decodes of the tile that begins at the place
    (0 if none does), and whether that tile is wide.
    """
    prefix = _field(table, place, decodes, _PREFIX)
    before = _field(table, place, decodes, _RUN_BEFORE if OWN else _GROUP_BEFORE)
    after = _field(table, place, decodes, _RUN_AFTER if OWN else _GROUP_AFTER)
    row = place + _field(table, place, decodes, _OFFSET)
    if OWN:
        row += after
        start, end = prefix, tl.load(seq_lens + row, place < decodes, other=0).to(tl.int32)
    else:
        start, end = prefix * 0, prefix
    is_wide = before + after >= narrow_decodes
    fitting = tl.where(is_wide, wide_decodes, narrow_decodes)
    return row, start, end, tl.where(before % fitting == 0, tl.minimum(after + 1, fitting), 0), is_wide


@triton.jit
def _field(table, place, decodes, FIELD: tl.constexpr):
    return tl.load(table + place * _FIELDS + FIELD, place < decodes, other=0).to(tl.int32)
