"""Cuts a step's decodes and chunks into jobs for the attention in jit/paged_attention.py."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from vl_kernels.batch import Int8Pages, PagedBatch, Pages
from vl_kernels.cpu.host import LANES, PANEL, SPAN
from vl_kernels.cpu.library import address, kernel

RUN_FLOATS = 384 * 64  # of a run's queries for one KV head, at most
TASKS_PER_THREAD = 4  # with fewer, the contexts are split too
PARTIAL_FLOATS = 2**22  # the most that the split contexts' states may take


class _Run(NamedTuple):
    """Consecutive tokens of one sequence."""

    first_token: int
    tokens: int
    sequence: int  # a row of the page table that has all its pages
    first_length: int

    @property
    def spans(self) -> int:
        return -(-(self.first_length + self.tokens - 1) // SPAN)


@dataclass(frozen=True)
class _Plan:
    tasks: int
    arguments: tuple[int, ...]  # those that are the same in every layer
    merges: tuple[int, ...]  # likewise for the launch that merges split contexts, if there is one
    tensors: tuple[Tensor, ...]  # that the arguments point to
    empty_rows: list[int]


def decode_attention(out: Tensor, q: Tensor, k_cache: Pages, v_cache: Pages, batch: PagedBatch) -> None:
    """The rows that check one sequence's draft read its context once."""
    _attend("cpu decode", _decode_runs, out, q, k_cache, v_cache, batch)


def prefill_attention(out: Tensor, q: Tensor, k_cache: Pages, v_cache: Pages, batch: PagedBatch) -> None:
    _attend("cpu prefill", _chunk_runs, out, q, k_cache, v_cache, batch)


def _attend(
    name: str,
    find_runs: Callable[[PagedBatch, int], Iterator[_Run]],
    out: Tensor,
    q: Tensor,
    k_cache: Pages,
    v_cache: Pages,
    batch: PagedBatch,
) -> None:
    if (plan := batch.plans.get(name)) is None:
        plan = batch.plans[name] = _plan(list(find_runs(batch, k_cache.shape[2])), q, k_cache, batch.page_table)
    token_stride, head_stride, _ = q.stride()
    assert q.dtype is torch.float32 and head_stride == q.shape[2]
    launch = kernel("paged_attention:attention", "int8" if isinstance(k_cache, Int8Pages) else "float32")
    merge = kernel("paged_attention:merge_spans")  # now, so that the first long context does not wait for the compiler
    target = address(out)
    launch(plan.tasks, *plan.arguments, target, q.data_ptr(), token_stride, *_addresses(k_cache), *_addresses(v_cache))
    if plan.merges:
        merge(*plan.merges, target)
    if plan.empty_rows:
        out[plan.empty_rows] = 0


def _addresses(cache: Pages) -> tuple[int, int]:
    if isinstance(cache, Int8Pages):
        return address(cache.codes, torch.int8), address(cache.scales)
    return address(cache), 0


def _decode_runs(batch: PagedBatch, page_size: int) -> Iterator[_Run]:
    """A decode continues the one before it if it is one token longer, and has that one's pages."""
    lengths, table, first = batch.seq_lens[: batch.num_decodes].tolist(), batch.page_table.numpy(), 0
    for row, (length, following) in enumerate(pairwise([*lengths, 0])):
        pages = -(-length // page_size)
        if not length or following != length + 1 or table[row, :pages].tobytes() != table[row + 1, :pages].tobytes():
            yield _Run(first, row + 1 - first, row, lengths[first])
            first = row + 1


def _chunk_runs(batch: PagedBatch, page_size: int) -> Iterator[_Run]:
    first, lengths = batch.num_decodes, batch.seq_lens.tolist()
    for sequence, (start, end) in enumerate(pairwise(batch.query_starts[first:].tolist()), first):
        if lengths[sequence] and start < end:
            yield _Run(start, end - start, sequence, lengths[sequence] - (end - start) + 1)


def _plan(found: list[_Run], q: Tensor, cache: Pages, page_table: Tensor) -> _Plan:
    (_, heads, head_dim), (kv_heads, pages, page_size, _) = q.shape, cache.shape
    assert page_size % LANES == 0
    width = head_dim + -head_dim % PANEL
    most = max(RUN_FLOATS // (heads // kv_heads * width), 1)
    runs = [part for run in found if run.first_length for part in _cut(run, most)]
    runs.sort(key=lambda run: -run.tokens * run.spans)  # so that the threads end together

    pieces = TASKS_PER_THREAD * (torch.get_num_threads() - 1) // max(len(runs) * kv_heads, 1) + 1
    jobs, split, places = [], [], 0
    for run in runs:
        count, needed = min(pieces, run.spans), run.spans * run.tokens
        if count > 1 and (places + needed) * heads * (width + LANES) <= PARTIAL_FLOATS:
            jobs += [(*run, run.spans * i // count, run.spans * (i + 1) // count, places) for i in range(count)]
            split.append((*run, 0, run.spans, places))
            places += needed
        else:
            jobs.append((*run, 0, run.spans, -1))

    listed, states = torch.tensor(jobs + split, dtype=torch.int64), q.new_empty(places * heads * (width + LANES))
    table = page_table.contiguous()
    arguments = listed.data_ptr(), len(jobs), address(table, torch.int32), table.stride(0), states.data_ptr()
    merges = (len(split), listed[len(jobs) :].data_ptr(), states.data_ptr(), heads, head_dim) if split else ()
    return _Plan(
        tasks=len(jobs) * kv_heads,
        arguments=(*arguments, heads, kv_heads, pages, page_size, head_dim),
        merges=merges,
        tensors=(listed, table, states),
        empty_rows=[run.first_token for run in found if not run.first_length],
    )


def _cut(run: _Run, most: int) -> Iterator[_Run]:
    parts = -(-run.tokens // most)
    for start, end in pairwise(run.tokens * part // parts for part in range(parts + 1)):
        yield _Run(run.first_token + start, end - start, run.sequence, run.first_length + start)
