"""A rank's part of a quantised matrix, arranged so that the inputs of each group lie together, as the kernels need."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vl_kernels import QuantizedMatrix, WeightFormat
from vl_kernels.shapes import GROUP_MULTIPLE


@dataclass(frozen=True)
class Projection:
    """One linear module of the checkpoint, such as `model.layers.0.self_attn.q_proj`, and this rank's shard of it."""

    name: str
    outputs: int
    inputs: int
    shard_dim: int  # of its [outputs, inputs] matrix
    shards: tuple[range, ...]  # only one, if they are inputs

    @property
    def local_outputs(self) -> int:
        return self.outputs if self.shard_dim else sum(map(len, self.shards))

    @property
    def local_inputs(self) -> range:
        return self.shards[0] if self.shard_dim else range(self.inputs)


@dataclass(frozen=True)
class MatrixShard:
    matrix: QuantizedMatrix
    inputs: int  # of the shard, which a reordered matrix may exceed
    order: np.ndarray | None = None  # the input of each of the matrix's columns, if they are not in order

    def dequantized(self) -> Tensor:
        """float32 [outputs, inputs]"""
        weight = self.matrix.dequantized()
        if self.order is None:
            return weight
        order = torch.as_tensor(self.order, device=weight.device)
        return weight.new_zeros((len(weight), self.inputs)).index_add_(1, order, weight)

    def stacks_with(self, other: "MatrixShard") -> bool:
        if self.order is None or other.order is None:
            return self.order is other.order and self.matrix.format == other.matrix.format
        return np.array_equal(self.order, other.order) and self.matrix.format == other.matrix.format


def take(tensor: Tensor, dim: int, ranges: Sequence[range]) -> Tensor:
    parts = [tensor.narrow(dim, each.start, len(each)) for each in ranges]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def arranged(stored: WeightFormat, projection: Projection, scattered: bool) -> tuple[WeightFormat, int]:
    """The format that the rank's shard gets, and the most columns that it can then have."""
    inputs, size = projection.local_inputs, stored.group_size
    if size is None or (size % GROUP_MULTIPLE == 0 and inputs.start % size == 0 and not scattered):
        return stored, len(inputs)
    if size % GROUP_MULTIPLE == 0 and len(inputs) == projection.inputs:
        return stored, len(inputs) + -len(inputs) % size
    groups = stored.groups(projection.inputs) if scattered else stored.groups(len(inputs)) + 1
    return dataclasses.replace(stored, group_size=GROUP_MULTIPLE), len(inputs) + groups * (GROUP_MULTIPLE - 1)


def cut_groups(
    stored: WeightFormat,
    projection: Projection,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor,
    group_index: np.ndarray | None,
) -> MatrixShard:
    """`codes` has the rank's inputs. `scales` and `zeros` have every group, and `group_index` every input."""
    inputs, size = projection.local_inputs, stored.group_size or projection.inputs
    weight_format, _ = arranged(stored, projection, scattered=group_index is not None)
    if weight_format == stored and group_index is None and (stored.group_size is None or inputs.start % size == 0):
        own = (range(inputs.start // size, -(-inputs.stop // size)),)
        return MatrixShard(QuantizedMatrix(stored, codes, take(scales, 1, own), take(zeros, 1, own)), len(inputs))
    group_of = np.array(inputs) // size if group_index is None else group_index[inputs.start : inputs.stop]
    return _sorted_by_group(weight_format, codes, scales, zeros, group_of)


def _sorted_by_group(
    weight_format: WeightFormat, codes: Tensor, scales: Tensor, zeros: Tensor, group_of: np.ndarray
) -> MatrixShard:
    """Each stored group becomes some whole groups of `weight_format`, which columns of weight 0 fill up."""
    size = weight_format.group_size
    assert size
    by_group, counts = np.argsort(group_of, kind="stable"), np.bincount(group_of)
    padding = -counts % size
    columns = np.arange(len(group_of)) + (np.cumsum(padding) - padding)[group_of[by_group]]
    sources = np.repeat(np.arange(len(counts)), (counts + padding) // size)
    order = np.zeros(len(sources) * size, np.int64)
    order[columns] = by_group

    def on_device(indices: np.ndarray) -> Tensor:
        return torch.as_tensor(indices, device=codes.device)

    scales, zeros = (each.index_select(1, on_device(sources)) for each in (scales, zeros))
    filled = zeros.repeat_interleave(size, dim=1)
    filled.index_copy_(1, on_device(columns), codes.index_select(1, on_device(by_group)))
    return MatrixShard(QuantizedMatrix(weight_format, filled, scales, zeros), len(group_of), order)
