"""Runs one rank's share of the decoder's steps. It launches work on its device and never waits for it."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vl_engine.checkpoints.loader import VisionLanguageModel
from vl_engine.layers.device import unless_out_of_memory
from vl_engine.layers.forward_batch import ForwardBatch, MediaFeatures
from vl_engine.layers.kv_cache import KVCache, KVSpec
from vl_engine.planning.limits import EngineLimits
from vl_engine.planning.sampler_memory import LOGPROB_CHUNK_ROWS, scored_rows
from vl_engine.protocol.prefix import pages_for
from vl_engine.protocol.step import ScoredTokens, StepInputs
from vl_engine.worker.adapter_runner import AdapterRunner
from vl_engine.worker.collective_buffer import CollectiveBuffer
from vl_engine.worker.draft_runner import DecodedStep, DraftRunner
from vl_engine.worker.graphs import Capture, DecoderGraphs
from vl_engine.worker.head_runner import HeadRunner
from vl_engine.worker.input_layout import StepShape, add_sharing, lay_out, split
from vl_engine.worker.sampling.logprobs import token_logprobs
from vl_engine.worker.shared_prefixes import SharedPrefixes
from vl_engine.worker.state_runner import StateRunner
from vl_kernels import ALL_GRAPHS, GraphKind, LoraRows, PagedBatch
from vl_kernels.sharing import FIELDS


class ModelRunner:
    """For each step, every rank calls `forward` and then, if the step has logits, `keep_sampled`.

    If the step `has_drafts_to_settle`, `settle_drafts` follows.
    """

    def __init__(
        self,
        model: VisionLanguageModel,
        limits: EngineLimits,
        pages: int,
        embeddings: Mapping[bytes, Tensor],
        buffer: CollectiveBuffer,
        adapters: AdapterRunner,
        state_slots: int = 0,
    ) -> None:
        self._model, self._limits, self._embeddings, self._buffer = model, limits, embeddings, buffer
        self._copier, device = model.copier, model.copier.device
        shape = (limits.max_seqs, pages_for(limits.max_model_len))
        self._page_table = torch.zeros(shape, dtype=torch.int32, device=device)
        self._prefixes = SharedPrefixes(*shape)
        # By batch slot, and one more for padding to write to.
        self._last_tokens = torch.zeros(limits.max_seqs + 1, dtype=torch.int64, device=device)
        self._broadcast = self._last_tokens.new_zeros(limits.max_logits)
        self._logits: Tensor | None = None  # [ranks, rows, vocabulary shard]
        self._sampled_slots: Tensor | None = None  # the batch slot of each row
        self._prompt_logprobs: list[list[Tensor]] = []
        self._adapters = adapters
        self.graphs: DecoderGraphs | None = None
        self.adapter_graphs: DecoderGraphs | None = None  # so that a step with no adapter launches no LoRA kernel
        self._head: HeadRunner | None = None
        if model.decoder.mtp:
            self._head = HeadRunner(model, limits, buffer, self._last_tokens, self._page_table, lambda: self.kv_cache)
        self.states = StateRunner(model, limits, state_slots) if model.decoder.state_specs else None
        self.drafts: DraftRunner | None = None
        if (self.states or self._head) and not model.config.pooling:
            self.drafts = DraftRunner(model, limits, self._head, self._forward_batch)
        self._decoded: DecodedStep | None = None  # the latest step, if `settle_drafts` is to follow
        # Last of all, so that the allocator leaves no gaps around it.
        self.kv_cache = KVCache(model.decoder.cache_specs(KVSpec), pages, model.dtype, device)

    def capture_graphs(self, capture: Capture, kinds: frozenset[GraphKind] = ALL_GRAPHS) -> None:
        self.graphs = DecoderGraphs(self.run_decoder, self._model, self._limits, capture, "mixed" in kinds)
        if self._limits.adapter_slots and "adapter" in kinds:
            most = max(shape.tokens for shape in self.graphs.decode_shapes + self.graphs.mixed_shapes)
            self._adapter_slots = torch.full((most,), -1, device=self._copier.device)
            run = partial(self.run_decoder, adapter_slots=self._adapter_slots)
            self.adapter_graphs = DecoderGraphs(run, self._model, self._limits, capture, "mixed" in kinds)
        if self.drafts:
            self.drafts.capture_graphs(capture, self.graphs.decode_shapes)

    def drop_graphs(self) -> None:
        self.graphs = self.adapter_graphs = None
        if self.drafts:
            self.drafts.drop_graphs()

    def forward(self, inputs: StepInputs) -> bool:
        """Returns False if memory ran out. The rank has then still joined every collective of the step."""
        group, decoder, rows = self._model.group, self._model.decoder, len(inputs.logits_indices)
        exact = StepShape.of(inputs)
        graphs = self.graphs if inputs.adapter_slots is None else self.adapter_graphs
        padded = graphs.shape_for(exact) if graphs and not inputs.scored else None
        shape, all_reduces = padded or exact, group.all_reduces
        self._logits, self._sampled_slots, self._decoded, self._prompt_logprobs = None, None, None, []
        hidden = unless_out_of_memory(lambda: self.replay(inputs, shape) if padded else self.run_eagerly(inputs, shape))
        if hidden is None:
            last_layer_tokens = shape.tokens if inputs.scored or self._head else shape.logits or shape.tokens
            sizes = decoder.all_reduce_sizes(shape.tokens, last_layer_tokens)
            self._buffer.join_all_reduces(group, sizes[group.all_reduces - all_reduces :], self._model.dtype)
        if inputs.scored:
            hidden = self._score(hidden, inputs.scored, inputs)
        elif self._head and shape.chunks and rows and hidden is not None:
            hidden = unless_out_of_memory(partial(self._rows_of, hidden, inputs.logits_indices))
        if not rows:
            return hidden is not None
        self._logits = self._gather_logits(None if hidden is None else hidden[:rows], inputs, inputs.logits_indices)
        return self._logits is not None

    def take_logits(self) -> Tensor:
        """[rows, vocabulary], after a `forward` that succeeded."""
        logits, self._logits = self._logits, None
        assert logits is not None
        return self._join_shards(logits)

    def take_prompt_logprobs(self) -> list[list[Tensor]]:
        """The host's copies of `token_logprobs` for the latest step's scored tokens, block by block."""
        blocks, self._prompt_logprobs = self._prompt_logprobs, []
        return blocks

    def keep_sampled(self, rows: int, tokens: Tensor | None) -> Tensor | None:
        """Stores the sampled tokens as the next step's inputs. Rank 0 has them if the step succeeded, and all get them.

        A slot with a draft gets any one of its tokens. The head or the host then puts the right one in its place.
        """
        if self._model.group.tp.size > 1:
            shared = self._broadcast[:rows]
            tokens = self._model.group.broadcast(shared if tokens is None else shared.copy_(tokens))
        if tokens is not None and self._sampled_slots is not None:
            self._last_tokens.scatter_(0, self._sampled_slots[:rows], tokens)
        return tokens

    def settle_drafts(self, drafted: np.ndarray, tokens: Tensor | None) -> list[Tensor] | None:
        """Advances the states by the rows that stand, and runs the head. Returns as `DraftRunner.settle` does."""
        step, self._decoded = self._decoded, None
        assert self.drafts and step
        return self.drafts.settle(step, drafted, tokens)

    def _gather_logits(self, hidden: Tensor | None, inputs: StepInputs, indices: np.ndarray) -> Tensor | None:
        """[ranks, rows, vocabulary shard], or None if memory has run out. The rank joins the collective either way.

        `indices` are the places of the rows' tokens in the step.
        """
        group, lm_head, rows = self._model.group, self._model.decoder.lm_head, len(indices)
        slots, logits = None if inputs.adapter_slots is None else inputs.adapter_slots[indices], None
        if hidden is not None:
            logits = unless_out_of_memory(lambda: lm_head(hidden, self._adapters.head_rows(slots)))
        if group.tp.size == 1:
            return None if logits is None else logits[None]
        gathered = self._buffer.view((group.tp.size, rows, lm_head.shard_size), self._model.dtype)
        if logits is not None:
            gathered[group.tp.rank].copy_(logits)
        gathered = group.all_gather(gathered)
        return None if logits is None else gathered

    def _join_shards(self, logits: Tensor) -> Tensor:
        return logits.transpose(0, 1).flatten(1)[:, : self._model.config.vocab_size]

    def _score(self, hidden: Tensor | None, scored: ScoredTokens, inputs: StepInputs) -> Tensor | None:
        """Computes prompt logprobs from every token's hidden state, a block of logits at a time.

        Returns the hidden states of the tokens to sample after, or None if memory has run out, now or before.
        """

        def select(indices: np.ndarray) -> Tensor | None:
            if hidden is None or not len(indices):
                return hidden
            return unless_out_of_memory(partial(self._rows_of, hidden, indices))

        size = scored_rows(self._limits.max_seqs)
        for start in range(0, len(scored.indices), size):
            indices, token_ids = scored.indices[start : start + size], scored.token_ids[start : start + size]
            if not self._score_block(self._gather_logits(select(indices), inputs, indices), token_ids, scored):
                hidden = None
        return select(inputs.logits_indices)

    def _rows_of(self, hidden: Tensor, indices: np.ndarray) -> Tensor:
        return hidden.index_select(0, self._copier.upload(indices)[0])

    def _score_block(self, shards: Tensor | None, token_ids: np.ndarray, scored: ScoredTokens) -> bool:
        def download(shards: Tensor) -> list[list[Tensor]]:
            logits, (tokens,) = self._join_shards(shards), self._copier.upload(token_ids)
            chunks = zip(logits.split(LOGPROB_CHUNK_ROWS), tokens.split(LOGPROB_CHUNK_ROWS), strict=True)
            return [self._copier.download(*token_logprobs(*chunk, scored.alternatives)) for chunk in chunks]

        if shards is None or self._model.group.tp.rank:
            return shards is not None
        blocks = unless_out_of_memory(partial(download, shards))
        self._prompt_logprobs += blocks or ()
        return blocks is not None

    def _write_page_table(self, updates: np.ndarray) -> None:
        if updates.size:
            self._prefixes.update(updates)
            places, pages = self._copier.upload(
                updates[0] * self._page_table.shape[1] + updates[1], updates[2].astype(np.int32)
            )
            self._page_table.view(-1).scatter_(0, places, pages)

    def run_decoder(
        self,
        flat: Tensor,
        shape: StepShape,
        media: Tensor | None,
        eager: StepInputs | None = None,
        adapter_slots: Tensor | None = None,
        may_share: bool = True,
    ) -> Tensor:
        """Without `eager` this is what a graph captures, and so may depend on nothing but the shape and tensors."""
        if self._head:
            views = split(flat, shape)
            states = self.states.batch(shape, views.query_starts) if self.states else None
            self._head.correct(views, shape.decodes, states)
        return self._model.decoder(self._forward_batch(flat, shape, eager, media, adapter_slots, may_share))

    def _forward_batch(
        self,
        flat: Tensor,
        shape: StepShape,
        eager: StepInputs | None,
        media: Tensor | None = None,
        adapter_slots: Tensor | None = None,
        may_share: bool = False,
    ) -> ForwardBatch:
        views, table, chunks = split(flat, shape), self._page_table, None
        states = self.states.batch(shape, views.query_starts) if self.states else None
        if eager:
            table = table[:, : pages_for(int(eager.seq_lens.max()))]
            query_lens, seq_lens = np.diff(eager.query_starts[shape.decodes :]), eager.seq_lens[shape.decodes :]
            chunks = tuple(zip(query_lens.tolist(), seq_lens.tolist(), strict=True))
        logits_attention, longest_chunk = None, 0
        slots = (-1 - views.token_ids).clamp_(min=0) if shape.chunks else views.batch_slots
        input_ids = torch.where(views.token_ids < 0, self._last_tokens.index_select(0, slots), views.token_ids)
        if shape.chunks:
            longest_chunk = max(chunks)[0] if chunks else shape.tokens
            if not (self._head or (eager and eager.scored)):  # which take every token through the last layer
                starts = torch.arange(shape.logits + 1, device=flat.device)
                logits_table = table.index_select(0, views.logits_batch_slots)
                sharing = views.logits_sharing.view(-1, FIELDS) if may_share else None
                logits_attention = PagedBatch(
                    logits_table, views.logits_seq_lens, starts, shape.logits, 0, None, sharing
                )
        table = table.index_select(0, views.batch_slots)
        sharing = views.sharing.view(-1, FIELDS) if may_share else None
        adapters = logits_adapters = None if adapter_slots is None else LoraRows.of(adapter_slots[: shape.tokens])
        if adapter_slots is not None and logits_attention:
            logits_adapters = LoraRows.of(adapter_slots.index_select(0, views.logits_indices))
        return ForwardBatch(
            input_ids=input_ids,
            positions=views.positions.view(-1, 3),
            kv_slots=views.kv_slots,
            kv_cache=self.kv_cache,
            attention=PagedBatch(
                table, views.seq_lens, views.query_starts, shape.decodes, longest_chunk, chunks, sharing
            ),
            media=None if media is None else MediaFeatures(media, views.is_media.bool()[:, None]),
            logits_indices=views.logits_indices if logits_attention else None,
            logits_attention=logits_attention,
            adapters=adapters,
            logits_adapters=logits_adapters,
            state_cache=self.states.cache if self.states else None,
            states=states,
        )

    def _write_slots(self, inputs: StepInputs, shape: StepShape) -> None:
        if self.states:
            self.states.write(inputs, shape)
        if self._head:
            self._head.write(inputs, shape)

    def run_eagerly(self, inputs: StepInputs, shape: StepShape) -> Tensor:
        """The final hidden states, from tensors of this step's own. Only the self-test asks for a padded shape."""
        self._write_page_table(inputs.table_updates)
        self._write_slots(inputs, shape)
        laid_out = lay_out(inputs, shape)
        shares = add_sharing(laid_out, inputs, shape, self._prefixes)
        (flat,), media = self._copier.upload(laid_out), None
        if inputs.placements:
            any_embedding = self._embeddings[inputs.placements[0].key]
            media = self._place_media(inputs, any_embedding.new_empty((shape.tokens, *any_embedding.shape[1:])))
        eager = inputs if shape == StepShape.of(inputs) else None
        hidden = self.run_decoder(flat, shape, media, eager, self._upload_adapter_slots(inputs, shape), shares)
        self._note_step(inputs, shape, flat, hidden, replayed=False)
        return hidden

    def replay(self, inputs: StepInputs, shape: StepShape) -> Tensor:
        graphs = self.graphs
        if (adapter_slots := self._upload_adapter_slots(inputs, shape)) is not None:
            graphs = self.adapter_graphs
            self._adapter_slots[: shape.tokens].copy_(adapter_slots)
        assert graphs
        self._write_page_table(inputs.table_updates)
        self._write_slots(inputs, shape)
        self._place_media(inputs, graphs.media)
        laid_out = lay_out(inputs, shape)
        add_sharing(laid_out, inputs, shape, self._prefixes)
        hidden = graphs.replay(laid_out, shape)
        self._note_step(inputs, shape, graphs.inputs, hidden, replayed=True)
        return hidden

    def _upload_adapter_slots(self, inputs: StepInputs, shape: StepShape) -> Tensor | None:
        if (slots := inputs.adapter_slots) is None:
            return None
        return self._copier.upload(np.append(slots, np.full(shape.tokens - len(slots), -1)))[0]

    def _place_media(self, inputs: StepInputs, media: Tensor) -> Tensor:
        for key, source, target, count in inputs.placements:
            media[target : target + count] = self._embeddings[key][source : source + count]
        return media

    def _note_step(self, inputs: StepInputs, shape: StepShape, flat: Tensor, hidden: Tensor, replayed: bool) -> None:
        if inputs.has_drafts_to_settle:
            self._decoded = DecodedStep(inputs, shape, flat, hidden if inputs.head else None, replayed)
        # The batch slots come first in the layout, and splitting a tensor costs an operator for each part.
        self._sampled_slots = split(flat, shape).logits_batch_slots if shape.chunks else flat[: shape.decodes]
