"""The embedding table and the output head. Each rank holds the rows of its own token ids."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vl_engine.layers.lora import LoraLayout
from vl_engine.layers.module import LayerContext, LoadContext, Module
from vl_engine.layers.quantization.shards import Projection
from vl_engine.layers.tensors import TensorSpec, TensorSpecs, WeightSource, pad_to_multiple
from vl_kernels import LoraRows, LoraStack


class VocabParallelEmbedding(Module):
    def __init__(self, context: LayerContext, name: str, vocab_size: int, width: int) -> None:
        # All ranks' shards are equally long, so zeros may pad the last.
        self.shard_size = -(-vocab_size // context.tp.size)
        self._first_id = context.tp.rank * self.shard_size
        ids = range(self._first_id, min(self._first_id + self.shard_size, vocab_size))
        self.name, self.spec = f"{name}.weight", TensorSpec((vocab_size, width), 0, (ids,))

    def tensors(self) -> TensorSpecs:
        return {self.name: self.spec}

    def all_reduce_widths(self) -> list[int]:
        return [self.spec.shape[1]]

    def load(self, context: LoadContext) -> None:
        self.weight, self._group = pad_to_multiple(context.read(self.name), 0, self.shard_size), context.group

    def __call__(self, token_ids: Tensor) -> Tensor:
        if self._group.tp.size == 1:
            return F.embedding(token_ids, self.weight)
        local = token_ids - self._first_id
        held = local.clamp(0, self.shard_size - 1)
        return self._group.all_reduce(F.embedding(held, self.weight).masked_fill_((held != local)[:, None], 0))


class ParallelLMHead(Module):
    """Gives the logits of this rank's token ids. It is loaded after its `embedding`, whose table a tied head uses."""

    lora: LoraStack  # as a linear layer's

    def __init__(self, context: LayerContext, name: str, embedding: VocabParallelEmbedding, tied: bool) -> None:
        self.shard_size = embedding.shard_size
        (vocab_size, width), self._tied = embedding.spec.shape, tied
        self.projection = Projection(name, vocab_size, width, 0, embedding.spec.shards)
        self.method = context.linear_method.dequantizing()
        self._shared = (embedding,)  # in a tuple, so that it is no child

    def tensors(self) -> TensorSpecs:
        return {} if self._tied else self.method.tensors(self.projection)

    def optional_tensors(self) -> TensorSpecs:
        """Some tied checkpoints store the head all the same."""
        return self.method.tensors(self.projection) if self._tied else {}

    def nbytes(self, dtype: torch.dtype) -> int:
        return 0 if self._tied else self.method.nbytes(self.projection, dtype)

    def is_stored(self, weights: WeightSource) -> bool:
        return all(name in weights for name in self.method.tensors(self.projection))

    def load(self, context: LoadContext) -> None:
        (embedding,) = self._shared
        kernels, size = context.kernels, self.shard_size
        if self.is_stored(context.weights):
            self._product = self.method.load([self.projection], context.read, None, size, kernels, context.dtype)
        else:  # The CPU repacks a tied head. Doing that from a second mapping keeps the table's unused rows on disk.
            weight = context.read(embedding.name) if embedding.weight.is_cpu else embedding.weight
            self._product = kernels.prepare_linear(pad_to_multiple(weight, 0, size), None)
        self._add_lora = context.kernels.add_lora

    def lora_layout(self, on_gpu: bool) -> LoraLayout:
        return LoraLayout([self.projection], self.projection.inputs, [self.shard_size])

    def __call__(self, hidden: Tensor, adapters: LoraRows | None = None) -> Tensor:
        """[rows, width] -> [rows, shard_size]"""
        logits = self._product(hidden)
        if adapters:
            self._add_lora(logits, hidden, self.lora, adapters)
        return logits
