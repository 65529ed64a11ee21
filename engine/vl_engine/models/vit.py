"""The vision transformer that the families share: its blocks, and the memory that they need."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vl_engine.layers.device import HostDeviceCopier
from vl_engine.layers.forward_batch import VisionBatch
from vl_engine.layers.linear import ColumnParallelLinear, RowParallelLinear
from vl_engine.layers.mlp import MLP, GatedMLP, chunked_peak_values, in_row_chunks, row_chunks
from vl_engine.layers.module import LayerContext, LoadContext, Module
from vl_engine.layers.norm import LayerNorm, RMSNorm
from vl_engine.models.config import ModelConfig, PixelConfig, VisionConfig
from vl_engine.models.interfaces import VisionEncoder

# The layers that widen each patch take this many at a time: a 1080p image whole, which saves copying its chunks'
# results together, and under a fifth of the largest image.
CHUNK_PATCHES = 12288


class Normaliser:
    """Subtracts each channel's mean, and divides by its standard deviation."""

    def __init__(self, config: PixelConfig, patch_size: int, copier: HostDeviceCopier) -> None:
        # Repeated over one frame's part of a patch, so that the arithmetic runs along long rows.
        mean, std = (np.array(values * patch_size**2, np.float32) for values in (config.mean, config.std))
        self._mean, self._std = copier.upload(mean, std)

    def __call__(self, patches: Tensor) -> Tensor:
        """uint8 [..., values] -> float32 [patches, values]"""
        rows = patches.reshape(-1, len(self._mean)).float()
        return rows.sub_(self._mean).div_(self._std).view(-1, patches.shape[-1])


class BlockNames(NamedTuple):
    """Of a block's layers in the checkpoint."""

    norm1: str
    qkv: tuple[str, ...]  # one joined projection, or three
    proj: str
    norm2: str


class VisionBlock(Module):
    def __init__(
        self, context: LayerContext, index: int, config: VisionConfig, names: BlockNames, mlp: GatedMLP | MLP
    ) -> None:
        self._head_dim, self._windowed = config.head_dim, index not in config.full_attention_blocks
        self._rotary, width = config.rotary, config.width
        heads, outputs = context.tp.share(config.heads, config.head_dim), 3 * width // len(names.qkv)
        shards = tuple(range(heads.start + offset, heads.stop + offset) for offset in range(0, outputs, width))
        self.norm1 = vision_norm(names.norm1, config)
        self.qkv = ColumnParallelLinear(context, width, dict.fromkeys(names.qkv, (outputs, shards)), bias=True)
        self.proj = RowParallelLinear(context, names.proj, width, width, heads, bias=True)
        self.norm2 = vision_norm(names.norm2, config)
        self.mlp = mlp

    def load(self, context: LoadContext) -> None:
        super().load(context)
        self._kernels = context.kernels

    def __call__(self, batch: VisionBatch) -> None:
        """Every result replaces `batch.x`, and so frees the one before it."""
        batch.x, batch.residual = self.norm1(batch.x, batch.residual)
        batch.x = self.qkv(batch.x).view(len(batch.x), 3, -1, self._head_dim)
        segments = batch.windows if self._windowed else batch.frames
        if self._rotary:
            batch.x = self._kernels.rotary_attention(batch.x, batch.cos, batch.sin, segments)
        else:
            batch.x = self._kernels.vision_attention(batch.x, segments)
        batch.x = self.proj(batch.x)
        batch.x, batch.residual = self.norm2(batch.x, batch.residual)
        batch.x = in_row_chunks(self.mlp, batch.x, CHUNK_PATCHES)


class VisionTransformer(VisionEncoder):
    """A family builds the layers, embeds the patches, and merges them into tokens."""

    blocks: list[VisionBlock]
    _merger_peak_values: int  # alive at once for each token, besides the input

    def __init__(self, context: LayerContext, model: ModelConfig) -> None:
        config = self._config = model.vision
        self._out_width, self._local_width = model.width, len(context.tp.share(config.heads, config.head_dim))
        self._chunk_tokens = CHUNK_PATCHES // config.token_patches

    def load(self, context: LoadContext) -> None:
        super().load(context)
        self._copier, self._dtype = context.copier, context.dtype
        self._normalisers: dict[PixelConfig, Normaliser] = {}

    def peak_bytes(self, patches: int, dtype: torch.dtype) -> int:
        width, out_width, item = self._config.width, self._out_width, dtype.itemsize
        tokens = patches // self._config.token_patches
        attention = patches * max(3 * width, 2 * width + 3 * self._local_width)
        mlp = 2 * patches * width + chunked_peak_values(patches, CHUNK_PATCHES, self.blocks[0].mlp.peak_values, width)
        merger = patches * width + chunked_peak_values(tokens, self._chunk_tokens, self._merger_peak_values, out_width)
        # A video's patches, as uint8 three times over, and a chunk of them in float32 and in the model's type.
        pixels = self._config.temporal_patch_size * 3 * self._config.patch_size**2
        embedding = (3 * patches + (4 + item) * min(patches, CHUNK_PATCHES)) * pixels + patches * width * item
        return max(max(attention, mlp, merger, 2 * tokens * out_width) * item, embedding) + self._angle_bytes(patches)

    def resting_bytes(self, patches: int, dtype: torch.dtype) -> int:
        return 2 * patches * self._config.width * dtype.itemsize + self._angle_bytes(patches)

    def all_reduce_sizes(self, patches: int, blocks: range) -> list[int]:
        tokens = patches // self._config.token_patches
        in_a_block = [rows * self._config.width for rows in (patches, *row_chunks(patches, CHUNK_PATCHES))]
        in_a_merger = [rows * self._out_width for rows in row_chunks(tokens, self._chunk_tokens)]
        return [size for block in blocks for size in in_a_block + in_a_merger * self._merges_after(block)]

    def _merges_after(self, block: int) -> int:
        return int(block == len(self.blocks) - 1)

    def _angle_bytes(self, patches: int) -> int:
        """Cosines and sines, in the batch and in the layout cache, and a generous allowance for the indices."""
        return patches * (4 * self._config.rotary_angles * 4 + 32)

    def _normaliser(self, pixels: PixelConfig) -> Normaliser:
        if pixels not in self._normalisers:
            self._normalisers[pixels] = Normaliser(pixels, self._config.patch_size, self._copier)
        return self._normalisers[pixels]


def vision_norm(name: str, config: VisionConfig) -> RMSNorm | LayerNorm:
    return (RMSNorm if config.gated else LayerNorm)(name, config.width, config.norm_eps)
