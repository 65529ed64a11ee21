"""Linear layers, sharded by outputs or by inputs as in Megatron-LM."""

import copy
from collections.abc import Callable, Mapping
from typing import Self

import torch
from torch import Tensor

from vl_engine.layers.lora import LoraLayout
from vl_engine.layers.module import LayerContext, LoadContext, Module
from vl_engine.layers.quantization.shards import Projection
from vl_engine.layers.tensors import TensorSpec, TensorSpecs, WeightSource, pad_to_multiple
from vl_kernels import LoraRows, LoraStack
from vl_kernels.quantized import Fp8Layout, Fp8Linear, Fp8Rows

Activations = Tensor | Fp8Rows  # in FP8 only for a layer that has asked for that

_GPU_ALIGNMENT = 64  # of an `aligned` layer's sharded side
_CPU_ALIGNMENT = 8


def aligned_size(size: int) -> int:
    """The sharded side of an `aligned` layer on a GPU."""
    return size + -size % _GPU_ALIGNMENT


class LinearBase(Module):
    """With `aligned`, zeros pad the sharded side: the ViT's MLP width of 3420 would make its products slow."""

    lora: LoraStack  # set by the worker, in the decoder of an engine that serves adapters

    def __init__(self, context: LayerContext, projections: list[Projection], bias: bool, aligned: bool) -> None:
        self.projections, self.method = projections, context.linear_method
        self._has_bias, self._aligned = bias or all(map(self.method.adds_bias, projections)), aligned

    def tensors(self) -> TensorSpecs:
        specs: TensorSpecs = {}
        for each in self.projections:
            specs |= self.method.tensors(each)
            if self._has_bias:
                specs[f"{each.name}.bias"] = TensorSpec((each.outputs,), 0, () if each.shard_dim else each.shards)
        return specs

    def nbytes(self, dtype: torch.dtype) -> int:
        biases = sum(each.local_outputs for each in self.projections) * dtype.itemsize * self._has_bias
        return sum(self.method.nbytes(each, dtype) for each in self.projections) + biases

    def workspace_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        return self.method.workspace_bytes(self.projections, tokens, dtype)

    @property
    def parameters(self) -> int:
        return sum(each.local_outputs * len(each.local_inputs) for each in self.projections)

    def dequantized(self, weights: WeightSource, dtype_of: Callable[[str], torch.dtype]) -> dict[str, Tensor]:
        return {f"{p.name}.weight": self.method.dequantized(p, weights, dtype_of(p.name)) for p in self.projections}

    def load(self, context: LoadContext) -> None:
        multiple = self._multiple(on_gpu=context.copier.device.type == "cuda")
        bias = self._read_bias(context, multiple) if self._has_bias else None
        self._product = self.method.load(self.projections, context.read, bias, multiple, context.kernels, context.dtype)
        self._group, self._add_lora = context.group, context.kernels.add_lora
        self._fp8 = self._product if isinstance(self._product, Fp8Linear) else None

    def fp8_layout(self, x: Tensor, adapters: LoraRows | None) -> Fp8Layout | None:
        """Set if it would round an input of these rows to FP8. An adapter needs them as they are."""
        return self._fp8.layout(len(x)) if self._fp8 and not adapters else None

    def lora_layout(self, on_gpu: bool) -> LoraLayout:
        first, multiple = self.projections[0], self._multiple(on_gpu)
        inputs, widths = len(first.local_inputs), [each.local_outputs for each in self.projections]
        if first.shard_dim:
            return LoraLayout(self.projections, inputs + -inputs % multiple, widths)
        return LoraLayout(self.projections, inputs, [width + -width % multiple for width in widths])

    def with_factors(self, a: Tensor, b: Tensor) -> Self:
        """A layer with the same weights, which adds x @ a.T @ b for every row."""
        layer, product = copy.copy(self), self._product
        layer._fp8 = None
        layer._product = lambda x: product(x).addmm_(x @ a.T, b)
        return layer

    def _multiply(self, x: Activations, adapters: LoraRows | None) -> Tensor:
        if isinstance(x, Fp8Rows):
            assert self._fp8
            return self._fp8.multiply(x)
        y = self._product(x)
        if adapters:
            self._add_lora(y := y.contiguous(), x.contiguous(), self.lora, adapters)
        return y

    def _multiple(self, on_gpu: bool) -> int:
        return 1 if not self._aligned else _GPU_ALIGNMENT if on_gpu else _CPU_ALIGNMENT

    def _read_bias(self, context: LoadContext, multiple: int) -> Tensor | None:
        return torch.cat([pad_to_multiple(context.read(f"{each.name}.bias"), 0, multiple) for each in self.projections])


def linear_layers(module: Module) -> list[LinearBase]:
    return [each for each in module.modules() if isinstance(each, LinearBase)]


class ColumnParallelLinear(LinearBase):
    """Each rank computes some of the outputs. Several projections of one input are fused into one product."""

    def __init__(
        self,
        context: LayerContext,
        inputs: int,
        outputs: Mapping[str, tuple[int, tuple[range, ...]]],  # by name: all the outputs, and this rank's
        *,
        bias: bool,
        aligned: bool = False,
    ) -> None:
        projections = [Projection(name, size, inputs, 0, shards) for name, (size, shards) in outputs.items()]
        super().__init__(context, projections, bias, aligned)

    def __call__(self, x: Activations, adapters: LoraRows | None = None) -> Tensor:
        return self._multiply(x, adapters)


class RowParallelLinear(LinearBase):
    """Each rank has some of the inputs, from a column-parallel layer, and all ranks get the whole result."""

    def __init__(
        self,
        context: LayerContext,
        name: str,
        inputs: int,
        outputs: int,
        shard: range,
        *,
        bias: bool,
        aligned: bool = False,
    ) -> None:
        super().__init__(context, [Projection(name, outputs, inputs, 1, (shard,))], bias, aligned)

    def __call__(self, x: Activations, adapters: LoraRows | None = None) -> Tensor:
        return self._group.all_reduce(self._multiply(x, adapters))

    def partial_sum(self, x: Activations, adapters: LoraRows | None = None) -> Tensor:
        """This rank's part, for a caller that has an all-reduce of its own."""
        return self._multiply(x, adapters)

    def all_reduce_widths(self) -> list[int]:
        return [self.projections[0].outputs]

    def _read_bias(self, context: LoadContext, multiple: int) -> Tensor | None:
        """Rank 0 alone adds it, so that the sum has it once."""
        bias = super()._read_bias(context, 1)
        return bias if context.group.tp.rank == 0 else None
