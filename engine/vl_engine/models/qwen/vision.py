"""What Qwen's vision encoders share: the patch embedding, and the names of a block's layers."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from vl_engine.layers.forward_batch import VisionBatch
from vl_engine.layers.mlp import MLP, GatedMLP, in_row_chunks
from vl_engine.layers.module import LayerContext, LoadContext, Module
from vl_engine.layers.tensors import TensorSpec, TensorSpecs
from vl_engine.models.config import PixelConfig, VisionConfig
from vl_engine.models.qwen.config import PATCHES_PER_TOKEN, TEMPORAL_PATCH_SIZE
from vl_engine.models.qwen.frame_layouts import FrameLayout, FrameLayoutCache
from vl_engine.models.qwen.patches import cut_patches
from vl_engine.models.vit import CHUNK_PATCHES, BlockNames, Normaliser, VisionBlock, VisionTransformer
from vl_kernels import Segments

MLPFactory = Callable[[LayerContext, str, VisionConfig], GatedMLP | MLP]  # takes the name of a block's MLP


class PatchEmbedding(Module):
    """The convolution as a matrix product. A still image is one frame twice, so for it the two halves are added."""

    _WEIGHT, _BIAS = "visual.patch_embed.proj.weight", "visual.patch_embed.proj.bias"

    def __init__(self, config: VisionConfig, bias: bool) -> None:
        shape = config.width, 3, TEMPORAL_PATCH_SIZE, config.patch_size, config.patch_size
        self._specs = {self._WEIGHT: TensorSpec(shape)} | ({self._BIAS: TensorSpec(shape[:1])} if bias else {})

    def tensors(self) -> TensorSpecs:
        return self._specs

    def load(self, context: LoadContext) -> None:
        kernel = context.read(self._WEIGHT).permute(0, 2, 3, 4, 1)
        bias = context.read(self._BIAS) if self._BIAS in self._specs else None
        self._pair = context.kernels.prepare_linear(kernel.flatten(1), bias)
        self._still = context.kernels.prepare_linear(kernel.sum(1).flatten(1), bias)

    def __call__(self, values: Tensor, still: bool) -> Tensor:
        return self._still(values) if still else self._pair(values)


def qwen_block(context: LayerContext, index: int, config: VisionConfig, make_mlp: MLPFactory) -> VisionBlock:
    name = f"visual.blocks.{index}"
    names = BlockNames(f"{name}.norm1", (f"{name}.attn.qkv",), f"{name}.attn.proj", f"{name}.norm2")
    return VisionBlock(context, index, config, names, make_mlp(context, f"{name}.mlp", config))


class QwenVisionEncoder(VisionTransformer):
    """A family builds the layers, and merges."""

    patch_embed: PatchEmbedding

    def load(self, context: LoadContext) -> None:
        super().load(context)
        self._layouts = FrameLayoutCache(self._config, context.copier)

    def embed(self, clips: Sequence[Tensor], pixels: PixelConfig) -> VisionBatch:
        side = self._config.token_side
        by_clip = [self._layouts.get(clip.shape[1] // side, clip.shape[2] // side) for clip in clips]
        normalise, sent = self._normaliser(pixels), self._copier.upload_pixels(clips)
        x = torch.cat([self._embed_clip(clip, layout, normalise) for clip, layout in zip(sent, by_clip, strict=True)])
        frames = [max(len(clip) // TEMPORAL_PATCH_SIZE, 1) for clip in clips]
        layouts = [layout for layout, count in zip(by_clip, frames, strict=True) for _ in range(count)]
        window_lengths = tuple(length for layout in layouts for length in layout.windows)
        frame_lengths = tuple(len(layout.cos) for layout in layouts)
        frame_starts = np.cumsum([0, *frame_lengths])
        orders = [each.reading_order + at // PATCHES_PER_TOKEN for each, at in zip(layouts, frame_starts, strict=False)]
        windows, starts, order = self._copier.upload(
            np.cumsum([0, *window_lengths]), frame_starts, np.concatenate(orders)
        )
        return VisionBatch(
            x=x,
            cos=torch.cat([layout.cos for layout in layouts]),
            sin=torch.cat([layout.sin for layout in layouts]),
            windows=Segments(windows, window_lengths),
            frames=Segments(starts, frame_lengths),
            reading_order=order,
        )

    def _embed_clip(self, clip: Tensor, layout: FrameLayout, normalise: Normaliser) -> Tensor:
        patches = cut_patches(clip, self._config.patch_size).index_select(1, layout.order).flatten(0, 2)

        def embed(rows: Tensor) -> Tensor:
            return self.patch_embed(normalise(rows).to(self._dtype), still=len(clip) == 1)

        return in_row_chunks(embed, patches, CHUNK_PATCHES)
