"""Lays a matrix out for the product in jit/linear.py: in panels of PANEL outputs, and within a panel input by input."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from vl_kernels.cpu import huge_pages
from vl_kernels.cpu.host import LANES, PANEL, VECTORS
from vl_kernels.quantized import QuantizedMatrix, pack_nibbles

_SLICE = 2**20  # weights that are compared at once


@dataclass(frozen=True)
class PackedMatrix:
    stored_as: str  # a floating-point type, or a kind of quantised weight
    inputs: int  # with any padding
    group_size: int | None
    weights: Tensor  # [panels, ...]
    groups: Tensor  # uint8 [panels, groups, 5 * PANEL]: the outputs' float32 scales, then their zero points


def pack_dense(weight: Tensor) -> PackedMatrix:
    """In 16 bits, if one of those types holds every weight exactly, as it does those of a checkpoint stored in it."""
    inputs = weight.shape[1]
    dtype = next((each for each in (torch.bfloat16, torch.float16) if _holds(each, weight)), torch.float32)
    panels = _panels(_in_whole_panels(weight))
    if dtype == torch.bfloat16:  # outputs j and j + PANEL / 2 are the halves of a word, which a shift and a mask widen
        panels = panels.unflatten(2, (2, -1)).transpose(2, 3)
    weights = huge_pages.for_weights(panels.shape, dtype).copy_(panels)
    return PackedMatrix(str(dtype).removeprefix("torch."), inputs, None, weights, torch.empty(0, dtype=torch.uint8))


def pack_pairs(weight: Tensor) -> PackedMatrix:
    """Each two inputs of a bfloat16 matrix count as one."""
    panels = _panels(as_pairs(_in_whole_panels(weight)))
    weights = huge_pages.for_weights(panels.shape, panels.dtype).copy_(panels)
    return PackedMatrix("pairs", panels.shape[1], None, weights, torch.empty(0, dtype=torch.uint8))


def as_pairs(matrix: Tensor) -> Tensor:
    """bfloat16 [rows, n] -> the same bits as float32 [rows, n / 2], after a zero if n is odd."""
    if matrix.shape[1] % 2 or matrix.storage_offset() % 2:
        matrix = F.pad(matrix, (0, matrix.shape[1] % 2))
    return matrix.reshape(-1).contiguous().view(torch.float32).view(len(matrix), matrix.shape[1] // 2)


def widened(dense: PackedMatrix) -> PackedMatrix:
    """The same weights in float32."""
    panels = dense.weights.transpose(2, 3).flatten(2) if dense.stored_as == "bfloat16" else dense.weights
    return replace(dense, stored_as="float32", weights=panels.float().contiguous())


def pack_quantized(matrix: QuantizedMatrix) -> PackedMatrix:
    kind, step = matrix.format.kind, 8 // VECTORS if matrix.format.bits == 4 else 1
    matrix = matrix.padded(PANEL, step)
    inputs, codes = matrix.codes.shape[1], _panels(matrix.codes)
    if kind == "int4":  # a lane's word has the codes of `step` inputs, each for that lane of all the vectors
        nibbles = codes.unflatten(2, (VECTORS // 2, 2, LANES)).unflatten(1, (-1, step)).permute(4, 0, 1, 5, 2, 3)
        codes = pack_nibbles(*nibbles)
    scales = _panels(matrix.scales).clone(memory_format=torch.contiguous_format).view(torch.uint8)
    groups = torch.cat([scales, _panels(matrix.zeros)], dim=2)
    codes, groups = (huge_pages.for_weights(each.shape, torch.uint8).copy_(each) for each in (codes, groups))
    return PackedMatrix(kind, inputs, matrix.format.group_size, codes, groups)


def _in_whole_panels(weight: Tensor) -> Tensor:
    """`F.pad` would copy a weight that needs no padding."""
    return F.pad(weight, (0, 0, 0, missing)) if (missing := -len(weight) % PANEL) else weight


def _panels(matrix: Tensor) -> Tensor:
    """[outputs, n] -> [panels, n, PANEL]"""
    return matrix.unflatten(0, (-1, PANEL)).transpose(1, 2)


def _holds(dtype: torch.dtype, weight: Tensor) -> bool:
    parts = weight.split(max(_SLICE // weight.shape[1], 1))
    return all(torch.equal(part.to(dtype).float(), part) for part in parts)
