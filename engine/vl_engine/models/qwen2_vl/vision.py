"""The vision encoder of Qwen2-VL, and that of Qwen2.5-VL with its windows."""

import torch.nn.functional as F
from torch import Tensor

from vl_engine.layers.forward_batch import VisionBatch
from vl_engine.layers.mlp import MLP, GatedMLP, in_row_chunks
from vl_engine.layers.module import LayerContext
from vl_engine.models.config import ModelConfig, VisionConfig
from vl_engine.models.qwen.config import PATCHES_PER_TOKEN
from vl_engine.models.qwen.vision import PatchEmbedding, QwenVisionEncoder, qwen_block
from vl_engine.models.vit import vision_norm


class Qwen2VisionEncoder(QwenVisionEncoder):
    merger: MLP

    def __init__(self, context: LayerContext, model: ModelConfig) -> None:
        super().__init__(context, model)
        config = model.vision
        self.patch_embed = PatchEmbedding(config, bias=False)
        self.blocks = [qwen_block(context, index, config, _mlp) for index in range(config.depth)]
        self.merger_norm = vision_norm("visual.merger.ln_q", config)
        merged = config.width * PATCHES_PER_TOKEN
        self.merger = MLP(
            context, ("visual.merger.mlp.0", "visual.merger.mlp.2"), (merged, merged, model.width), F.gelu
        )
        self._merger_peak_values = self.merger.peak_values

    def merge(self, batch: VisionBatch) -> tuple[Tensor, ...]:
        batch.x, batch.residual = self.merger_norm(batch.x, batch.residual)[0], None
        batch.x = batch.x.view(len(batch.x) // PATCHES_PER_TOKEN, -1)
        batch.x = in_row_chunks(self.merger, batch.x, self._chunk_tokens)
        return (batch.x.index_select(0, batch.reading_order),)


def _mlp(context: LayerContext, name: str, config: VisionConfig) -> GatedMLP | MLP:
    if config.gated:
        return GatedMLP(context, name, config.width, config.mlp_width, bias=True)
    return MLP(context, (f"{name}.fc1", f"{name}.fc2"), (config.width, config.mlp_width, config.width), _quick_gelu)


def _quick_gelu(x: Tensor) -> Tensor:
    return (1.702 * x).sigmoid_().mul_(x)
