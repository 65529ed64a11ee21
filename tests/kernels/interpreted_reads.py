"""Counts the keys and values that a step's launches read. test_interpreter.py runs these in Triton's interpreter."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.runtime.interpreter import InterpreterBuilder

from vl_kernels import PagedBatch, kv_cache_shape
from vl_kernels.gpu import paged_attention
from vl_kernels.sharing import choose_groups, sharing_table

PAGE, HEADS, KV_HEADS, HEAD_DIM = 16, 28, 4, 128  # the 7B's
H100_PROGRAMS = 528


def step(lengths, prefix=0, runs=None):
    """The decodes of sequences that begin with `prefix` common tokens. `runs` has each one's number of decodes."""
    runs = np.array(runs or [1] * len(lengths))
    width = (max(lengths) + max(runs)) // PAGE + 1
    table = np.arange(len(lengths) * width, dtype=np.int32).reshape(-1, width)
    table[:, : prefix // PAGE] = table[0, : prefix // PAGE]
    groups = choose_groups([row[: max(n - 1, 0) // PAGE] for row, n in zip(table, lengths, strict=True)], PAGE)
    rows = torch.tensor([length + token for length, run in zip(lengths, runs, strict=True) for token in range(run)])
    table, sharing = map(torch.from_numpy, (table.repeat(runs, 0), sharing_table(runs, groups)))
    return PagedBatch(table, rows, torch.arange(len(rows) + 1), len(rows), 0, sharing=sharing)


def planned(batch, programs=H100_PROGRAMS):
    """The step's plan, and the items of all its launches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paged_attention, "programs_to_fill", lambda device: programs)
        q, cache = torch.empty(1, HEADS, HEAD_DIM), torch.empty(kv_cache_shape(1, PAGE, KV_HEADS, HEAD_DIM))
        plan, launches = paged_attention.plan_launches(q, cache, batch)
    assert all(items[0, 0] < len(items) for items, _ in launches)
    return plan, torch.cat([items[1 : 1 + items[0, 0]] for items, _ in launches])


def keys_read(batch):
    _, items = planned(batch)
    return int((items[:, 4] - items[:, 3]).sum())


def test_the_launches_load_just_the_keys_and_values_of_their_items(monkeypatch):
    batch, loaded, load = step([300, 290, 40], prefix=256, runs=[1, 3, 1]), [], InterpreterBuilder.create_masked_load
    caches = torch.zeros(2, *kv_cache_shape(int(batch.page_table.max()) + 1, PAGE, KV_HEADS, 16))

    def counted(self, pointers, mask, *rest):
        offsets = pointers.data.astype(np.int64) - caches.data_ptr()
        loaded.append(np.count_nonzero(mask.data & (offsets >= 0) & (offsets < caches.nbytes)))
        return load(self, pointers, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted)
    paged_attention.decode_attention(torch.empty(5, HEADS * 16), torch.zeros(5, HEADS, 16), *caches, batch)
    assert sum(loaded) / (2 * KV_HEADS * 16) == keys_read(batch) == 300 + (292 - 256) + 40


def test_64_questions_on_one_document_read_a_tenth_of_their_contexts():
    lengths = [30000 + 20 + 3 * question for question in range(64)]
    assert keys_read(step(lengths)) == sum(lengths)
    assert keys_read(step(lengths, prefix=30000)) <= sum(lengths) / 10


@pytest.mark.parametrize("length", [100, 30000])
def test_a_draft_of_8_reads_little_more_than_a_plain_decode(length):
    assert keys_read(step([length], runs=[9])) <= 1.2 * keys_read(step([length]))


@pytest.mark.parametrize("short_ones", [0, 56, 100, 128, 300])
def test_a_long_context_is_split_among_any_number_of_short_ones(short_ones):
    _, items = planned(step([500] * short_ones + [32000]))
    assert (items[:, 4] - items[:, 3]).max() <= 512


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(1, 9000), st.sampled_from([1, 1, 2, 3, 9, 40])), min_size=1, max_size=40),
    st.sampled_from([0, 256, 4096]),
    st.sampled_from([4, H100_PROGRAMS]),
)
def test_each_decodes_parts_cover_its_context_once_and_fit_the_buffers(sequences, prefix, programs):
    lengths, runs = zip(*sequences, strict=True)
    batch = step(lengths, prefix, runs)
    plan, items = planned(batch, programs)
    parts = [{} for _ in plan.places]
    for first, count, _, start, end, part in items.tolist():
        for place in range(first, first + count):
            assert parts[place].setdefault(part, (start, end)) == (start, end)
    slots = 0
    for (row, length, first_slot, count), own in zip(plan.places.tolist(), parts, strict=True):
        starts, ends = zip(*(own[part] for part in range(count)), strict=True)
        assert starts == (0, *ends[:-1]) and ends[-1] >= length == batch.seq_lens[row]
        assert (first_slot, len(own)) == (slots, count)
        slots += count
    assert slots <= plan.slots and sorted(plan.places[:, 0].tolist()) == list(range(batch.num_decodes))
