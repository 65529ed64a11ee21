"""The interface between a linear layer and the format of its weights, and the format of unquantised ones."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from vl_engine.layers.quantization.shards import MatrixShard, Projection
from vl_engine.layers.tensors import StoredTensor, TensorSpec, TensorSpecs, WeightSource, is_reordered, pad_to_multiple
from vl_kernels import Kernels, Linear, WeightFormat

ReadTensor = Callable[[str], Tensor]  # the rank's shard of a declared tensor, on the device


class LinearMethod:
    """Weights in the model's own floating-point type. Biases are the layer's business: no format changes them."""

    input_multiple = 1  # ranks should cut a matrix's inputs at multiples of this
    reorders_inputs = False  # whether even a whole matrix may take its inputs in an order of its own

    def __init__(self, stored: Mapping[str, StoredTensor] | None = None) -> None:
        """`stored` has the checkpoint's tensors. A plan and dummy weights have none."""
        self.stored = stored

    def with_stored(self, stored: Mapping[str, StoredTensor]) -> "LinearMethod":
        return LinearMethod(stored)

    def is_packed(self, projection: Projection) -> bool:
        return False

    def dequantizing(self) -> "LinearMethod":
        """The method for layers that a GPU holds in the model's type, however the checkpoint stores them."""
        return self

    def tensors(self, projection: Projection) -> TensorSpecs:
        """The tensors that hold the projection's matrix, and how each is sharded."""
        shape = projection.outputs, projection.inputs
        return {f"{projection.name}.weight": TensorSpec(shape, projection.shard_dim, projection.shards)}

    def adds_bias(self, projection: Projection) -> bool:
        """Whether the checkpoint has a bias for it even if the model has none."""
        return False

    def nbytes(self, projection: Projection, dtype: torch.dtype) -> int:
        """The rank's matrix on a GPU."""
        return projection.local_outputs * len(projection.local_inputs) * dtype.itemsize

    def packed_formats(self, projection: Projection) -> set[WeightFormat]:
        """Those in which the matrix may stay packed, so that their kernels are tested before it is loaded."""
        return set()

    def workspace_bytes(self, projections: Sequence[Projection], tokens: int, dtype: torch.dtype) -> int:
        """What the product holds on a GPU beside its input and output."""
        return 0

    def read_dense(self, projection: Projection, read: ReadTensor, dtype: torch.dtype) -> Tensor:
        """The rank's matrix, [outputs, inputs]."""
        return read(f"{projection.name}.weight")

    def read_packed(self, projection: Projection, read: ReadTensor) -> MatrixShard | None:
        """The rank's matrix, if it is quantised."""
        return None

    def dequantized(self, projection: Projection, weights: WeightSource, dtype: torch.dtype) -> Tensor:
        """On one rank: the matrix, with its rows in the checkpoint's order."""
        matrix = self.read_dense(projection, partial(weights.read, model_dtype=dtype), dtype)
        if not is_reordered(projection.shards):
            return matrix
        return matrix[torch.tensor([row for shard in projection.shards for row in shard]).argsort()]

    def load(
        self,
        projections: Sequence[Projection],
        read: ReadTensor,
        bias: Tensor | None,
        multiple: int,
        kernels: Kernels,
        dtype: torch.dtype,
    ) -> Linear:
        """Returns the product, [tokens, inputs] -> [tokens, the projections' outputs side by side].

        Zeros pad the sharded side of each projection to a multiple of `multiple`, as they already do the bias.
        """
        weights = [pad_to_multiple(self.read_dense(p, read, dtype), p.shard_dim, multiple) for p in projections]
        return kernels.prepare_linear(torch.cat(weights) if len(weights) > 1 else weights[0], bias)
