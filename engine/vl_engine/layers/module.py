"""The base class of all layers.

A layer is built from a config alone, and can then say which tensors it needs and how many bytes they take. `load` gives
it those tensors. Checking a checkpoint's names, planning memory and making dummy weights all ask the layers.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from vl_engine.layers.device import HostDeviceCopier
from vl_engine.layers.parallel import TensorParallelGroup, TensorParallelRank
from vl_engine.layers.quantization.method import LinearMethod
from vl_engine.layers.tensors import TensorSpec, TensorSpecs, WeightSource

if TYPE_CHECKING:
    from vl_kernels import Kernels

Spec = TypeVar("Spec")


@dataclass(frozen=True)
class LayerContext:
    """What building a layer needs."""

    tp: TensorParallelRank
    linear_method: LinearMethod


@dataclass(frozen=True)
class LoadContext:
    """What a layer needs in order to run."""

    weights: WeightSource
    kernels: "Kernels"
    group: TensorParallelGroup
    copier: HostDeviceCopier
    dtype: torch.dtype

    def read(self, name: str) -> Tensor:
        return self.weights.read(name, self.dtype)


class Module:
    """Its children are the attributes that are modules, or lists of modules, in the order in which it calls them."""

    cache_spec: object = None  # what the layer keeps of a sequence between steps, such as a `KVSpec`

    def tensors(self) -> TensorSpecs:
        """Those that the checkpoint must have."""
        return {name: spec for child in self.children() for name, spec in child.tensors().items()}

    def optional_tensors(self) -> TensorSpecs:
        """Those that are loaded if the checkpoint has them."""
        return {name: spec for child in self.children() for name, spec in child.optional_tensors().items()}

    def nbytes(self, dtype: torch.dtype) -> int:
        """This rank's weights, once they are loaded. Only a module without children has tensors of its own."""
        parts: list[Module | TensorSpec] = [*self.children()] or [*self.tensors().values()]
        return sum(part.nbytes(dtype) for part in parts)

    def read_bytes(self, tokens: int, dtype: torch.dtype) -> float:
        """The weights that a call on so many tokens reads. That is all of them, unless tokens choose among them."""
        children = [*self.children()]
        return sum(child.read_bytes(tokens, dtype) for child in children) if children else self.nbytes(dtype)

    @property
    def parameters(self) -> int:
        """The entries of this rank's matrices that each token is multiplied by, however they are stored."""
        return sum(child.parameters for child in self.children())

    def workspace_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        """The most that one of its kernels holds on a GPU beside its input and output."""
        return max((child.workspace_bytes(tokens, dtype) for child in self.children()), default=0)

    def kernel_sizes(self) -> dict[str, Any]:
        """The fields of `ModelShapes` that only some kinds of layer set."""
        return {name: size for child in self.children() for name, size in child.kernel_sizes().items()}

    def dequantized(self, weights: WeightSource, dtype_of: Callable[[str], torch.dtype]) -> dict[str, Tensor]:
        """The matrices that may be quantised, as an unquantised checkpoint has them."""
        return {name: each for child in self.children() for name, each in child.dequantized(weights, dtype_of).items()}

    def cache_specs(self, kind: type[Spec]) -> dict["Module", Spec]:
        """The layers that declare this kind of cache."""
        return {layer: layer.cache_spec for layer in self.modules() if isinstance(layer.cache_spec, kind)}

    def all_reduce_widths(self) -> list[int]:
        """For each all-reduce of a call, in order, the values in a row. Only a layer that launches one overrides it."""
        return [width for child in self.children() for width in child.all_reduce_widths()]

    def load(self, context: LoadContext) -> None:
        for child in self.children():
            child.load(context)

    def children(self) -> Iterator["Module"]:
        for value in list(vars(self).values()):
            yield from (item for item in (value if isinstance(value, list) else [value]) if isinstance(item, Module))

    def modules(self) -> Iterator["Module"]:
        """This module and all below it."""
        yield self
        for child in self.children():
            yield from child.modules()
