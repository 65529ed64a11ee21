"""Linear layers of a quantised checkpoint, in which each module may be stored in any of its schemes, or unquantised."""

import dataclasses
import pkgutil
from collections.abc import Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from vl_engine.layers.quantization.layouts import StoredLayout
from vl_engine.layers.quantization.method import LinearMethod, ReadTensor
from vl_engine.layers.quantization.schemes import Quantization
from vl_engine.layers.quantization.shards import MatrixShard, Projection, arranged
from vl_engine.layers.tensors import StoredTensor, TensorSpecs
from vl_kernels import Kernels, Linear, QuantizedMatrix, WeightFormat
from vl_kernels.shapes import GROUP_MULTIPLE, quantized_workspace_bytes

_layout_class = cache(pkgutil.resolve_name)


class QuantizedLinearMethod(LinearMethod):
    """Weights stay packed. They are dequantised as they load only for a set of kernels that cannot read them so.

    Without `stored` tensors, it assumes the largest scheme.
    """

    def __init__(
        self, quantization: Quantization, stored: Mapping[str, StoredTensor] | None, packed: bool = True
    ) -> None:
        super().__init__(stored)
        self._quantization, self._packed = quantization, packed
        self.reorders_inputs = any(
            each.act_order or (each.format.group_size or 0) % GROUP_MULTIPLE for each in quantization.schemes
        )
        self.input_multiple = quantization.input_multiple if packed else 1
        self._layout = cache(self._find_layout)

    def with_stored(self, stored: Mapping[str, StoredTensor]) -> LinearMethod:
        return QuantizedLinearMethod(self._quantization, stored, self._packed)

    def is_packed(self, projection: Projection) -> bool:
        return self._layout(projection) is not None

    def dequantizing(self) -> LinearMethod:
        if self._quantization.at_load or self.stored is None:
            return LinearMethod()
        return QuantizedLinearMethod(self._quantization, self.stored, packed=False)

    def tensors(self, projection: Projection) -> TensorSpecs:
        layout = self._layout(projection)
        return layout.tensors() if layout else super().tensors(projection)

    def adds_bias(self, projection: Projection) -> bool:
        layout = self._layout(projection)
        return bool(layout and layout.may_add_bias and layout.stored("bias"))

    def nbytes(self, projection: Projection, dtype: torch.dtype) -> int:
        if not (self._packed and (layout := self._layout(projection))):
            return super().nbytes(projection, dtype)
        weight_format, columns = arranged(layout.scheme.format, projection, layout.scheme.act_order)
        return weight_format.packed_bytes(projection.local_outputs, columns)

    def packed_formats(self, projection: Projection) -> set[WeightFormat]:
        schemes = self._quantization.schemes if self._packed else ()
        return {arranged(scheme.format, projection, scheme.act_order)[0] for scheme in schemes}

    def workspace_bytes(self, projections: Sequence[Projection], tokens: int, dtype: torch.dtype) -> int:
        if not self._packed:
            return 0
        columns = max(arranged(each.format, projections[0], each.act_order)[1] for each in self._quantization.schemes)
        outputs = sum(each.local_outputs for each in projections)
        return quantized_workspace_bytes(outputs, columns, tokens, dtype.itemsize)

    def read_dense(self, projection: Projection, read: ReadTensor, dtype: torch.dtype) -> Tensor:
        if layout := self._layout(projection):
            return layout.read(read).dequantized().to(dtype).contiguous()
        return super().read_dense(projection, read, dtype)

    def read_packed(self, projection: Projection, read: ReadTensor) -> MatrixShard | None:
        layout = self._layout(projection)
        return layout.read(read) if layout else None

    def load(
        self,
        projections: Sequence[Projection],
        read: ReadTensor,
        bias: Tensor | None,
        multiple: int,
        kernels: Kernels,
        dtype: torch.dtype,
    ) -> Linear:
        layouts = [self._layout(each) for each in projections]
        if not ((self._packed or kernels.prefers_packed) and kernels.prepare_quantized and any(layouts)):
            return super().load(projections, read, bias, multiple, kernels, dtype)
        shards = [_padded(layout.read(read), layout.projection, multiple) if layout else None for layout in layouts]
        first = shards[0]
        if first and all(each and each.stacks_with(first) for each in shards):
            stacked = dataclasses.replace(
                first, matrix=QuantizedMatrix.stacked([each.matrix for each in shards if each])
            )
            del shards, first  # so that packing does not add to them
            return _packed_product(stacked, bias, kernels)

        sizes = [each.local_outputs + -each.local_outputs % multiple for each in projections]
        biases = [None] * len(sizes) if bias is None else [part.clone() for part in bias.split(sizes)]
        products = [
            _packed_product(shard, own, kernels) if shard else self.load([each], read, own, multiple, kernels, dtype)
            for each, shard, own in zip(projections, shards, biases, strict=True)
        ]
        return lambda x: torch.cat([product(x) for product in products], dim=1)

    def _find_layout(self, projection: Projection) -> StoredLayout | None:
        quantization = self._quantization
        layouts = [_layout_class(scheme.layout)(scheme, projection, self.stored) for scheme in quantization.schemes]
        if self.stored is not None:
            present = [layout for layout in layouts if layout.is_present()]
            # If none fits, the check of names and shapes says what is wrong with the first.
            candidates = [layout for layout in present if layout.fits()] or present
        else:
            layouts.sort(key=lambda each: -each.scheme.format.packed_bytes(projection.outputs, projection.inputs))
            dividing = [layout for layout in layouts if layout.groups_divide]
            if quantization.modules is None:
                candidates = dividing
            else:
                names = {projection.name, projection.name.rpartition(".")[0]}  # fused experts are one module
                candidates = (dividing or layouts) if names & quantization.modules else []
        if not candidates:
            return None
        candidates[0].check_groups()
        return candidates[0]


def _padded(shard: MatrixShard, projection: Projection, multiple: int) -> MatrixShard:
    if not projection.shard_dim:
        return dataclasses.replace(shard, matrix=shard.matrix.padded(output_multiple=multiple))
    if shard.order is None:  # otherwise the gather leaves the padding behind
        return dataclasses.replace(shard, matrix=shard.matrix.padded(input_multiple=multiple))
    return shard


def _packed_product(shard: MatrixShard, bias: Tensor | None, kernels: Kernels) -> Linear:
    product = kernels.prepare_quantized[shard.matrix.format.kind](shard.matrix, bias)
    if shard.order is None:
        return product
    order = torch.as_tensor(shard.order, device=shard.matrix.codes.device)
    return lambda x: product(x.index_select(1, order))
