"""Runs one rank's share of the vision encoder's batches, and holds the tensors of the embedding cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vl_engine.checkpoints.loader import VisionLanguageModel, vision_dtype
from vl_engine.layers.device import unless_out_of_memory
from vl_engine.layers.forward_batch import VisionBatch
from vl_engine.models.interfaces import VisionEncoder
from vl_engine.planning.limits import EngineLimits
from vl_engine.protocol.step import EncoderBatch, EncoderItem, rank_tokens
from vl_engine.worker.collective_buffer import CollectiveBuffer
from vl_engine.worker.graphs import Capture, VisionGraphs


@dataclass(frozen=True)
class _Encoded:
    """A finished batch, with all the memory that storing it needs."""

    by_rank: Tensor  # [encoding ranks, tokens, outputs, width]; only this rank's entry is filled yet
    new_embeddings: dict[bytes, Tensor]


class EncoderRunner:
    """Every rank calls `encode` until the last block has run, and then `store`; or `discard`, if any rank failed."""

    def __init__(
        self,
        model: VisionLanguageModel,
        limits: EngineLimits,
        buffer: CollectiveBuffer,
        adapted: Mapping[int, VisionEncoder] | None = None,  # by the adapter's slot
    ) -> None:
        self.embeddings: dict[bytes, Tensor] = {}  # [tokens, the encoder's outputs, width], by the piece's key
        self.graphs: VisionGraphs | None = None
        self._model, self._limits, self._buffer = model, limits, buffer
        self._group = model.group.vision
        # The ranks that take different images, and this one's place among them.
        self.encoders, self._rank = (1, 0) if model.tp.shard_vision else (model.tp.size, model.tp.rank)
        self._adapted = {} if adapted is None else adapted
        self._vision = model.vision  # the batch's, which it keeps even if its adapter loses the slot
        self._batch: VisionBatch | None = None
        self._encoded: _Encoded | None = None

    def capture_graphs(self, capture: Capture) -> None:
        # The choice of a graph depends on a batch's windows. Ranks that shard the encoder must agree on it even if
        # one of them runs out of memory before it knows them, so they do without.
        if self._group.tp.size == 1:
            self.graphs = VisionGraphs(self._model, self._limits, capture)

    def encode(self, batch: EncoderBatch, clips: Sequence[Tensor]) -> bool:
        """Runs some of the blocks; this rank's clips come with the first. Returns False if memory ran out."""
        all_reduces = self._group.all_reduces
        if unless_out_of_memory(lambda: self._encode(batch, clips)):
            return True
        self.discard()
        patches = sum(item.tokens for item in batch.items) * self._model.config.vision.token_patches
        sizes = self._model.vision.all_reduce_sizes(patches, batch.blocks)
        remaining = sizes[self._group.all_reduces - all_reduces :]
        self._buffer.join_all_reduces(self._group, remaining, vision_dtype(self._model.dtype))
        return False

    def store(self, items: Sequence[EncoderItem]) -> None:
        """Puts the finished batch in the cache. Where the ranks encoded different items, one gather shares them."""
        encoded, self._encoded = self._encoded, None
        assert encoded
        by_rank = self._model.group.all_gather(encoded.by_rank) if self.encoders > 1 else encoded.by_rank
        self.embeddings.update(encoded.new_embeddings)
        taken = [0] * self.encoders
        for item in items:
            self.embeddings[item.key].copy_(by_rank[item.rank].narrow(0, taken[item.rank], item.tokens))
            taken[item.rank] += item.tokens

    def discard(self) -> None:
        """Frees the batch in progress."""
        self._batch = self._encoded = None

    def drop(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            del self.embeddings[key]

    def _encode(self, batch: EncoderBatch, clips: Sequence[Tensor]) -> bool:
        model, items, blocks, outputs = self._model, batch.items, batch.blocks, tuple[Tensor, ...]()
        if clips:
            self._vision = model.vision if batch.adapter_slot < 0 else self._adapted[batch.adapter_slot]
            self._batch = self._vision.embed(clips, model.pixels)
        if self._batch:
            outputs = self._run_blocks(self._batch, blocks)
        if blocks.stop == len(model.vision.blocks):
            self._batch, self._vision = None, model.vision
            tokens, row = rank_tokens(items, self.encoders), (model.config.vision.outputs, model.config.width)
            by_rank = torch.empty((self.encoders, max(tokens), *row), dtype=model.dtype, device=model.copier.device)
            for index, output in enumerate(outputs):
                by_rank[self._rank, : tokens[self._rank], index] = output[: tokens[self._rank]]
            new = {item.key: by_rank.new_empty((item.tokens, *row)) for item in items}
            self._encoded = _Encoded(by_rank, new)
        return True

    def _run_blocks(self, batch: VisionBatch, blocks: range) -> tuple[Tensor, ...]:
        if self.graphs and self._vision is self._model.vision and len(blocks) == len(self._model.vision.blocks):
            counts = len(batch.x), len(batch.frames.lengths), len(batch.windows.lengths)
            if size := self.graphs.bucket_for(*counts):
                return self.graphs.replay(batch, size)
        return self._vision.run_blocks(batch, blocks)
