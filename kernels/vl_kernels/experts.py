"""What the kernels of a mixture of experts take: the experts' matrices, and which token goes to which."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor

from vl_kernels.quantized import QuantizedMatrix

Matrix = Tensor | QuantizedMatrix  # [outputs, inputs]


@dataclass(frozen=True)
class Expert:
    """down(silu(gate(x)) * up(x)). All the experts of a layer have the same shapes and formats."""

    gate_up: Matrix  # [2 inner, inputs], the gate's outputs first
    down: Matrix  # [width, inner]


@dataclass(frozen=True)
class Routing:
    """Each token's experts. A token and one of its experts are a pair."""

    experts: Tensor  # int32 [tokens, chosen], counted from the rank's first; -1 for another rank's, and for padding
    weights: Tensor  # float32 [tokens, chosen]


# (logits [T, all the experts] with any token stride, slots: int64 [T] or None, experts for each token, the rank's)
# The weights are the softmax of the largest logits. Of equal logits the first wins. A slot of -1 marks padding.
Route = Callable[[Tensor, Tensor | None, int, range], Routing]
# (x [T, inputs], routing) -> [T, width]: the weighted sum of each token's experts, in float32 and in a fixed order
Experts = Callable[[Tensor, Routing], Tensor]
# (the rank's experts, how many they are). They come one at a time, so that a layer is never held twice.
PrepareExperts = Callable[[Iterable[Expert], int], Experts]


def shape_of(matrix: Matrix) -> tuple[int, int]:
    outputs, inputs = (matrix.codes if isinstance(matrix, QuantizedMatrix) else matrix).shape
    return outputs, inputs


def select_outputs(matrix: Matrix, outputs: Tensor) -> Matrix:
    if isinstance(matrix, Tensor):
        return matrix.index_select(0, outputs)
    parts = matrix.codes, matrix.scales, matrix.zeros
    return QuantizedMatrix(matrix.format, *(each.index_select(0, outputs) for each in parts))
