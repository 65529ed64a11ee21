"""The decoder's steps for an embedding or a reranking model, which has no logits to gather and no token to keep."""

from functools import partial

import numpy as np
from torch import Tensor

from vl_engine.layers.device import unless_out_of_memory
from vl_engine.protocol.step import StepInputs
from vl_engine.worker.model_runner import ModelRunner


class PoolingRunner(ModelRunner):
    def take_pooled(self) -> Tensor:
        """The host's copy of the head's output, float32 [rows, outputs], after a `forward` that succeeded."""
        pooled, self._logits = self._logits, None
        assert pooled is not None
        return pooled

    def _gather_logits(self, hidden: Tensor | None, inputs: StepInputs, indices: np.ndarray) -> Tensor | None:
        """Every rank has the whole hidden states, so rank 0 needs nothing from the others."""
        if hidden is None or self._model.tp.rank:
            return hidden
        return unless_out_of_memory(partial(self._download, hidden))

    def _download(self, hidden: Tensor) -> Tensor:
        return self._copier.download(self._model.decoder.lm_head(hidden))[0]
