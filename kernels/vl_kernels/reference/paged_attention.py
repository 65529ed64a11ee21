"""Causal attention over the paged KV cache.

On a CPU, decodes read the cache where it lies, all in one batch: a sampled matrix product gives their scores, and a
weighted embedding bag sums their values. A prefill chunk copies its context out once, which is cheap beside its
arithmetic. On a GPU, where these kernels are the last resort, and with an 8-bit cache, a decode is treated as a
chunk of one token. Decodes that share keys, in a draft or in a prefix, copy those out once and attend to them together.
"""

import warnings
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from vl_kernels.batch import Int8Pages, PagedBatch, Pages
from vl_kernels.sharing import listed_groups

# torch's causal attention skips keys only in blocks of 512, and only for a chunk with no past, so we cut the triangle.
QUERY_BLOCK = 128


@dataclass(frozen=True)
class _DecodePlan:
    """A sparse matrix with a row for each head of each decode, and an entry for each cache row that it attends to."""

    pattern: Tensor  # CSR [decodes * heads, kv_heads * slots]
    row_starts: Tensor
    cache_rows: Tensor  # [entries]
    padded: Tensor  # [decodes * heads, longest]: -inf, but where `places` puts the scores
    places: Tensor  # [entries]


@dataclass(frozen=True)
class _ChunkPlan:
    start: int  # in the step's tokens
    end: int
    length: int
    pages: Tensor  # [kv_heads * its pages], counted through all the heads of the cache
    mask: Tensor  # [QUERY_BLOCK, at least length]; its bottom right corner masks any block


def decode_attention(out: Tensor, q: Tensor, k_cache: Pages, v_cache: Pages, batch: PagedBatch) -> None:
    if batch.sharing is None:
        _attend_separately(out, q, k_cache, v_cache, batch)
        return
    if "reference groups" not in batch.plans:
        groups = [(prefix, runs) for prefix, runs in listed_groups(batch.sharing.tolist()) if prefix or runs[0][1:]]
        lengths = batch.seq_lens.clone()
        lengths[[row for _, runs in groups for rows in runs for row in rows]] = 0
        batch.plans["reference groups"] = groups, batch.seq_lens.tolist(), replace(batch, seq_lens=lengths)
    groups, lengths, others = batch.plans["reference groups"]
    _attend_separately(out, q, k_cache, v_cache, others)
    for prefix, runs in groups:
        shared = [_positions(cache, batch.page_table[runs[0][0]], 0, prefix) for cache in (k_cache, v_cache)]
        for rows in runs:
            table, end = batch.page_table[rows[-1]], lengths[rows[-1]]
            own = [_positions(cache, table, prefix, end) for cache in (k_cache, v_cache)]
            out[rows.start : rows.stop] = _attend_run(q[rows.start : rows.stop], shared, own)


def _attend_run(q: Tensor, shared: list[Tensor], own: list[Tensor]) -> Tensor:
    """One softmax over both parts' keys. Each part is keys and values, and `own` ends with those of the run."""
    (tokens, _, head_dim), (kv_heads, count, _) = q.shape, own[0].shape
    queries = q.to(own[0].dtype).unflatten(1, (kv_heads, -1)) * head_dim**-0.5
    scores = [torch.einsum("thgd,hkd->hgtk", queries, keys) for keys, _ in (shared, own)]
    scores[1] += queries.new_full((tokens, count), -torch.inf).triu_(count - tokens + 1)
    weights = torch.cat(scores, 3).softmax(3).split([each.shape[3] for each in scores], 3)
    first, second = (torch.einsum("hgtk,hkd->thgd", *each) for each in ((weights[0], shared[1]), (weights[1], own[1])))
    return (first + second).flatten(1)


def _positions(cache: Pages, pages: Tensor, start: int, end: int) -> Tensor:
    """[kv_heads, end - start, head_dim], in at least float32, from one row of the page table."""
    if isinstance(cache, Int8Pages):
        return _positions(cache.codes, pages, start, end) * _positions(cache.scales[..., None], pages, start, end)
    positions, page_size = torch.arange(start, end, device=pages.device), cache.shape[2]
    found = cache[:, pages[positions // page_size], positions % page_size]
    return found.to(torch.promote_types(found.dtype, torch.float32))


def _attend_separately(out: Tensor, q: Tensor, k_cache: Pages, v_cache: Pages, batch: PagedBatch) -> None:
    decodes = batch.num_decodes
    if q.is_cpu and isinstance(k_cache, Tensor) and isinstance(v_cache, Tensor):
        if "reference decode" not in batch.plans:
            batch.plans["reference decode"] = _plan_decodes(q, k_cache, batch)
        out[:decodes] = _attend_sparsely(q[:decodes], k_cache, v_cache, batch.plans["reference decode"])
    else:
        decode_as_chunks(out, q, k_cache, v_cache, batch)


def decode_as_chunks(out: Tensor, q: Tensor, k_cache: Pages, v_cache: Pages, batch: PagedBatch) -> None:
    if "reference decode chunks" not in batch.plans:
        batch.plans["reference decode chunks"] = _plan_chunks(q, k_cache, batch, 0, list(range(batch.num_decodes + 1)))
    out[: batch.num_decodes] = 0
    for chunk in batch.plans["reference decode chunks"]:
        _attend_chunk(out, q, k_cache, v_cache, chunk)


def prefill_attention(out: Tensor, q: Tensor, k_cache: Pages, v_cache: Pages, batch: PagedBatch) -> None:
    if "reference prefill" not in batch.plans:
        first = batch.num_decodes
        batch.plans["reference prefill"] = _plan_chunks(q, k_cache, batch, first, batch.query_starts[first:].tolist())
    for chunk in batch.plans["reference prefill"]:
        _attend_chunk(out, q, k_cache, v_cache, chunk)


def _attend_sparsely(q: Tensor, k_cache: Tensor, v_cache: Tensor, plan: _DecodePlan) -> Tensor:
    decodes, _, head_dim = q.shape
    queries, keys, values = q.reshape(-1, head_dim), k_cache.view(-1, head_dim), v_cache.view(-1, head_dim)
    if q.dtype == torch.float32:
        scores = torch.sparse.sampled_addmm(plan.pattern, queries, keys.T, beta=0, alpha=head_dim**-0.5).values()
    else:  # the sampled product has no 16-bit form
        rows = zip(
            queries.float() * head_dim**-0.5, plan.cache_rows.split(plan.row_starts.diff().tolist()), strict=True
        )
        scores = torch.cat([keys.index_select(0, row).float() @ query for query, row in rows])
    plan.padded.view(-1).scatter_(0, plan.places, scores)
    weights = plan.padded.softmax(dim=1).view(-1).index_select(0, plan.places).to(q.dtype)
    out = F.embedding_bag(
        plan.cache_rows, values, plan.row_starts, mode="sum", per_sample_weights=weights, include_last_offset=True
    )
    return out.view(decodes, -1)


def _attend_chunk(out: Tensor, q: Tensor, k_cache: Pages, v_cache: Pages, chunk: _ChunkPlan) -> None:
    keys, values = _context(k_cache, chunk).to(q.dtype), _context(v_cache, chunk).to(q.dtype)
    out, q = (rows[None, chunk.start : chunk.end].transpose(1, 2) for rows in (out.view(q.shape), q))
    tokens = chunk.end - chunk.start
    # A GPU's fused backends want an aligned mask, and a slice of ours is not aligned.
    with nullcontext() if q.is_cpu else sdpa_kernel(SDPBackend.MATH):
        for start in range(0, tokens, QUERY_BLOCK):
            end = min(start + QUERY_BLOCK, tokens)
            seen = chunk.length - tokens + end
            mask = chunk.mask[start - end :, -seen:]
            out[:, :, start:end] = F.scaled_dot_product_attention(
                q[:, :, start:end], keys[:, :, :seen], values[:, :, :seen], mask, enable_gqa=True
            )


def _context(cache: Pages, chunk: _ChunkPlan) -> Tensor:
    """[1, kv_heads, length, head_dim]"""
    if isinstance(cache, Int8Pages):
        return _context(cache.codes, chunk) * _context(cache.scales[..., None], chunk)
    kv_heads, _, _, head_dim = cache.shape
    return cache.flatten(0, 1).index_select(0, chunk.pages).view(1, kv_heads, -1, head_dim)[:, :, : chunk.length]


def _plan_chunks(q: Tensor, cache: Pages, batch: PagedBatch, first: int, starts: list[int]) -> list[_ChunkPlan]:
    """For the sequences from `first` on, whose tokens `starts` bounds. Padding is left out."""
    lengths = batch.seq_lens[first : first + len(starts) - 1].tolist()
    longest = max(lengths)
    mask = q.new_full((QUERY_BLOCK, longest), -torch.inf).triu_(longest - QUERY_BLOCK + 1)
    return [
        _ChunkPlan(starts[i], starts[i + 1], length, _pages(batch.page_table[first + i], length, cache).view(-1), mask)
        for i, length in enumerate(lengths)
        if length and starts[i] < starts[i + 1]
    ]


def _plan_decodes(q: Tensor, k_cache: Tensor, batch: PagedBatch) -> _DecodePlan:
    kv_heads, pages, page_size, _ = k_cache.shape
    decodes, heads = batch.num_decodes, q.shape[1]
    lengths = batch.seq_lens[:decodes]
    longest = int(lengths.max())
    row_lengths = lengths.repeat_interleave(heads)
    row_starts = F.pad(row_lengths.cumsum(0), (1, 0))
    places = (torch.arange(longest) < row_lengths[:, None]).view(-1).nonzero().squeeze(1)
    head_pages = _pages(batch.page_table[:decodes], longest, k_cache).repeat_interleave(heads // kv_heads, dim=1)
    cache_rows = (head_pages[..., None] * page_size + torch.arange(page_size)).flatten(2)[..., :longest].take(places)
    with warnings.catch_warnings(action="ignore"):  # "sparse CSR tensor support is in beta"
        # A row's entries are in the order of their positions, not of their columns, which the product does not mind.
        pattern = torch.sparse_csr_tensor(
            row_starts,
            cache_rows,
            torch.zeros(len(places), dtype=torch.float32),
            (decodes * heads, kv_heads * pages * page_size),
            check_invariants=False,
        )
    padded = torch.full((decodes * heads, longest), -torch.inf, dtype=torch.float32)
    return _DecodePlan(pattern, row_starts, cache_rows, padded, places)


def _pages(page_table: Tensor, length: int, cache: Pages) -> Tensor:
    """[..., kv_heads, pages]: where each head keeps the first `length` positions, for rows [...] of the page table."""
    kv_heads, pages, page_size, _ = cache.shape
    head_origins = torch.arange(0, kv_heads * pages, pages, device=page_table.device)
    return page_table[..., None, : -(-length // page_size)] + head_origins[:, None]
