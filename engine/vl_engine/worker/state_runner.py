"""One rank's recurrent states: the slots that a step reads and writes, and the roll-back of rejected drafts."""

import numpy as np
import torch
from torch import Tensor

from vl_engine.checkpoints.loader import VisionLanguageModel
from vl_engine.layers.state_cache import StateCache
from vl_engine.planning.buckets import CHUNKS_IN_A_GRAPH, most_rows
from vl_engine.planning.limits import EngineLimits
from vl_engine.protocol.step import StepInputs
from vl_engine.worker.input_layout import StepShape, aligned_parts, aligned_size
from vl_kernels import StateBatch


class StateRunner:
    """A step's slots are in a buffer that never moves, so CUDA graphs read them too."""

    def __init__(self, model: VisionLanguageModel, limits: EngineLimits, slots: int) -> None:
        self._copier, device = model.copier, model.copier.device
        rows = most_rows(limits)
        largest = StepShape(rows, rows, limits.max_seqs + CHUNKS_IN_A_GRAPH)
        self._flat = torch.full((aligned_size(_sizes(largest)),), -1, device=device)  # all padding
        self.cache = StateCache(model.decoder.state_specs, slots, limits.max_logits, model.dtype, device)

    def write(self, inputs: StepInputs, shape: StepShape) -> None:
        assert inputs.states
        states, decodes = inputs.states, inputs.num_decodes
        flat = np.full(aligned_size(_sizes(shape)), -1)
        sources, targets, saves, tentative = aligned_parts(flat, _sizes(shape))
        for padded, slots in (sources, states.sources), (targets, states.targets):
            padded[:decodes], padded[shape.decodes :][: len(slots) - decodes] = slots[:decodes], slots[decodes:]
        saves[: len(states.saves)], tentative[:decodes], tentative[decodes:] = states.saves, states.tentative, 0
        self._flat[: len(flat)].copy_(self._copier.upload(flat)[0])

    def batch(self, shape: StepShape, query_starts: Tensor) -> StateBatch:
        sources, targets, saves, tentative = aligned_parts(self._flat, _sizes(shape))
        return StateBatch(sources, targets, saves, tentative, query_starts, shape.decodes)


def _sizes(shape: StepShape) -> list[int]:
    return [shape.decodes + shape.chunks] * 2 + [shape.tokens, shape.decodes]
