"""The recurrent states of one rank. The scheduler's cache manager decides what each slot holds."""

from collections.abc import Mapping

import torch

from vl_engine.layers.module import Module
from vl_kernels.delta import DeltaState
from vl_kernels.delta_shapes import DeltaShapes


class StateCache:
    """A slot holds a running sequence's state or a checkpoint, for all layers. It is never cleared."""

    def __init__(
        self,
        specs: Mapping[Module, DeltaShapes],
        slots: int,
        journal_rows: int,  # the most decodes of a step, padding aside
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        (shapes,) = set(specs.values())  # equal layers share tensors, so that one launch rolls them all back
        self.slots, self.all_layers = slots, DeltaState.empty(shapes, len(specs), slots, journal_rows, dtype, device)
        self._layers = {layer: self.all_layers.layer(index) for index, layer in enumerate(specs)}

    def __getitem__(self, layer: Module) -> DeltaState:
        return self._layers[layer]
