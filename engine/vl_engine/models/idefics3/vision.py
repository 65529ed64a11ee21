"""The vision encoder: SigLIP on each tile alone, and a connector that joins each square of patches into a token.

A tile's patches are taken token by token. Attention does not depend on their order, and the connector's pixel shuffle
is then only a view.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vl_engine.layers.forward_batch import VisionBatch
from vl_engine.layers.linear import RowParallelLinear
from vl_engine.layers.mlp import MLP, in_row_chunks
from vl_engine.layers.module import LayerContext, LoadContext, Module
from vl_engine.layers.tensors import TensorSpec, TensorSpecs
from vl_engine.models.config import ModelConfig, PixelConfig, VisionConfig
from vl_engine.models.vit import CHUNK_PATCHES, BlockNames, VisionBlock, VisionTransformer, vision_norm
from vl_kernels import Segments

_NAME = "model.vision_model"


def in_token_order(tiles: Tensor, config: VisionConfig, patch_size: int) -> Tensor:
    """[tiles, height, width, channels] -> [patches, values], each patch laid out (row, column, channel).

    Pixels past the last whole patch are left out, as the convolution leaves them.
    """
    merge, tokens = config.merge_size, config.tile_size // config.token_side
    side = tokens * merge * patch_size
    cells = tiles[:, :side, :side].reshape(len(tiles), tokens, merge, patch_size, tokens, merge, -1)
    return cells.permute(0, 1, 4, 2, 5, 3, 6).reshape(len(tiles) * config.tile_patches, -1)


class PatchEmbedding(Module):
    """The convolution, as a matrix product."""

    def __init__(self, config: VisionConfig) -> None:
        name, shape = f"{_NAME}.embeddings.patch_embedding", (config.width, 3, config.patch_size, config.patch_size)
        self._specs = {f"{name}.weight": TensorSpec(shape), f"{name}.bias": TensorSpec(shape[:1])}

    def tensors(self) -> TensorSpecs:
        return self._specs

    def load(self, context: LoadContext) -> None:
        kernel, bias = map(context.read, self._specs)
        self._product = context.kernels.prepare_linear(kernel.permute(0, 2, 3, 1).flatten(1), bias)

    def __call__(self, values: Tensor) -> Tensor:
        return self._product(values)


class PositionEmbedding(Module):
    """A learned row for each of a tile's patches."""

    _TABLE = f"{_NAME}.embeddings.position_embedding.weight"

    def __init__(self, config: VisionConfig) -> None:
        self._config = config

    def tensors(self) -> TensorSpecs:
        return {self._TABLE: TensorSpec((self._config.tile_patches, self._config.width))}

    def load(self, context: LoadContext) -> None:
        side = self._config.tile_size // self._config.patch_size
        self._table = in_token_order(context.read(self._TABLE).view(1, side, side, -1), self._config, patch_size=1)

    def add_to(self, x: Tensor) -> None:
        x.view(-1, *self._table.shape).add_(self._table)


class SiglipEncoder(VisionTransformer):
    merger: RowParallelLinear

    def __init__(self, context: LayerContext, model: ModelConfig) -> None:
        super().__init__(context, model)
        config = model.vision
        self.patch_embed, self.pos_embed = PatchEmbedding(config), PositionEmbedding(config)
        self.blocks = [_block(context, index, config) for index in range(config.depth)]
        self.post_layernorm = vision_norm(f"{_NAME}.post_layernorm", config)
        merged, name = config.width * config.token_patches, "model.connector.modality_projection.proj"
        self._inputs = context.tp.share(merged)
        self.merger = RowParallelLinear(context, name, merged, model.width, self._inputs, bias=False)
        self._merger_peak_values = len(self._inputs) + model.width

    def embed(self, clips: Sequence[Tensor], pixels: PixelConfig) -> VisionBatch:
        config, normalise = self._config, self._normaliser(pixels)
        tiles = torch.cat(self._copier.upload_pixels(clips))
        patches = in_token_order(tiles, config, config.patch_size)
        x = in_row_chunks(lambda rows: self.patch_embed(normalise(rows).to(self._dtype)), patches, CHUNK_PATCHES)
        self.pos_embed.add_to(x)
        starts, order = self._copier.upload(
            np.arange(len(tiles) + 1) * config.tile_patches, np.arange(len(x) // config.token_patches)
        )
        frames, no_angles = Segments(starts, (config.tile_patches,) * len(tiles)), x.new_empty((len(x), 0))
        return VisionBatch(x=x, cos=no_angles, sin=no_angles, windows=frames, frames=frames, reading_order=order)

    def merge(self, batch: VisionBatch) -> tuple[Tensor, ...]:
        batch.x, batch.residual = self.post_layernorm(batch.x, batch.residual)[0], None
        tokens = batch.x.view(len(batch.x) // self._config.token_patches, -1)[:, self._inputs.start : self._inputs.stop]
        return (in_row_chunks(lambda rows: self.merger(rows.contiguous()), tokens, self._chunk_tokens),)


def _block(context: LayerContext, index: int, config: VisionConfig) -> VisionBlock:
    name = f"{_NAME}.encoder.layers.{index}"
    qkv = tuple(f"{name}.self_attn.{kind}_proj" for kind in "qkv")
    names = BlockNames(f"{name}.layer_norm1", qkv, f"{name}.self_attn.out_proj", f"{name}.layer_norm2")
    sizes = config.width, config.mlp_width, config.width
    mlp = MLP(context, (f"{name}.mlp.fc1", f"{name}.mlp.fc2"), sizes)
    return VisionBlock(context, index, config, names, mlp)
