"""Cuts a step's decodes and chunks into jobs for the attention in jit/paged_attention.py."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from vl_kernels.batch import Int8Pages, PagedBatch, Pages
from vl_kernels.cpu.host import LANES, PANEL, SPAN
from vl_kernels.cpu.library import address, kernel
from vl_kernels.sharing import listed_groups

RUN_FLOATS = 384 * 64  # of a job's queries for one KV head, at most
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


class _Group(NamedTuple):
    """Runs whose sequences begin with the same pages, or one run."""

    runs: list[_Run]
    shared_spans: int = 0

    @property
    def tokens(self) -> int:
        return sum(run.tokens for run in self.runs)

    @property
    def spans(self) -> int:
        return max(run.spans for run in self.runs)


@dataclass(frozen=True)
class _Plan:
    tasks: int
    arguments: tuple[int, ...]  # those that are the same in every layer
    merges: tuple[int, ...]  # likewise for the launch that merges split contexts, if there is one
    tensors: tuple[Tensor, ...]  # that the arguments point to
    empty_rows: list[int]


def decode_attention(out: Tensor, q: Tensor, k_cache: Pages, v_cache: Pages, batch: PagedBatch) -> None:
    """A draft reads its context once, and so do the decodes that share a prefix."""
    _attend("cpu decode", _decode_groups, out, q, k_cache, v_cache, batch)


def prefill_attention(out: Tensor, q: Tensor, k_cache: Pages, v_cache: Pages, batch: PagedBatch) -> None:
    _attend("cpu prefill", _chunk_groups, out, q, k_cache, v_cache, batch)


def _attend(
    name: str,
    find_groups: Callable[[PagedBatch], Iterator[_Group]],
    out: Tensor,
    q: Tensor,
    k_cache: Pages,
    v_cache: Pages,
    batch: PagedBatch,
) -> None:
    if (plan := batch.plans.get(name)) is None:
        plan = batch.plans[name] = _plan(list(find_groups(batch)), q, k_cache, batch.page_table)
    token_stride, head_stride, _ = q.stride()
    assert head_stride == q.shape[2]
    stored_as = "int8" if isinstance(k_cache, Int8Pages) else str(q.dtype).removeprefix("torch.")
    launch = kernel("paged_attention:attention", stored_as, dtype=q.dtype)
    # Now, so that the first long context does not wait for the compiler.
    merge = kernel("paged_attention:merge_spans", dtype=q.dtype)
    target, caches = address(out, q.dtype), (*_addresses(k_cache, q.dtype), *_addresses(v_cache, q.dtype))
    launch(plan.tasks, *plan.arguments, target, q.data_ptr(), token_stride, *caches)
    if plan.merges:
        merge(*plan.merges, target)
    if plan.empty_rows:
        out[plan.empty_rows] = 0


def _addresses(cache: Pages, dtype: torch.dtype) -> tuple[int, int]:
    if isinstance(cache, Int8Pages):
        return address(cache.codes, torch.int8), address(cache.scales)
    return address(cache, dtype), 0


def _decode_groups(batch: PagedBatch) -> Iterator[_Group]:
    lengths = batch.seq_lens[: batch.num_decodes].tolist()
    if batch.sharing is None:
        yield from (_Group([_Run(row, 1, row, length)]) for row, length in enumerate(lengths))
        return
    for prefix, runs in listed_groups(batch.sharing.tolist()):
        yield _Group([_Run(rows[0], len(rows), rows[-1], lengths[rows[0]]) for rows in runs], prefix // SPAN)


def _chunk_groups(batch: PagedBatch) -> Iterator[_Group]:
    first, lengths = batch.num_decodes, batch.seq_lens.tolist()
    for sequence, (start, end) in enumerate(pairwise(batch.query_starts[first:].tolist()), first):
        if lengths[sequence] and start < end:
            yield _Group([_Run(start, end - start, sequence, lengths[sequence] - (end - start) + 1)])


def _plan(found: list[_Group], q: Tensor, cache: Pages, page_table: Tensor) -> _Plan:
    (_, heads, head_dim), (kv_heads, pages, page_size, _) = q.shape, cache.shape
    assert page_size % LANES == 0
    width = head_dim + -head_dim % PANEL
    most = max(RUN_FLOATS // (heads // kv_heads * width), 1)
    groups = [part for group in found if group.runs[0].first_length for part in _cut(group, most)]
    groups.sort(key=lambda group: -group.tokens * group.spans)  # so that the threads end together

    pieces = TASKS_PER_THREAD * (torch.get_num_threads() - 1) // max(len(groups) * kv_heads, 1) + 1
    jobs: list[tuple[int, ...]] = []
    merges: list[tuple[int, ...]] = []
    runs: list[_Run] = []
    places = 0
    for group in groups:
        spans, tokens = group.spans, group.tokens
        members, count = (len(runs), len(group.runs), tokens, group.shared_spans), min(pieces, spans)
        runs += group.runs
        if count == 1 or (places + spans * tokens) * heads * (width + LANES) > PARTIAL_FLOATS:
            jobs.append((*members, 0, spans, -1))
            continue
        jobs += [(*members, spans * i // count, spans * (i + 1) // count, places) for i in range(count)]
        firsts = accumulate((run.tokens for run in group.runs), initial=places)
        merges += [(*run, first, tokens) for run, first in zip(group.runs, firsts, strict=False)]
        places += spans * tokens

    job_list, run_list, merge_list = (torch.tensor(each, dtype=torch.int64) for each in (jobs, runs, merges))
    table, states = page_table.contiguous(), q.new_empty(places * heads * (width + LANES), dtype=torch.float32)
    arguments = job_list.data_ptr(), len(jobs), run_list.data_ptr(), address(table, torch.int32), table.stride(0)
    return _Plan(
        tasks=len(jobs) * kv_heads,
        arguments=(*arguments, states.data_ptr(), heads, kv_heads, pages, page_size, head_dim),
        merges=(len(merges), merge_list.data_ptr(), states.data_ptr(), heads, head_dim) if merges else (),
        tensors=(job_list, run_list, merge_list, table, states),
        empty_rows=[group.runs[0].first_token for group in found if not group.runs[0].first_length],
    )


def _cut(group: _Group, most: int) -> Iterator[_Group]:
    """Into equal parts of at most so many tokens."""
    if (tokens := group.tokens) <= most:
        yield group
        return
    parts, starts = -(-tokens // most), list(accumulate((run.tokens for run in group.runs), initial=0))
    for start, end in pairwise(tokens * part // parts for part in range(parts + 1)):
        runs = []
        for run, first in zip(group.runs, starts, strict=False):
            skipped, kept = max(start - first, 0), min(end - first, run.tokens)
            if skipped < kept:
                runs.append(_Run(run.first_token + skipped, kept - skipped, run.sequence, run.first_length + skipped))
        yield _Group(runs, group.shared_spans)
