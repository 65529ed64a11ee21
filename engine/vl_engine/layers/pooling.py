"""The output head of an embedding or a reranking model. Every rank holds all of it, which is at most one row."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from vl_engine.layers.embedding import ParallelLMHead, VocabParallelEmbedding
from vl_engine.layers.lora import LoraLayout
from vl_engine.layers.module import LayerContext, LoadContext
from vl_engine.layers.quantization.shards import Projection
from vl_engine.layers.tensors import TensorSpecs
from vl_kernels import LoraRows


class PoolingHead(ParallelLMHead):
    """Gives the hidden states themselves. It loads nothing, not even a head that the checkpoint has."""

    def __init__(self, context: LayerContext, embedding: VocabParallelEmbedding, tied: bool) -> None:
        super().__init__(context, "lm_head", embedding, tied)
        self.shard_size = 0  # it has no logits
        self.outputs = self.projection.inputs

    def tensors(self) -> TensorSpecs:
        return {}

    def optional_tensors(self) -> TensorSpecs:
        return self.method.tensors(self.projection)

    def nbytes(self, dtype: torch.dtype) -> int:
        return 0

    def load(self, context: LoadContext) -> None:
        pass

    def lora_layout(self, on_gpu: bool) -> LoraLayout:
        """It has no outputs, and a name that no adapter has, so one that changes `lm_head` is refused."""
        return LoraLayout([Projection("pooler", 0, self.projection.inputs, 0, ())], self.projection.inputs, [0])

    def __call__(self, hidden: Tensor, adapters: LoraRows | None = None) -> Tensor:
        """[rows, width] -> float32 [rows, outputs]"""
        return hidden.to(torch.float32, copy=True)  # the next step may overwrite a graph's own output


class ScoreHead(PoolingHead):
    """Gives one logit: that of the second label less that of the first, or that of a checkpoint's `score` layer."""

    def __init__(
        self, context: LayerContext, embedding: VocabParallelEmbedding, tied: bool, label_ids: tuple[int, int] | None
    ) -> None:
        super().__init__(context, embedding, tied)
        self.outputs, self._label_ids = 1, label_ids
        if label_ids:
            rows = tuple(range(each, each + 1) for each in label_ids)
            self.projection = self._rows = dataclasses.replace(self.projection, shards=rows)
        else:
            self._rows = Projection("score", 1, self.projection.inputs, 0, (range(1),))

    def tensors(self) -> TensorSpecs:
        return {} if self._tied and self._label_ids else self.method.tensors(self._rows)

    def nbytes(self, dtype: torch.dtype) -> int:
        return self.projection.inputs * torch.float32.itemsize

    def load(self, context: LoadContext) -> None:
        if self._label_ids and not self.is_stored(context.weights):
            (embedding,) = self._shared
            rows = embedding(context.copier.upload(np.array(self._label_ids))[0])
        else:
            rows = self.method.read_dense(
                self._rows, lambda name: context.weights.read(name, torch.float32), torch.float32
            )
        self._direction = rows[1].float() - rows[0].float() if self._label_ids else rows[0].float()  # [width]

    def __call__(self, hidden: Tensor, adapters: LoraRows | None = None) -> Tensor:
        return (hidden.float() * self._direction).sum(1, keepdim=True)  # a matrix product might round to TF32
