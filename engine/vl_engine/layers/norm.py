"""Normalisation, fused with the residual add before it. Each layer returns the norm of x + residual, and that sum."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vl_engine.layers.linear import Activations, LinearBase
from vl_engine.layers.module import LoadContext, Module
from vl_engine.layers.tensors import TensorSpec, TensorSpecs
from vl_kernels import LoraRows, QKNorm


def _gain_spec(width: int, plus_one: bool) -> TensorSpec:
    """With `plus_one` the gain is 1 + the stored weight, a sum that 16 bits would round."""
    return TensorSpec((width,), dtype=torch.float32, dummy_value=0.0) if plus_one else TensorSpec((width,))


class RMSNorm(Module):
    def __init__(self, name: str, width: int, eps: float, plus_one: bool = False) -> None:
        self._name, self._width, self._eps, self._plus_one = name, width, eps, plus_one

    def tensors(self) -> TensorSpecs:
        return {f"{self._name}.weight": _gain_spec(self._width, self._plus_one)}

    def load(self, context: LoadContext) -> None:
        weight = context.read(f"{self._name}.weight")
        self._kernels, self._weight = context.kernels, weight + 1 if self._plus_one else weight

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        if residual is None:
            return self._kernels.rms_norm(x, self._weight, self._eps), x
        return self._kernels.add_rms_norm(x, residual, self._weight, self._eps)


class ProductNorm(RMSNorm):
    """The norm before a block. If only one product reads the result, and wants it in FP8, the same launch rounds it."""

    def __init__(self, name: str, width: int, eps: float, plus_one: bool, reader: LinearBase | None) -> None:
        super().__init__(name, width, eps, plus_one)
        self._fp8_layout = reader.fp8_layout if reader else None

    def for_product(self, x: Tensor, residual: Tensor | None, adapters: LoraRows | None) -> tuple[Activations, Tensor]:
        if self._fp8_layout and (layout := self._fp8_layout(x, adapters)):
            rows = self._kernels.rms_norm_fp8(x, residual, self._weight, self._eps, layout)
            return rows, x if residual is None else residual
        return self(x, residual)


class LayerNorm(Module):
    def __init__(self, name: str, width: int, eps: float) -> None:
        self._name, self._width, self._eps = name, width, eps

    def tensors(self) -> TensorSpecs:
        return {f"{self._name}.{kind}": TensorSpec((self._width,)) for kind in ("weight", "bias")}

    def load(self, context: LoadContext) -> None:
        self._weight, self._bias = map(context.read, self.tensors())
        self._kernels = context.kernels

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        if residual is None:
            return F.layer_norm(x, (self._width,), self._weight, self._bias, self._eps), x
        return self._kernels.add_layer_norm(x, residual, self._weight, self._bias, self._eps)


class HeadNorms(Module):
    """The weights of an attention layer's QK norm, which the rotary kernel applies. Every rank holds both whole."""

    weights: QKNorm

    def __init__(
        self, name: str, head_dim: int, eps: float, plus_one: bool = False, order: tuple[range, ...] = ()
    ) -> None:
        """`order` is that of a head's dimensions, if the projections change it."""
        self._specs = {f"{name}.{kind}_norm.weight": _gain_spec(head_dim, plus_one) for kind in "qk"}
        self._eps, self._plus_one, self._order = eps, plus_one, TensorSpec((2, head_dim), 1, order)

    def tensors(self) -> TensorSpecs:
        return self._specs

    def load(self, context: LoadContext) -> None:
        weights = self._order.shard(torch.stack([context.read(name) for name in self._specs]))
        self.weights = QKNorm(weights + 1 if self._plus_one else weights, self._eps)
