"""Matrix products with packed weights, which jit/linear.py computes."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from vl_kernels.cpu.host import BLOCK_ROWS, LONGEST_RUN, PANEL
from vl_kernels.cpu.huge_pages import for_result
from vl_kernels.cpu.library import address, has_feature, kernel
from vl_kernels.cpu.packing import PackedMatrix, as_pairs, pack_dense, pack_pairs, pack_quantized
from vl_kernels.linear import Linear, in_float32
from vl_kernels.quantized import QuantizedMatrix

TASKS_PER_THREAD = 4
TASK_OUTPUTS = 1024  # at most
WORTH_THREADS = 2**16  # multiplications


def prepare_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """The result holds a packed copy of the weight, and not the weight itself."""
    if weight.dtype is not torch.bfloat16 or not has_feature("avx512bf16"):
        return in_float32(_product(pack_dense(weight.float()), weight.shape, bias))
    pairs = pack_pairs(weight)
    product = _product(pairs, (len(weight), pairs.inputs), bias)
    return lambda x: product(as_pairs(x.bfloat16())).to(x.dtype)


def prepare_quantized(matrix: QuantizedMatrix, bias: Tensor | None) -> Linear:
    """It multiplies in float32, whatever the type of its input, and rounds no input to FP8."""
    return in_float32(_product(pack_quantized(matrix), matrix.codes.shape, bias))


def _product(matrix: PackedMatrix, shape: Sequence[int], bias: Tensor | None) -> Linear:
    outputs, inputs = shape
    launch, panels = kernel("linear:product", matrix.stored_as), len(matrix.weights)
    width, more_inputs = panels * PANEL, matrix.inputs - inputs
    padded_bias = torch.zeros(width, dtype=torch.float32)
    if bias is not None:
        padded_bias[:outputs] = bias
    groups = matrix.group_size or matrix.inputs, math.gcd(matrix.group_size or 0, LONGEST_RUN)
    tensors = matrix.weights, matrix.groups, padded_bias
    constants = *(address(each, each.dtype) for each in tensors), matrix.inputs, panels, *groups

    def product(x: Tensor, _held: object = tensors) -> Tensor:
        rows, given = x.shape
        assert given == inputs
        x, y = F.pad(x, (0, more_inputs)) if more_inputs else x.contiguous(), for_result(x, rows, width)
        blocks, columns = _grid(rows, inputs, panels, torch.get_num_threads())
        launch(blocks * columns, y.data_ptr(), address(x), rows, blocks, columns, *constants)
        return y if width == outputs else y[:, :outputs].contiguous()

    return product


@lru_cache(4096)
def _grid(rows: int, inputs: int, panels: int, threads: int) -> tuple[int, int]:
    """How many blocks of rows, and how many runs of panels."""
    blocks = -(-rows // BLOCK_ROWS)
    if rows * inputs * panels * PANEL <= WORTH_THREADS:
        return blocks, 1
    columns = max(-(-TASKS_PER_THREAD * threads // blocks), -(-panels * PANEL // TASK_OUTPUTS))
    return blocks, min(columns + -columns % threads, panels)
