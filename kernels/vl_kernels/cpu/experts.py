"""A mixture of experts in float32, which reads each chosen expert once and no other. jit/ has the kernels."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vl_kernels.cpu.host import BLOCK_ROWS, LONGEST_RUN, PANEL
from vl_kernels.cpu.huge_pages import for_result
from vl_kernels.cpu.library import address, kernel
from vl_kernels.cpu.linear import TASKS_PER_THREAD
from vl_kernels.cpu.packing import PackedMatrix, pack_dense, pack_quantized, widened
from vl_kernels.cpu.rows import swiglu
from vl_kernels.experts import Expert, Matrix, Routing, shape_of

_ROUTED_IN_A_TASK = 64  # tokens


def route(logits: Tensor, slots: Tensor | None, chosen: int, held: range) -> Routing:
    logits, (tokens, count) = logits.float(), logits.shape
    assert logits.is_cpu and logits.stride(1) == 1
    experts, weights = logits.new_empty((tokens, chosen), dtype=torch.int32), logits.new_empty((tokens, chosen))
    kernel("experts:route")(
        -(-tokens // _ROUTED_IN_A_TASK),
        *(experts.data_ptr(), weights.data_ptr(), logits.data_ptr(), logits.stride(0)),
        *(tokens, _ROUTED_IN_A_TASK, count, chosen, held.start, len(held)),
    )
    if slots is not None:
        experts.numpy()[slots.numpy() < 0] = -1
    return Routing(experts, weights)


class PackedExperts:
    def __init__(self, experts: Iterable[Expert], count: int) -> None:
        packed = []
        for expert in experts:
            packed.append((_pack(expert.gate_up), _pack(expert.down)))
            self._width, self._inner = shape_of(expert.down)
        self._gate_up, self._down = (_GroupedProduct(each) for each in zip(*packed, strict=True))
        self._count = count

    def __call__(self, x: Tensor, routing: Routing) -> Tensor:
        (tokens, chosen), count = routing.experts.shape, self._count
        pairs = tokens * chosen
        places, sources = np.empty((2, pairs), np.int64)
        blocks, ends = np.empty((count + pairs // BLOCK_ROWS, 3), np.int64), np.zeros(count + 1, np.int64)
        tables = [each.ctypes.data for each in (places, sources, blocks, ends)]
        kernel("experts:sort_pairs")(1, *tables, address(routing.experts, torch.int32), pairs, chosen, count)
        if not ends[count]:
            return x.new_zeros((tokens, self._width))
        blocks = blocks[: ends[count]]
        rows = self._gate_up(x.float().index_select(0, torch.from_numpy(sources[: ends[count - 1]])), blocks)
        rows = self._down(swiglu(rows[:, : 2 * self._inner].contiguous()), blocks)
        out = for_result(rows, tokens, self._width)
        kernel("experts:weighted_sum")(
            tokens, address(out), address(rows), rows.shape[1], tables[0], address(routing.weights), chosen, self._width
        )
        return out.to(x.dtype)


class _GroupedProduct:
    """Multiplies each block of rows by a matrix of its own, in one launch. Zeros pad the outputs to whole panels."""

    def __init__(self, matrices: Sequence[PackedMatrix]) -> None:
        if len({each.stored_as for each in matrices}) > 1:  # a 16-bit type holds only some of them exactly
            matrices = [widened(each) for each in matrices]
        first, self._matrices = matrices[0], matrices
        self._addresses = torch.tensor([(each.weights.data_ptr(), each.groups.data_ptr()) for each in matrices])
        self._inputs, self._panels = first.inputs, len(first.weights)
        self._bias = torch.zeros(self._panels * PANEL, dtype=torch.float32)
        groups = first.group_size or first.inputs, math.gcd(first.group_size or 0, LONGEST_RUN)
        self._constants = self._addresses.data_ptr(), address(self._bias), self._inputs, self._panels, *groups
        self._launch = kernel("linear:grouped_product", first.stored_as)

    def __call__(self, x: Tensor, blocks: np.ndarray) -> Tensor:
        x = F.pad(x, (0, self._inputs - x.shape[1])) if self._inputs > x.shape[1] else x
        y, threads = for_result(x, len(x), self._panels * PANEL), torch.get_num_threads()
        columns = min(-(-TASKS_PER_THREAD * threads // len(blocks)), self._panels)
        self._launch(len(blocks) * columns, address(y), address(x), blocks.ctypes.data, columns, *self._constants)
        return y


def _pack(matrix: Matrix) -> PackedMatrix:
    return pack_dense(matrix.float()) if isinstance(matrix, Tensor) else pack_quantized(matrix)
