"""Runs one rank's share of the MTP head at the end of a step, and feeds its guesses to the next without the host."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vl_engine.checkpoints.loader import VisionLanguageModel
from vl_engine.layers.device import unless_out_of_memory
from vl_engine.layers.forward_batch import ForwardBatch
from vl_engine.layers.kv_cache import KVCache
from vl_engine.planning.buckets import decode_buckets, most_rows
from vl_engine.planning.limits import EngineLimits
from vl_engine.protocol.prefix import ANSWER_CHECKPOINT_TOKENS, PAGE_SIZE
from vl_engine.protocol.step import MAX_HEAD_TOKENS, ON_DEVICE, HeadInputs, StepInputs
from vl_engine.worker.collective_buffer import CollectiveBuffer
from vl_engine.worker.draft_layout import DraftViews
from vl_engine.worker.graphs import Capture
from vl_engine.worker.input_layout import InputViews, StepShape, aligned_parts, aligned_size
from vl_kernels import PagedBatch, StateBatch

T = TypeVar("T")


class HeadRunner:
    """`last_tokens` and `page_table` are the model runner's. The first has a spare slot at its end, for padding."""

    def __init__(
        self,
        model: VisionLanguageModel,
        limits: EngineLimits,
        buffer: CollectiveBuffer,
        last_tokens: Tensor,
        page_table: Tensor,
        kv_cache: Callable[[], KVCache],
    ) -> None:
        assert model.decoder.mtp
        self._model, self._head, self._buffer = model, model.decoder.mtp, buffer
        self._last_tokens, self._page_table, self._kv_cache = last_tokens, page_table, kv_cache
        # By batch slot: its latest guesses, and how many tokens of its latest draft were wrong.
        self._guesses = last_tokens.new_zeros((limits.max_seqs, MAX_HEAD_TOKENS))
        self._rejected = torch.zeros_like(last_tokens)
        # For each decode: which of those guesses is its token, counted from 1; and whether it lags. Graphs read them.
        self._rows = last_tokens.new_zeros((most_rows(limits), 2))
        # For each sampled sequence, from one pass to the next. A row of zeros is padding.
        most = max(decode_buckets(limits)[-1], limits.max_seqs)
        sizes = [most] * 4 + [3 * most]
        self._sequences = last_tokens.new_zeros(aligned_size(sizes))
        self._slots, self._lengths, self._capacities, self._latest, positions = aligned_parts(self._sequences, sizes)
        self._positions = positions.view(-1, 3)
        self._hidden = last_tokens.new_zeros((most, model.config.width), dtype=model.dtype)
        self._replays: dict[int, Callable[[], object]] = {}  # of `_next_pass`, by its rows
        self._fitted = True

    def write(self, inputs: StepInputs, shape: StepShape) -> None:
        rows, decodes = np.zeros((shape.decodes, 2), np.int64), inputs.num_decodes
        if inputs.head:
            rows[:decodes, 0] = (np.arange(decodes) - inputs.run_starts()) * (inputs.decode_token_ids == ON_DEVICE)
            rows[:decodes, 1] = inputs.head.lagging
        self._rows[: shape.decodes].copy_(self._model.copier.upload(rows)[0])

    def correct(self, views: InputViews, decodes: int, states: StateBatch | None) -> None:
        """Overwrites a step's inputs with what the host did not know: the guesses, and the true positions."""
        depths, lagging = self._rows[:decodes, 0], self._rows[:decodes, 1].bool()
        slots, lengths, token_ids = views.batch_slots[:decodes], views.seq_lens[:decodes], views.token_ids[:decodes]
        guesses = self._guesses.view(-1).index_select(0, slots * MAX_HEAD_TOKENS + (depths - 1).clamp_(min=0))
        token_ids.copy_(torch.where(depths > 0, guesses, token_ids))
        lags = self._rejected.index_select(0, slots) * lagging
        lengths.sub_(lags)
        views.positions.view(-1, 3)[:decodes].sub_(lags[:, None])
        views.kv_slots[:decodes].copy_(torch.where(lagging, self._kv_slots(slots, lengths), views.kv_slots[:decodes]))
        if states:
            states.saves[:decodes].masked_fill_(lagging & (lengths % ANSWER_CHECKPOINT_TOKENS != 0), -1)

    def capture_graphs(self, capture: Capture, buckets: list[int]) -> None:
        enough = next((size for size in buckets if size >= len(self._page_table)), buckets[-1])
        self._sequences.zero_()
        for size in (size for size in reversed(buckets) if size <= enough):
            self._replays[size] = capture(partial(self._next_pass, size))

    def drop_graphs(self) -> None:
        self._replays = {}

    @contextmanager
    def without_replays(self) -> Iterator[None]:
        """See `DraftRunner.without_replays`."""
        replays, self._replays = self._replays, {size: partial(self._next_pass, size) for size in self._replays}
        yield
        self._replays = replays

    def trace(self) -> list[Tensor]:
        """For the self-test: the first sequence's hidden state, and its next one if the guess is token 1."""
        before = self._hidden[:1].clone()
        self._latest.fill_(1)
        self._advance(1, graphs=True)
        return [before, self._hidden[:1].clone()]

    def guess(
        self, inputs: HeadInputs, start: Callable[[], object], tokens: int, output_rows: int, graphs: bool
    ) -> list[Tensor] | None:
        """`start` runs `first_pass` on so many tokens. Returns the host's copy of any guesses, [sampled, guesses].

        If memory runs out, it joins every collective and returns None.
        """
        self._fitted, rows = True, len(inputs.capacities)
        count = inputs.guesses if rows else 0
        self._attempt(start, self._head.all_reduce_sizes(tokens, output_rows))
        for depth in range(count):
            if depth:
                self._advance(rows, graphs)
            self._choose(depth, rows)
        return self._attempt(partial(self._download, rows, count), [])

    def first_pass(
        self, batch: ForwardBatch, hidden: Tensor, views: DraftViews, sampled: Tensor, kept: Tensor, rows: int
    ) -> None:
        """Fills the head's KV for all the step's tokens, and keeps its output for each sequence's last that stands."""
        standing = F.pad(kept, (0, len(sampled)), value=1).index_select(0, views.first_logits)
        accepted = (standing.minimum(views.logits) - 1).clamp_(min=0)
        self._last_tokens.scatter_(0, views.batch_slots, sampled.index_select(0, views.first_logits + accepted))
        self._rejected.scatter_(0, views.batch_slots, views.logits - 1 - accepted)
        next_ids = sampled.index_select(0, (-1 - views.next_ids).clamp_(min=0))
        next_ids = torch.where(views.next_ids < 0, next_ids, views.next_ids)

        last, entries = (views.first_token + accepted)[:rows], (views.first_entry + accepted)[:rows]
        self._sequences.zero_()
        self._slots[:rows].copy_(views.batch_slots[:rows].clamp(max=len(self._page_table) - 1))
        self._capacities[:rows].copy_(views.capacities[:rows])
        self._lengths[:rows].copy_(batch.attention.seq_lens.index_select(0, entries))
        self._positions[:rows].copy_(batch.positions.index_select(0, last))
        batch = replace(batch, input_ids=next_ids, logits_indices=last, logits_attention=self._attention(rows))
        self._hidden[:rows].copy_(self._head(batch, hidden))

    def _advance(self, rows: int, graphs: bool) -> None:
        """Takes the first so many sequences through their latest guess."""
        size = min((size for size in self._replays if graphs and size >= rows), default=0)
        run = self._replays[size] if size else partial(self._next_pass, rows)
        self._attempt(run, self._head.all_reduce_sizes(size or rows, size or rows))

    def _next_pass(self, rows: int) -> None:
        """What a graph captures. A guess that has no page is not cached, which makes only the later guesses worse."""
        lengths, attention = self._lengths[:rows].add_(1), self._attention(rows)
        kv_slots = self._kv_slots(self._slots[:rows], attention.seq_lens).masked_fill_(lengths > attention.seq_lens, -1)
        batch = ForwardBatch(self._latest[:rows], self._positions[:rows].add_(1), kv_slots, self._kv_cache(), attention)
        self._hidden[:rows].copy_(self._head(batch, self._hidden[:rows]))

    def _attention(self, rows: int) -> PagedBatch:
        table = self._page_table.index_select(0, self._slots[:rows])
        lengths = self._lengths[:rows].minimum(self._capacities[:rows])
        return PagedBatch(table, lengths, torch.arange(rows + 1, device=table.device), rows, 0)

    def _choose(self, depth: int, rows: int) -> None:
        """Each rank finds the best of its own token ids, and one small gather settles it."""
        group, lm_head = self._model.group, self._model.decoder.lm_head
        first_id = group.tp.rank * lm_head.shard_size
        own_ids = self._model.config.vocab_size - first_id
        best = self._attempt(lambda: lm_head(self._hidden[:rows])[:, :own_ids].max(1), [])
        chosen = best.indices if best else None
        if group.tp.size > 1:
            offers = self._buffer.view((group.tp.size, 2, rows), torch.float32)  # which holds any token id exactly
            values, ids = offers[group.tp.rank].zero_()
            if best:
                values.copy_(best.values)
                ids.copy_(best.indices).add_(first_id)
            group.all_gather(offers)
            chosen = self._attempt(lambda: offers[:, 1].gather(0, offers[:, 0].argmax(0, keepdim=True))[0].long(), [])
        if chosen is not None:
            self._guesses[:, depth].scatter_(0, self._slots[:rows], self._latest[:rows].copy_(chosen))

    def _download(self, rows: int, count: int) -> list[Tensor]:
        if not count:
            return []
        return self._model.copier.download(self._guesses[:, :count].index_select(0, self._slots[:rows]))

    def _attempt(self, run: Callable[[], T], all_reduce_sizes: list[int]) -> T | None:
        """Runs it unless memory has run out. The rank joins the all-reduces either way."""
        group, before = self._model.group, self._model.group.all_reduces
        results = unless_out_of_memory(lambda: [run()]) if self._fitted else None
        if results is None:
            self._fitted = False
            self._buffer.join_all_reduces(group, all_reduce_sizes[group.all_reduces - before :], self._model.dtype)
        return results[0] if results else None

    def _kv_slots(self, batch_slots: Tensor, lengths: Tensor) -> Tensor:
        """Of the last token of sequences of these lengths."""
        places = (lengths - 1).clamp_(min=0)
        entries = batch_slots * self._page_table.shape[1] + places // PAGE_SIZE
        return self._page_table.view(-1).index_select(0, entries).long() * PAGE_SIZE + places % PAGE_SIZE
