"""The language model, whose first layers each get one more output of the vision encoder (DeepStack)."""

import torch
from torch import Tensor

from vl_engine.layers.forward_batch import ForwardBatch
from vl_engine.models.decoder import DenseDecoder


class DeepStackDecoder(DenseDecoder):
    def after_layer(self, index: int, x: Tensor, batch: ForwardBatch) -> Tensor:
        """Adds output `index + 1` at the tokens of images and videos. `x` has been summed over the ranks already."""
        if batch.media is None or index + 1 >= self._config.vision.outputs:
            return x
        mask, features = batch.media.mask, batch.media.values[:, index + 1]
        if index == len(self.layers) - 1:
            mask, features = batch.select_logits_rows(mask), batch.select_logits_rows(features)
        return torch.where(mask, x + features, x)
