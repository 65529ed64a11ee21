"""The two halves of a model, as the worker and the planner use them. Each family implements both."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from vl_engine.layers.embedding import ParallelLMHead, VocabParallelEmbedding
from vl_engine.layers.forward_batch import ForwardBatch, VisionBatch
from vl_engine.layers.kv_cache import KVSpec
from vl_engine.layers.linear import LinearBase, linear_layers
from vl_engine.layers.module import LoadContext, Module
from vl_engine.layers.state_cache import StateCache
from vl_engine.models.config import PixelConfig
from vl_kernels import StateBatch
from vl_kernels.delta_shapes import DeltaShapes


class VisionEncoder(Module, ABC):
    """It runs in three stages, so that the blocks of a large image can be spread over several steps."""

    blocks: Sequence[Callable[[VisionBatch], None]]
    merger: Module  # the layers that run once for each token, not for each patch

    @abstractmethod
    def embed(self, clips: Sequence[Tensor], pixels: PixelConfig) -> VisionBatch:
        """Takes clips from the host: contiguous uint8 [frames, height, width, 3], an image, tiles or a video."""

    @abstractmethod
    def merge(self, batch: VisionBatch) -> tuple[Tensor, ...]:
        """`VisionConfig.outputs` tensors of [tokens, decoder width]: clip after clip, each in reading order."""

    @abstractmethod
    def peak_bytes(self, patches: int, dtype: torch.dtype) -> int:
        """The most that the three stages hold at once on a GPU."""

    @abstractmethod
    def resting_bytes(self, patches: int, dtype: torch.dtype) -> int:
        """What a batch holds between two blocks."""

    @abstractmethod
    def all_reduce_sizes(self, patches: int, blocks: range) -> list[int]:
        """The values in each all-reduce of these blocks, in order, and of `merge` if they include the last."""

    def run_blocks(self, batch: VisionBatch, blocks: range) -> tuple[Tensor, ...]:
        """Returns the encoder's outputs if these blocks include the last, and otherwise nothing."""
        for index in blocks:
            self.run_block(index, batch)
        return self.merge(batch) if blocks.stop == len(self.blocks) else ()

    def run_block(self, index: int, batch: VisionBatch) -> None:
        self.blocks[index](batch)

    def __call__(self, clips: Sequence[Tensor], pixels: PixelConfig) -> tuple[Tensor, ...]:
        return self.run_blocks(self.embed(clips, pixels), range(len(self.blocks)))


class MtpHead(Module, ABC):
    """A checkpoint's multi-token prediction head. It has KV of its own in the decoder's pages, and no state."""

    @abstractmethod
    def __call__(self, batch: ForwardBatch, hidden: Tensor) -> Tensor:
        """Row t has token t + 1 as its input id, and token t's position, KV slot and final hidden state.

        Returns the rows whose logits are wanted. From each, `lm_head` predicts token t + 2, and it is the hidden state
        for a further draft. Adapters play no part.
        """

    @abstractmethod
    def all_reduce_sizes(self, tokens: int, logits: int) -> list[int]:
        """As the decoder's."""


class Decoder(Module, ABC):
    embed_tokens: VocabParallelEmbedding
    layers: Sequence[Module]
    lm_head: ParallelLMHead
    mtp: MtpHead | None = None

    def load(self, context: LoadContext) -> None:
        super().load(context)
        self._kernels = context.kernels

    @abstractmethod
    def __call__(self, batch: ForwardBatch) -> Tensor:
        """Fills the KV cache, and returns the final hidden states of the tokens whose logits are wanted."""

    @abstractmethod
    def peak_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        """An upper bound on the activations of a step."""

    def kv_token_bytes(self, dtype: torch.dtype) -> int:
        return sum(spec.token_bytes(dtype) for spec in self.cache_specs(KVSpec).values())

    @cached_property
    def state_specs(self) -> dict[Module, DeltaShapes]:
        """Of the recurrent layers, if there are any."""
        return self.cache_specs(DeltaShapes)

    def state_slot_bytes(self, dtype: torch.dtype) -> int:
        return sum(spec.slot_bytes(dtype.itemsize) for spec in self.state_specs.values())

    def journal_row_bytes(self, dtype: torch.dtype) -> int:
        return sum(spec.journal_row_bytes(dtype.itemsize) for spec in self.state_specs.values())

    def replay(self, cache: StateCache, batch: StateBatch, kept: Tensor) -> None:
        """After a step with tentative runs: advances each one's slot by as many rows as `kept` says at its first."""
        self._kernels.delta_replay(cache.all_layers, batch, kept)

    def all_reduce_sizes(self, tokens: int, logits: int) -> list[int]:
        """The values in each all-reduce of a step, in order. A rank that runs out of memory must still join them."""
        *earlier, last = self._all_reduce_widths
        return [tokens * width for widths in earlier for width in widths] + [logits * width for width in last]

    @cached_property
    def _all_reduce_widths(self) -> list[list[int]]:
        return [module.all_reduce_widths() for module in (self.embed_tokens, *self.layers)]

    def lora_layers(self) -> list[LinearBase | ParallelLMHead]:
        """Those in which each token may have an adapter of its own. The head is the last."""
        return [*(each for layer in self.layers for each in linear_layers(layer)), self.lm_head]


def as_clip(pixels: Tensor) -> Tensor:
    """[frames, 3, height, width] -> a clip: contiguous [frames, height, width, 3], which is how decoders store it."""
    return pixels.permute(0, 2, 3, 1).contiguous()
