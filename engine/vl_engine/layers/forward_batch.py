"""The inputs of the decoder and of the vision encoder, on the device."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from vl_engine.layers.kv_cache import KVCache
from vl_engine.layers.state_cache import StateCache
from vl_kernels import LoraRows, PagedBatch, Segments, StateBatch


@dataclass(frozen=True)
class MediaFeatures:
    """The vision encoder's outputs, at the tokens that they belong to."""

    values: Tensor  # [tokens, the encoder's outputs, width]; the rows of other tokens may hold anything
    mask: Tensor  # bool [tokens, 1]

    def select(self, output: int, otherwise: Tensor) -> Tensor:
        """One of the outputs at the tokens of images and videos, and `otherwise` at the rest."""
        return torch.where(self.mask, self.values[:, output], otherwise)


@dataclass(frozen=True)
class ForwardBatch:
    """One step of the decoder: the decodes, then the prefill chunks, then any padding of a CUDA graph."""

    input_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens, 3]
    kv_slots: Tensor  # [tokens], where in the cache each token's key and value go; -1 for padding
    kv_cache: KVCache
    attention: PagedBatch
    media: MediaFeatures | None = None
    # The tokens whose logits are wanted, if not all are. The last layer computes only these, each as a decode.
    logits_indices: Tensor | None = None
    logits_attention: PagedBatch | None = None
    # If any token has a LoRA adapter: those of all the tokens, and of the ones that the last layer computes.
    adapters: LoraRows | None = None
    logits_adapters: LoraRows | None = None
    # If the model has recurrent layers.
    state_cache: StateCache | None = None
    states: StateBatch | None = None

    def select_logits_rows(self, x: Tensor) -> Tensor:
        return x if self.logits_indices is None else x.index_select(0, self.logits_indices)


@dataclass
class VisionBatch:
    """Patches on their way through the vision encoder's blocks. A large batch rests here between steps."""

    x: Tensor  # [patches, width], frame after frame, in the order in which the encoder takes them
    cos: Tensor  # float32 [patches, head_dim / 2]
    sin: Tensor
    windows: Segments
    frames: Segments  # still images and frame pairs
    reading_order: Tensor  # [tokens]: for each token of the result, its place in the encoder's order
    residual: Tensor | None = None
    early_outputs: list[Tensor] = field(default_factory=list)  # [tokens, decoder width], from the blocks so far
