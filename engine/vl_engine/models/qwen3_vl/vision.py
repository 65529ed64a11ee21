"""The vision encoder: learned position embeddings, blocks without windows, and a merger for each DeepStack level."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vl_engine.layers.forward_batch import VisionBatch
from vl_engine.layers.mlp import MLP, in_row_chunks
from vl_engine.layers.module import LayerContext, LoadContext, Module
from vl_engine.layers.norm import LayerNorm
from vl_engine.layers.tensors import TensorSpec, TensorSpecs
from vl_engine.models.config import VisionConfig
from vl_engine.models.qwen.config import MERGE_SIZE, PATCHES_PER_TOKEN
from vl_engine.models.qwen.frame_layouts import FrameLayout
from vl_engine.models.qwen.vision import PatchEmbedding, QwenVisionEncoder, qwen_block
from vl_engine.models.qwen3_vl.config import Qwen3VisionConfig, Qwen3VLConfig
from vl_engine.models.vit import CHUNK_PATCHES, Normaliser


class PositionEmbedding(Module):
    """A square table, stretched over a frame bilinearly so that their corners meet."""

    _NAME = "visual.pos_embed.weight"

    def __init__(self, config: Qwen3VisionConfig) -> None:
        self._side, self._spec = (
            config.table_side,
            TensorSpec((config.table_side**2, config.width), dtype=torch.float32),
        )

    def tensors(self) -> TensorSpecs:
        return {self._NAME: self._spec}

    def load(self, context: LoadContext) -> None:
        self._table, self._copier = context.read(self._NAME).float(), context.copier

    def add_to(self, x: Tensor, rows: int, columns: int) -> None:
        """x is [frame pairs x patches, width], of frames of `rows` by `columns` patches."""
        (top, down), (left, across) = self._neighbours(rows), self._neighbours(columns)
        # [token row, token column, row in the token, column in the token, upper or lower entry, left or right entry]
        by_row, by_column = (-1, 1, MERGE_SIZE, 1, 2, 1), (1, -1, 1, MERGE_SIZE, 1, 2)
        entries, weights = self._copier.upload(
            (top.reshape(by_row) * self._side + left.reshape(by_column)).reshape(-1, 4),
            (down.reshape(by_row) * across.reshape(by_column)).reshape(-1, 4),
        )
        frames = x.view(-1, rows * columns, x.shape[1])
        for start in range(0, rows * columns, CHUNK_PATCHES):
            chunk = slice(start, start + CHUNK_PATCHES)
            frames[:, chunk].add_(
                F.embedding_bag(entries[chunk], self._table, mode="sum", per_sample_weights=weights[chunk])
            )

    def _neighbours(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """[count, 2] each: the two entries that a row or a column of patches lies between, and their weights."""
        places = np.linspace(0, self._side - 1, count)
        before = places.astype(np.int64)
        entries = np.stack([before, np.minimum(before + 1, self._side - 1)], axis=1)
        return entries, np.stack([1 - (places - before), places - before], axis=1).astype(np.float32)


class Merger(Module):
    """Turns a token's four patches into a row of the decoder's width. It normalises `norm_width` values at a time."""

    def __init__(self, context: LayerContext, name: str, config: Qwen3VLConfig, norm_width: int) -> None:
        merged, self._norm_width = config.vision.width * PATCHES_PER_TOKEN, norm_width
        self.norm = LayerNorm(f"{name}.norm", norm_width, config.vision.norm_eps)
        self.mlp = MLP(context, (f"{name}.linear_fc1", f"{name}.linear_fc2"), (merged, merged, config.width), F.gelu)
        self.peak_values = merged + self.mlp.peak_values  # alive at once for each token, besides the input

    def __call__(self, patches: Tensor) -> Tensor:
        def merge(tokens: Tensor) -> Tensor:
            return self.mlp(self.norm(tokens.view(-1, self._norm_width), None)[0].view(tokens.shape))

        return in_row_chunks(
            merge, patches.view(len(patches) // PATCHES_PER_TOKEN, -1), CHUNK_PATCHES // PATCHES_PER_TOKEN
        )


class Mergers(Module):
    """The last block's merger normalises each patch, and DeepStack's normalise a token's four together."""

    def __init__(self, context: LayerContext, config: Qwen3VLConfig) -> None:
        width, levels = config.vision.width, range(len(config.vision.deepstack_blocks))
        self.final = Merger(context, "visual.merger", config, width)
        self.deepstack = [
            Merger(context, f"visual.deepstack_merger_list.{level}", config, width * PATCHES_PER_TOKEN)
            for level in levels
        ]


class Qwen3VisionEncoder(QwenVisionEncoder):
    """Its outputs are the tokens' embeddings, and then DeepStack's levels. Patches stay in reading order."""

    merger: Mergers

    def __init__(self, context: LayerContext, model: Qwen3VLConfig) -> None:
        super().__init__(context, model)
        config = model.vision
        self.patch_embed = PatchEmbedding(config, bias=True)
        self.pos_embed = PositionEmbedding(config)
        self.blocks = [qwen_block(context, index, config, _mlp) for index in range(config.depth)]
        self.merger = Mergers(context, model)
        self._deepstack_blocks = config.deepstack_blocks
        self._merger_peak_values = self.merger.final.peak_values

    def run_block(self, index: int, batch: VisionBatch) -> None:
        self.blocks[index](batch)
        if index in self._deepstack_blocks:
            merger = self.merger.deepstack[self._deepstack_blocks.index(index)]
            batch.early_outputs.append(merger(_settle(batch)))

    def merge(self, batch: VisionBatch) -> tuple[Tensor, ...]:
        batch.x = self.merger.final(_settle(batch))
        return batch.x, *batch.early_outputs

    def peak_bytes(self, patches: int, dtype: torch.dtype) -> int:
        # Adding a chunk of position embeddings, in float32, holds less than a block does.
        return super().peak_bytes(patches, dtype) + self._deepstack_bytes(patches, dtype)

    def resting_bytes(self, patches: int, dtype: torch.dtype) -> int:
        return super().resting_bytes(patches, dtype) + self._deepstack_bytes(patches, dtype)

    def _deepstack_bytes(self, patches: int, dtype: torch.dtype) -> int:
        return len(self._deepstack_blocks) * patches // PATCHES_PER_TOKEN * self._out_width * dtype.itemsize

    def _merges_after(self, block: int) -> int:
        return super()._merges_after(block) + (block in self._deepstack_blocks)

    def _embed_clip(self, clip: Tensor, layout: FrameLayout, normalise: Normaliser) -> Tensor:
        x, side = super()._embed_clip(clip, layout, normalise), self._config.patch_size
        self.pos_embed.add_to(x, clip.shape[1] // side, clip.shape[2] // side)
        return x


def _settle(batch: VisionBatch) -> Tensor:
    """Does the residual add that a block leaves to the next norm, and returns the block's output."""
    if batch.residual is not None:
        batch.x, batch.residual = batch.residual.add_(batch.x), None
    return batch.x


def _mlp(context: LayerContext, name: str, config: VisionConfig) -> MLP:
    names, sizes = (f"{name}.linear_fc1", f"{name}.linear_fc2"), (config.width, config.mlp_width, config.width)
    return MLP(context, names, sizes)
