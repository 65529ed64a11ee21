"""Runs one rank's share of the MTP head at the end of a step, and feeds its guesses to the next without the host."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from vl_engine.checkpoints.loader import VisionLanguageModel
from vl_engine.layers.device import unless_out_of_memory
from vl_engine.layers.forward_batch import ForwardBatch
from vl_engine.planning.buckets import most_rows
from vl_engine.planning.limits import EngineLimits
from vl_engine.protocol.prefix import ANSWER_CHECKPOINT_TOKENS, PAGE_SIZE
from vl_engine.protocol.step import MAX_HEAD_TOKENS, ON_DEVICE, StepInputs
from vl_engine.worker.collective_buffer import CollectiveBuffer
from vl_engine.worker.input_layout import InputViews, StepShape
from vl_kernels import PagedBatch, StateBatch

T = TypeVar("T")


class HeadRunner:
    """`last_tokens` and `page_table` are the model runner's."""

    def __init__(
        self,
        model: VisionLanguageModel,
        limits: EngineLimits,
        buffer: CollectiveBuffer,
        last_tokens: Tensor,
        page_table: Tensor,
    ) -> None:
        assert model.decoder.mtp
        self._model, self._head, self._buffer = model, model.decoder.mtp, buffer
        self._last_tokens, self._page_table = last_tokens, page_table
        # By batch slot: its latest guesses, and how many tokens of its latest draft were wrong.
        self._guesses = last_tokens.new_zeros((limits.max_seqs, MAX_HEAD_TOKENS))
        self._rejected = torch.zeros_like(last_tokens)
        # For each decode: which of those guesses is its token, counted from 1; and whether it lags. Graphs read them.
        self._rows = last_tokens.new_zeros((most_rows(limits), 2))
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

    def run(
        self, inputs: StepInputs, hidden: Tensor, tokens: Tensor, batch: ForwardBatch | None, kept: Tensor
    ) -> list[Tensor] | None:
        """Fills the head's KV for all the step's tokens. Returns the host's copy of any guesses, [sampled, guesses].

        If memory runs out, or had when `batch` was made, it joins every collective and returns None.
        """
        assert inputs.head
        self._fitted, rows = batch is not None, len(inputs.head.capacities)
        count = inputs.head.guesses if rows else 0
        sizes = self._head.all_reduce_sizes(len(inputs.kv_slots), rows if count else 1)
        self._attempt(partial(self._first_pass, inputs, batch, hidden, tokens, kept, bool(count)), sizes)
        for depth in range(count):
            self._guess(depth, rows)
            if depth + 1 < count:
                self._attempt(partial(self._next_pass, depth), self._head.all_reduce_sizes(rows, rows))
        return self._attempt(partial(self._download, count), [])

    def _download(self, count: int) -> list[Tensor]:
        return self._model.copier.download(self._guesses[:, :count].index_select(0, self._slots)) if count else []

    def _attempt(self, run: Callable[[], T], all_reduce_sizes: list[int]) -> T | None:
        """Runs it unless memory has run out. The rank joins the all-reduces either way."""
        group, before = self._model.group, self._model.group.all_reduces
        results = unless_out_of_memory(lambda: [run()]) if self._fitted else None
        if results is None:
            self._fitted = False
            self._buffer.join_all_reduces(group, all_reduce_sizes[group.all_reduces - before :], self._model.dtype)
        return results[0] if results else None

    def _first_pass(
        self,
        inputs: StepInputs,
        batch: ForwardBatch | None,
        hidden: Tensor,
        tokens: Tensor,
        kept: Tensor,
        guesses: bool,
    ) -> None:
        """Notes where each sampled sequence stands, and keeps the head's output for the last row that stands."""
        assert inputs.head and batch
        decodes, indices = inputs.num_decodes, inputs.logits_indices
        # For each sampled sequence: its first row of logits, and how many it has.
        firsts = np.append(np.unique(inputs.run_starts()), np.arange(decodes, len(indices)))
        owners = np.searchsorted(inputs.query_starts, indices[firsts], side="right") - 1
        host = firsts, np.diff(firsts, append=len(indices)), indices[firsts], owners, inputs.batch_slots[owners]
        first, counts, first_token, owner, self._slots, self._capacities, next_ids = self._model.copier.upload(
            *host, inputs.head.capacities, inputs.head.next_ids
        )
        last, lengths, table = first_token.new_zeros(1), first_token.new_zeros(1), batch.attention.page_table[:1]
        if len(firsts):
            accepted = (torch.cat([kept, kept.new_ones(len(indices) - decodes)]).index_select(0, first) - 1).clamp_(
                min=0
            )
            self._last_tokens.scatter_(0, self._slots, tokens.index_select(0, first + accepted))
            self._rejected.scatter_(0, self._slots, counts - 1 - accepted)
            next_ids = torch.where(next_ids < 0, tokens.index_select(0, (-1 - next_ids).clamp_(min=0)), next_ids)
        if guesses:  # otherwise one row of padding goes through the layer
            last, lengths = first_token + accepted, batch.attention.seq_lens.index_select(0, owner + accepted)
            table = self._page_table.index_select(0, self._slots)
        attention = PagedBatch(table, lengths, torch.arange(len(last) + 1, device=last.device), len(last), 0)
        batch = replace(batch, input_ids=next_ids, logits_indices=last, logits_attention=attention)
        self._hidden = self._head(batch, hidden[: len(next_ids)])
        self._batch = ForwardBatch(last, batch.positions.index_select(0, last), last, batch.kv_cache, attention)

    def _next_pass(self, depth: int) -> None:
        """A guess that has no page is not cached. That makes the later ones worse, and nothing else."""
        before, slots = self._batch, self._slots
        lengths = before.attention.seq_lens + 1
        fitting = lengths.minimum(self._capacities)
        self._batch = replace(
            before,
            input_ids=self._guesses[:, depth].index_select(0, slots),
            positions=before.positions + 1,
            kv_slots=self._kv_slots(slots, fitting).masked_fill_(lengths > fitting, -1),
            attention=replace(before.attention, seq_lens=fitting),
        )
        self._hidden = self._head(self._batch, self._hidden)

    def _guess(self, depth: int, rows: int) -> None:
        """Each rank finds the best of its own token ids, and one small gather settles it."""
        group, lm_head = self._model.group, self._model.decoder.lm_head
        first_id = group.tp.rank * lm_head.shard_size
        best = self._attempt(lambda: lm_head(self._hidden)[:, : self._model.config.vocab_size - first_id].max(1), [])
        if group.tp.size == 1:
            if best:
                self._guesses[:, depth].scatter_(0, self._slots, best.indices)
            return
        offers = self._buffer.view((group.tp.size, 2, rows), torch.float32)  # which holds any token id exactly
        values, ids = offers[group.tp.rank].zero_()
        if best:
            values.copy_(best.values)
            ids.copy_(best.indices).add_(first_id)
        group.all_gather(offers)
        chosen = self._attempt(lambda: offers[:, 1].gather(0, offers[:, 0].argmax(0, keepdim=True))[0].long(), [])
        if chosen is not None:
            self._guesses[:, depth].scatter_(0, self._slots, chosen)

    def _kv_slots(self, batch_slots: Tensor, lengths: Tensor) -> Tensor:
        """Of the last token of sequences of these lengths."""
        places = (lengths - 1).clamp_(min=0)
        entries = batch_slots * self._page_table.shape[1] + places // PAGE_SIZE
        return self._page_table.view(-1).index_select(0, entries).long() * PAGE_SIZE + places % PAGE_SIZE
