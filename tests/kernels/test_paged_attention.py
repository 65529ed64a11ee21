from dataclasses import replace
from itertools import accumulate

import numpy as np
import pytest
import torch

from vl_kernels import PagedBatch, kv_cache_shape
from vl_kernels.reference.paged_attention import decode_as_chunks
from vl_kernels.sharing import Group, sharing_table

PAGE = 16


class Step:
    """Decodes of given lengths and chunks of (past, new) tokens, on shuffled pages of a cache that is otherwise NaN."""

    def __init__(self, target, decodes=(), chunks=(), heads=4, kv_heads=2, head_dim=32, first_page=0):
        self.target = target
        lengths = [*decodes, *(past + new for past, new in chunks)]
        self.counts = [1] * len(decodes) + [new for _, new in chunks]
        needed = [-(-length // PAGE) for length in lengths]
        pages = sum(needed) + 3
        shape = kv_cache_shape(first_page + pages, PAGE, kv_heads, head_dim)
        self.caches = torch.full((2, *shape), torch.nan, device=target.device, dtype=target.dtype)
        table = torch.randint(pages, (len(lengths), max(needed) + 1))  # what is not overwritten below is stale
        self.contexts = [target.random(2, length, kv_heads, head_dim) for length in lengths]
        owned = (first_page + torch.randperm(pages)[: sum(needed)]).split(needed)
        for seq, (own, context) in enumerate(zip(owned, self.contexts, strict=True)):
            table[seq, : len(own)] = own
            position = torch.arange(lengths[seq])
            self.caches[:, :, own[position // PAGE], position % PAGE] = context.transpose(1, 2)
        # Doubled, for scores sharp enough to show a wrong key, and strided as rope_and_cache leaves it.
        self.q = (target.random(sum(self.counts), heads + 2 * kv_heads, head_dim) * 2)[:, :heads]
        self.batch = PagedBatch(
            page_table=table.to(target.device, torch.int32),
            seq_lens=torch.tensor(lengths, device=target.device),
            query_starts=torch.tensor([0, *accumulate(self.counts)], device=target.device),
            num_decodes=len(decodes),
            max_query_len=max((new for _, new in chunks), default=0),
            chunks=tuple((new, past + new) for past, new in chunks),
        )

    def share(self, runs, groups=()):
        """Makes runs of decodes into drafts, and gives groups of runs a common prefix."""
        table, lasts = self.batch.page_table, np.cumsum(runs) - 1
        for prefix, members in groups:
            for row in lasts[members]:
                table[row, : prefix // PAGE] = table[lasts[members[0]], : prefix // PAGE]
                self.contexts[row][:, :prefix] = self.contexts[lasts[members[0]]][:, :prefix]
        for row, last in enumerate(lasts.repeat(runs)):
            table[row], self.contexts[row] = table[last], self.contexts[last][:, : self.contexts[row].shape[1]]
        self.batch.sharing = torch.from_numpy(sharing_table(np.array(runs), groups)).to(table.device)
        return self

    def actual(self):
        return self.target.kernels.paged_attention(self.q, *self.caches, self.batch)

    def expected(self):
        rows = []
        for q, context in zip(self.q.double().split(self.counts), self.contexts, strict=True):
            k, v = context.double().repeat_interleave(q.shape[1] // context.shape[2], dim=2)
            scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
            future = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(len(k) - len(q) + 1)
            rows.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -torch.inf).softmax(dim=-1), v))
        return torch.cat(rows).flatten(1)

    def check(self):
        self.target.assert_close(self.actual(), self.expected())


@pytest.mark.parametrize(
    "heads, kv_heads, head_dim",
    [(14, 2, 128), (5, 1, 128), (8, 1, 128), (2, 2, 16), (3, 1, 64), (4, 2, 24), (2, 1, 20), (4, 1, 256)],
)
def test_a_mixed_batch_matches_float64(target, heads, kv_heads, head_dim):
    Step(target, (1, 150), ((0, 41), (77, 1), (123, 19)), heads, kv_heads, head_dim).check()


@pytest.mark.parametrize(
    "chunks",
    [((0, 1),), ((0, 300),), ((63, 64), (64, 64), (65, 128)), ((5, 3), (0, 70), (16, 2), (0, 1), (1, 60), (31, 2))],
    ids=["one token", "several tiles", "tile edges", "many short"],
)
def test_chunks_see_their_past_and_not_their_future(target, chunks):
    Step(target, chunks=chunks, heads=2, kv_heads=1).check()


def test_decodes_at_the_edges_of_pages_and_splits(target):
    Step(target, (15, 16, 17, 128, 129), heads=2, kv_heads=1).check()


def test_a_long_decode_is_merged_from_its_splits(target):
    Step(target, (2500,), heads=7, kv_heads=1).check()


@pytest.mark.parametrize("fill", [1, 5])
def test_decodes_share_the_few_splits_of_a_small_card(target, monkeypatch, fill):
    if target.name in ("reference", "numba"):
        pytest.skip("only Triton's kernel splits")
    monkeypatch.setattr("vl_kernels.gpu.paged_attention.programs_to_fill", lambda device: fill)
    Step(target, (512, 0, 1100, 3), heads=2, kv_heads=1).check()


@pytest.mark.parametrize("heads, kv_heads, head_dim", [(14, 2, 16), (1, 1, 24), (32, 1, 128)])
def test_groups_and_drafts_match_float64(target, heads, kv_heads, head_dim):
    """The first draft ends past the start of a split that its first tokens do not reach."""
    decodes = (*range(126, 131), 300, 70, 280, 290, 291, 257, 0, *range(65, 68), 0)
    groups = [Group(256, [4, 1, 5, 3]), Group(64, [2, 7])]
    Step(target, decodes, ((3, 5),), heads, kv_heads, head_dim).share([5, 1, 1, 1, 2, 1, 1, 3, 1], groups).check()


def test_a_prefix_and_a_rest_of_many_splits_each_are_merged(target, monkeypatch):
    monkeypatch.setattr("vl_kernels.gpu.decode_plan.MAX_SPLITS", 3)
    monkeypatch.setattr("vl_kernels.gpu.paged_attention.MAX_SPLITS", 2)
    Step(target, (1000, 600), heads=2, kv_heads=1).share([1, 1], [Group(512, [0, 1])]).check()


@pytest.mark.parametrize("decodes", [(20, 0, 0), (0,)])
def test_padding_decodes_give_zeros(target, decodes):
    Step(target, decodes, heads=2, kv_heads=1).check()


@pytest.mark.parametrize(
    "decodes, chunks, decode_rows",
    [((20, 140), ((0, 0), (30, 90), (0, 0), (0, 3), (0, 0)), 80), ((), ((7, 2),), 4), ((9,), ((0, 0),), 2)],
    ids=["mixed", "no real decode", "no real chunk"],
)
def test_a_batch_padded_for_a_graph_gives_the_same_rows(target, decodes, chunks, decode_rows):
    step = Step(target, decodes, chunks, heads=4, kv_heads=1)
    expected, real, batch = step.expected(), len(decodes), step.batch

    def with_padding_decodes(rows):
        return torch.cat([rows[:real], rows.new_zeros((decode_rows - real, *rows.shape[1:])), rows[real:]])

    tensors = map(with_padding_decodes, (batch.page_table, batch.seq_lens, batch.query_starts))
    step.batch = PagedBatch(*tensors, num_decodes=decode_rows, max_query_len=1)
    step.q = torch.cat([step.q, step.q.new_full((5, *step.q.shape[1:]), torch.nan)])
    target.assert_close(step.actual()[: len(expected)], expected)


def test_one_batch_serves_every_layer(target):
    step = Step(target, (40, 7), ((10, 20),), heads=2, kv_heads=1)
    step.check()
    for tensor in (step.caches, *step.contexts):
        tensor.neg_()
    step.check()


def test_the_tiles_of_every_gpu_generation_give_the_same_result(target, monkeypatch):
    if (target.name, target.dtype) != ("interpreter", torch.float32):
        pytest.skip("only the interpreter can run another GPU's tiles")
    from vl_kernels.gpu import tiles

    for choice in (tiles.AMPERE, tiles.FLOAT32):
        monkeypatch.setattr(tiles, "HOPPER", choice)
        Step(target, range(136, 141), ((70, 21),), heads=7, kv_heads=1).share([5]).check()


def test_the_other_tiles_of_the_short_lists_give_the_same_result(target, monkeypatch):
    if (target.name, target.dtype) != ("interpreter", torch.float16):
        pytest.skip("only the interpreter can run another GPU's tiles")
    from vl_kernels.gpu import tiles

    for prefill, decode in zip(tiles.HOPPER.prefill[1:] + tiles.AMPERE.prefill[1:], tiles.HOPPER.decode, strict=True):
        monkeypatch.setattr(tiles, "HOPPER", replace(tiles.HOPPER, prefill=(prefill,), decode=(decode,)))
        Step(target, (140,), ((130, 21),), heads=7, kv_heads=1).check()


def test_the_gpus_reference_decode_matches_float64(target):
    if target.name != "reference":
        pytest.skip("it is a reference kernel")
    step = Step(target, (33, 0, 1, 150))
    out = target.random(4, 4 * 32)
    decode_as_chunks(out, step.q, *step.caches, step.batch)
    target.assert_close(out, step.expected())


def test_a_serving_batch_of_the_7b(gpu_target):
    decodes = torch.randint(1, 3000, (100,)).tolist()
    Step(gpu_target, (32000, *decodes), ((0, 2000), (6000, 1000), (2700, 11)), 28, 4, 128).check()


def test_64_questions_on_one_document_of_the_7b(gpu_target):
    decodes = [8001 + 7 * question for question in range(64)]
    Step(gpu_target, decodes, (), 28, 4, 128).share([1] * 64, [Group(8000, list(range(64)))]).check()


def test_pages_past_two_billion_elements_are_addressed(gpu_target):
    Step(gpu_target, (200,), ((100, 50),), 28, 4, 128, first_page=2**31 // (PAGE * 3 * 128)).check()


def test_a_captured_decode_replays_for_other_lengths(gpu_target):
    step = Step(gpu_target, (9000, 300, 0))
    step.check()
    lengths = step.batch.seq_lens
    step.batch = replace(step.batch, seq_lens=torch.zeros_like(lengths), chunks=None)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step.actual()
    step.batch.seq_lens.copy_(lengths)
    graph.replay()
    gpu_target.assert_close(out, step.expected())
