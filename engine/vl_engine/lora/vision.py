"""One adapter's vision encoder: a copy of the base's that shares every tensor which the adapter leaves alone.

An encoder batch has one adapter, so its factors need only plain matrix products, and it may bring whole layers.
"""

import copy
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from vl_engine.checkpoints.loader import VisionLanguageModel, vision_dtype
from vl_engine.layers.linear import LinearBase, linear_layers
from vl_engine.layers.module import LayerContext, LoadContext, Module
from vl_engine.layers.quantization.method import LinearMethod
from vl_engine.layers.tensors import WeightSource
from vl_engine.lora.snapshot import AdapterSnapshot, replaceable_layers
from vl_engine.models.interfaces import VisionEncoder
from vl_engine.models.registry import family_of


class VisionChanges(WeightSource):
    """This rank's share of what an adapter changes in the vision encoder, in host memory."""

    def __init__(self, snapshot: AdapterSnapshot, model: VisionLanguageModel) -> None:
        self._model, self._dtype = model, vision_dtype(model.dtype)
        self._factors: dict[str, tuple[Tensor, Tensor]] = {}  # by the name of a layer's first projection
        for layer in linear_layers(model.vision):
            layout = layer.lora_layout(model.copier.device.type == "cuda")
            if rank := layout.rank_in(snapshot.low_rank):
                a, b = layout.split(torch.zeros(layout.values(rank)), rank)
                layout.write(snapshot.low_rank, a, b)
                diagonal = torch.block_diag(*b.split(layout.widths, dim=1))
                self._factors[layout.projections[0].name] = self._on_host(a), self._on_host(diagonal)
        specs = self._unloaded().tensors()
        self._tensors = {name: self._on_host(specs[name].shard(each)) for name, each in snapshot.replaced.items()}
        # The patch convolution is linear in its weights, so a second one with the difference is added to it.
        self._differences = {name for name in snapshot.low_rank.keys() & specs if len(specs[name].shape) > 2}
        for name in self._differences:
            update, bias = snapshot.low_rank[name], f"{name.removesuffix('weight')}bias"
            difference = update.b.float() @ update.a.float() * update.scale
            self._tensors[name] = self._on_host(difference.view(specs[name].shape))
            if bias in specs:
                self._tensors[bias] = self._on_host(torch.zeros(specs[bias].shape))

    def encoder(self) -> VisionEncoder:
        """On the device. The host does not wait for the copies."""
        return cast(VisionEncoder, self._adapted(self._model.vision, self._unloaded()))

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, model_dtype: torch.dtype) -> Tensor:
        return self._on_device(self._tensors[name])

    def _adapted(self, module: Module, unloaded: Module) -> Module:
        model = self._model
        if any(module.children()):
            clone = copy.copy(module)
            for name, value in vars(module).items():
                if isinstance(value, Module):
                    setattr(clone, name, self._adapted(value, getattr(unloaded, name)))
                elif isinstance(value, list) and value and isinstance(value[0], Module):
                    setattr(clone, name, list(map(self._adapted, value, getattr(unloaded, name))))
            return clone
        if isinstance(module, LinearBase) and (factors := self._factors.get(module.projections[0].name)):
            return module.with_factors(*map(self._on_device, factors))
        if not (names := unloaded.tensors().keys() & self._tensors):
            return module
        unloaded.load(LoadContext(self, model.vision_kernels, model.group.vision, model.copier, self._dtype))
        return _Sum(module, unloaded) if names & self._differences else unloaded

    def _unloaded(self) -> VisionEncoder:
        return family_of(self._model.config).build_vision_encoder(LayerContext(self._model.tp.vision, LinearMethod()))

    def _on_host(self, tensor: Tensor) -> Tensor:
        return self._model.copier.pin(tensor.to(self._dtype, memory_format=torch.contiguous_format, copy=True))

    def _on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._model.copier.device, non_blocking=True)


def vision_slot_bytes(model: VisionLanguageModel, rank: int, dtype: torch.dtype) -> int:
    """The most that one adapter's encoder adds to the base's."""
    layouts = [layer.lora_layout(on_gpu=True) for layer in linear_layers(model.vision)]
    factors = sum(rank * len(each.widths) * (each.inputs + sum(each.widths)) for each in layouts)
    return factors * dtype.itemsize + sum(layer.nbytes(dtype) for layer in replaceable_layers(model))


class _Sum(Module):
    def __init__(self, *layers: Module) -> None:
        self._layers = cast(tuple[Callable[..., Tensor], ...], layers)

    def __call__(self, *arguments: Any, **keywords: Any) -> Tensor:
        base, difference = (layer(*arguments, **keywords) for layer in self._layers)
        return base.add_(difference)
