"""The language model, whose first layers each get one more output of the vision encoder (DeepStack)."""

import torch
from torch import Tensor

from vl_engine.layers.forward_batch import ForwardBatch
from vl_engine.layers.module import LayerContext
from vl_engine.layers.pooling import PoolingHead, ScoreHead
from vl_engine.models.config import ModelConfig
from vl_engine.models.decoder import DenseDecoder


class DeepStackDecoder(DenseDecoder):
    def __init__(self, context: LayerContext, config: ModelConfig) -> None:
        super().__init__(context, config)
        if config.pooling and config.pooling.task == "score":
            self.lm_head = ScoreHead(context, self.embed_tokens, config.tied_embeddings, config.pooling.label_ids)
        elif config.pooling:
            self.lm_head = PoolingHead(context, self.embed_tokens, config.tied_embeddings)

    def after_layer(self, index: int, x: Tensor, batch: ForwardBatch) -> Tensor:
        """Adds output `index + 1` at the tokens of images and videos. `x` has been summed over the ranks already."""
        if batch.media is None or index + 1 >= self._config.vision.outputs:
            return x
        mask, features = batch.media.mask, batch.media.values[:, index + 1]
        if index == len(self.layers) - 1:
            mask, features = batch.select_logits_rows(mask), batch.select_logits_rows(features)
        return torch.where(mask, x + features, x)
