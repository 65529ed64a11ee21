"""A quantised matrix, in the one form that every checkpoint format is read into and that each kernel repacks."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vl_kernels.linear import Linear, in_float32, prepare_linear
from vl_kernels.shapes import WeightFormat

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
FP8_BLOCK = 128  # the inputs that share a scale, where FP8 tensor cores take scales by block


@dataclass(frozen=True)
class QuantizedMatrix:
    """weight[n, k] = (codes[n, k] - zeros[n, g]) * scales[n, g], where input k is in group g = k // group_size.

    The last group may be short. In FP8, a code is the bits of an e4m3 number, and the zeros are 0.
    """

    format: WeightFormat
    codes: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # float32 [outputs, groups]
    zeros: Tensor  # uint8 [outputs, groups]

    @classmethod
    def fp8_of(cls, weight: Tensor) -> "QuantizedMatrix":
        """Rounds to the nearest FP8 number, with a scale for each output."""
        scales = weight.abs().amax(1, keepdim=True).float().div_(FP8_MAX).clamp_(min=torch.finfo(torch.float32).tiny)
        codes = (weight / scales).clamp_(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8)
        return cls(
            WeightFormat("fp8", fp8_activations=True), codes, scales, torch.zeros_like(scales, dtype=torch.uint8)
        )

    @classmethod
    def stacked(cls, parts: Sequence["QuantizedMatrix"]) -> "QuantizedMatrix":
        """The outputs of matrices of one format, side by side."""
        if len(parts) == 1:
            return parts[0]
        return cls(parts[0].format, *map(torch.cat, zip(*((p.codes, p.scales, p.zeros) for p in parts), strict=True)))

    def padded(self, output_multiple: int = 1, input_multiple: int = 1) -> "QuantizedMatrix":
        """The added outputs are 0. The added inputs have arbitrary, finite weights, so they must be given zeros."""
        outputs, inputs = self.codes.shape
        more_outputs, more_inputs = -outputs % output_multiple, -inputs % input_multiple
        if not more_outputs and not more_inputs:
            return self
        more_groups = self.format.groups(inputs + more_inputs) - self.scales.shape[1]
        scales, zeros = (F.pad(each, (0, more_groups, 0, more_outputs)) for each in (self.scales, self.zeros))
        codes = F.pad(self.codes, (0, more_inputs, 0, more_outputs))
        return dataclasses.replace(self, codes=codes, scales=scales, zeros=zeros)

    def dequantized(self) -> Tensor:
        """float32 [outputs, inputs]"""
        inputs, whole = self.codes.shape[1], self.padded(input_multiple=self.format.group_size or 1)
        values = (whole.codes.view(FP8) if self.format.kind == "fp8" else whole.codes).float().contiguous()
        groups = values.view(*whole.scales.shape, -1)
        groups.sub_(whole.zeros.unsqueeze(2)).mul_(whole.scales.unsqueeze(2))
        return values.narrow(1, 0, inputs)


class Fp8Layout(NamedTuple):
    """How a product wants its input in FP8."""

    width: int  # zeros pad the inputs to this
    by_block: bool  # a scale for each FP8_BLOCK inputs of a token; otherwise one for each token


class Fp8Rows(NamedTuple):
    """Activations in FP8. With scales by block, rows of zeros pad them to a multiple of 4, as cuBLAS asks."""

    codes: Tensor  # [rows, width]
    scales: Tensor  # float32 [scales of a row, rows]
    tokens: int
    dtype: torch.dtype  # that they had

    @classmethod
    def empty(cls, like: Tensor, layout: Fp8Layout) -> "Fp8Rows":
        rows, scales = (len(like) + -len(like) % 4, layout.width // FP8_BLOCK) if layout.by_block else (len(like), 1)
        codes = like.new_empty((rows, layout.width), dtype=FP8)
        return cls(codes, like.new_empty((scales, rows), dtype=torch.float32), len(like), like.dtype)

    def dequantized(self) -> Tensor:
        """float32 [rows, width]"""
        return (self.codes.float().unflatten(1, (len(self.scales), -1)) * self.scales.t()[:, :, None]).flatten(1)


class Fp8Linear(ABC):
    """A `Linear` that rounds its input to FP8 if that has many rows. The kernel that makes them may do so instead."""

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def layout(self, tokens: int) -> Fp8Layout | None:
        """None if so few are not rounded."""

    @abstractmethod
    def multiply(self, rows: Fp8Rows) -> Tensor: ...


# (matrix, bias in the model's type) -> the layer
PrepareQuantized = Callable[[QuantizedMatrix, Tensor | None], Linear]


def prepare_dequantized(matrix: QuantizedMatrix, bias: Tensor | None) -> Linear:
    """For a CPU without a kernel for packed weights, where dequantising at every call would take most of a step."""
    return in_float32(prepare_linear(matrix.dequantized(), None if bias is None else bias.float()))


def unpack_nibbles(pairs: Tensor) -> Tensor:
    """uint8 [..., n] -> uint8 [..., 2 n], each byte's low half first."""
    return torch.stack([pairs.bitwise_and(15), pairs.bitwise_right_shift(4)], dim=-1).flatten(-2)


def pack_nibbles(low: Tensor, high: Tensor) -> Tensor:
    return torch.add(low, high, alpha=16)
