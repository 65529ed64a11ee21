"""y = x W^T + bias in float32. Memory bounds it up to a few rows, and arithmetic beyond.

W comes in panels of PANEL outputs, input by input (packing.py), so that a thread reads it as one stream and fetches the
next stretch while it multiplies the present one. Every sum starts at the bias and takes the inputs in order. Quantised
weights are summed less their zero points, over each run of inputs that share a scale, and the scale is applied to that
sum. So a row's result depends neither on the other rows of its batch nor on the instruction set.

The exception is "pairs": each word of x and of W holds two inputs in bfloat16, which one instruction of AVX-512
multiplies and rounds in its own way.
"""

from typing import Any, NamedTuple

from numba import float32, int8, int16, int32, uint8

from vl_kernels.cpu.host import BLOCK_INPUTS, BLOCK_ROWS, LANES, LONGEST_RUN, PANEL, TILE_ROWS, VECTORS
from vl_kernels.cpu.jit.compiler import function, inline
from vl_kernels.cpu.jit.functions import divide_up
from vl_kernels.cpu.jit.tiles import add_outer, add_outer_pairs, add_scaled, for_any_rows, load_like, store_tile
from vl_kernels.cpu.jit.vectors import (
    LINE_BYTES,
    Bytes,
    Floats,
    Longs,
    constant,
    convert,
    fma,
    from_float16,
    join,
    load,
    opaque,
    pointer_to,
    prefetch,
    repeat,
    scratch,
    store,
    view,
)

FETCH_AHEAD = 8192  # bytes, where one tile has all the rows and so reads each weight once
GROUPS_AHEAD = 8
HALF_PANEL = PANEL // 2
GROUP_BYTES = 5 * PANEL  # a float32 scale and a zero point for each output

# In a word of 4-bit codes, each of a row's vectors has its place. A code is not shifted down from there, but put into
# the mantissa of 2^23, and its group's zero point and scale are shifted to match.
_PLACES = [16 ** (lane // LANES) for lane in range(PANEL)]
_TWO_TO_23 = 0x4B000000
_masks, _places = constant([15 * place | _TWO_TO_23 for place in _PLACES], int32), constant(_PLACES, float32)


@inline
def _group(groups: Bytes) -> Any:
    for line in range(0, GROUP_BYTES, LINE_BYTES):
        prefetch(groups + (GROUPS_AHEAD * GROUP_BYTES + line))
    return load(pointer_to(float32, groups), PANEL), convert(float32, load(groups + 4 * PANEL, PANEL))


@inline
def _int4_group(groups: Bytes) -> Any:
    scales, zeros = _group(groups)
    # If LLVM knew the exponent, it would set it after each mask, in an instruction that needs a copy of its operand.
    return scales / _places(), (fma(zeros, _places(), 2.0**23), opaque(_TWO_TO_23))


@inline
def _fp8_group(groups: Bytes) -> Any:
    return _group(groups)[0] * 256.0, 0  # the exponent's bias is 7 in FP8, and 15 in float16


@inline
def _float32(weights: Bytes, index: int, zeros: Any) -> Any:
    return load(pointer_to(float32, weights), PANEL)


@inline
def _bfloat16(weights: Bytes, index: int, zeros: Any) -> Any:
    pairs = load(pointer_to(int32, weights), HALF_PANEL)
    return view(float32, join(pairs << 16, pairs & -0x10000))


@inline
def _float16(weights: Bytes, index: int, zeros: Any) -> Any:
    return from_float16(load(pointer_to(int16, weights), PANEL))


@inline
def _int8(weights: Bytes, index: int, zeros: Any) -> Any:
    return convert(float32, load(weights, PANEL)) - zeros


@inline
def _fp8(weights: Bytes, index: int, zeros: Any) -> Any:
    return from_float16((convert(int16, load(pointer_to(int8, weights), PANEL)) << 7) & -0x4001)


@inline
def _int4(weights: Bytes, index: int, zeros: Any) -> Any:
    words = load(pointer_to(int32, weights), LANES) >> (4 * VECTORS * index) | zeros[1]
    return view(float32, repeat(words, VECTORS) & _masks()) - zeros[0]


class _Storage(NamedTuple):
    bits: int
    read: Any  # (a step's bytes, an input's index in the step, the zero points) -> that input's weights, unscaled
    read_group: Any = None  # (a group's bytes) -> its scales and zero points
    step: int = 1  # inputs that share words
    add_outer: Any = add_outer

    @property
    def step_bytes(self) -> int:
        return self.step * PANEL * self.bits // 8


_STORAGES = {
    "float32": _Storage(32, _float32),
    "bfloat16": _Storage(16, _bfloat16),
    "float16": _Storage(16, _float16),
    "pairs": _Storage(32, _float32, add_outer=add_outer_pairs),
    "int8": _Storage(8, _int8, _group),
    "fp8": _Storage(8, _fp8, _fp8_group),
    "int4": _Storage(4, _int4, _int4_group, 8 // VECTORS),
}


def _tile_product(storage: _Storage) -> Any:
    """Up to TILE_ROWS rows times one panel, over the inputs from `start` to `end`."""
    read, read_group, step, step_bytes = storage.read, storage.read_group, storage.step, storage.step_bytes
    add_outer = storage.add_outer

    @inline
    def add_step(sums: Any, x: Floats, x_stride: int, weights: Bytes, zeros: Any, upcoming: Bytes) -> Any:
        for line in range(0, step_bytes, LINE_BYTES):
            prefetch(upcoming + line)
        sums = add_outer(sums, x, x_stride, read(weights, 0, zeros))
        if step > 1:  # LLVM would not unroll a loop here
            sums = add_outer(sums, x + 1, x_stride, read(weights, 1, zeros))
        if step > 2:
            sums = add_outer(sums, x + 2, x_stride, read(weights, 2, zeros))
            sums = add_outer(sums, x + 3, x_stride, read(weights, 3, zeros))
        return sums

    @inline
    def multiply_dense(sums: Any, arguments: Any) -> None:
        (y, y_stride, initial, initial_stride, x, x_stride), (weights, _, _, _, start, end), upcoming, share = arguments
        sums = load_like(sums, initial, initial_stride)
        for at in range(start, end):
            sums = add_step(sums, x + at, x_stride, weights, 0, upcoming)
            weights, upcoming = weights + step_bytes, upcoming + share
        store_tile(y, y_stride, sums)

    @inline
    def multiply_scaled(empty: Any, arguments: Any) -> None:
        (y, y_stride, initial, initial_stride, x, x_stride), source, upcoming, share = arguments
        weights, groups, group_size, run, start, end = source
        store_tile(y, y_stride, load_like(empty, initial, initial_stride))
        # One row's sums would wait for each other, so it takes two runs at once.
        while len(empty) == 1 and start + 2 * run <= end:
            scales, zeros = read_group(groups + start // group_size * GROUP_BYTES)
            later_scales, later_zeros = read_group(groups + (start + run) // group_size * GROUP_BYTES)
            sums, later, apart = empty, empty, run // step * step_bytes
            for at in range(start, start + run, step):
                sums = add_step(sums, x + at, x_stride, weights, zeros, upcoming)
                later = add_step(later, x + (at + run), x_stride, weights + apart, later_zeros, upcoming + apart)
                weights, upcoming = weights + step_bytes, upcoming + step_bytes
            add_scaled(y, y_stride, sums, scales)
            add_scaled(y, y_stride, later, later_scales)
            start, weights, upcoming = start + 2 * run, weights + apart, upcoming + apart
        while start < end:
            sums, (scales, zeros) = empty, read_group(groups + start // group_size * GROUP_BYTES)
            for at in range(start, min(start + run, end), step):
                sums = add_step(sums, x + at, x_stride, weights, zeros, upcoming)
                weights, upcoming = weights + step_bytes, upcoming + share * step
            add_scaled(y, y_stride, sums, scales)
            start += run

    return for_any_rows(multiply_scaled if read_group else multiply_dense)


def _unpacker(storage: _Storage) -> Any:
    read, read_group, step, step_bytes = storage.read, storage.read_group, storage.step, storage.step_bytes

    @function
    def unpack(floats: Floats, source: Any) -> None:
        weights, groups, group_size, run, start, end = source
        while start < end:
            zeros = read_group(groups + start // group_size * GROUP_BYTES)[1]
            for _ in range(start, min(start + run, end), step):
                for index in range(step):
                    store(floats + index * PANEL, read(weights, index, zeros))
                weights, floats = weights + step_bytes, floats + step * PANEL
            start += run

    return unpack


def product(stored_as: str) -> Any:
    storage = _STORAGES[stored_as]
    multiply, unpack = _tile_product(storage), _unpacker(storage)
    multiply_floats = _tile_product(_Storage(32, _float32, storage.read_group))
    input_bytes, quantized = PANEL * storage.bits // 8, storage.read_group is not None

    def kernel(
        task: int,
        y: Floats,
        x: Floats,
        all_rows: int,
        blocks: int,
        columns: int,
        weights: Bytes,
        groups: Bytes,
        bias: Floats,
        inputs: int,
        panels: int,
        group_size: int,
        run: int,
    ) -> None:
        """One of `blocks` blocks of rows times one of `columns` runs of panels. Fewer rows take more inputs at once."""
        block, column, outputs = task // columns, task % columns, panels * PANEL
        top, first_panel, end_panel = (
            all_rows * block // blocks,
            panels * column // columns,
            panels * (column + 1) // columns,
        )
        rows = all_rows * (block + 1) // blocks - top
        tiles, unpacks = divide_up(rows, TILE_ROWS), quantized and rows > TILE_ROWS
        floats = scratch(BLOCK_INPUTS * PANEL if unpacks else 0)
        most = BLOCK_INPUTS if unpacks else inputs if tiles == 1 else BLOCK_INPUTS * min(BLOCK_ROWS // rows, 2)
        length = divide_up(divide_up(inputs, divide_up(inputs, most)), LONGEST_RUN) * LONGEST_RUN
        panel_bytes, panel_groups = inputs * input_bytes, divide_up(inputs, group_size) * GROUP_BYTES
        for part in range(divide_up(inputs, length)):
            start, end = part * length, min((part + 1) * length, inputs)
            for panel in range(first_panel, end_panel):
                own = weights + (panel * panel_bytes + start * input_bytes)
                source = own, groups + panel * panel_groups, group_size, run, start, end
                # The tiles that share these weights share fetching the next ones.
                upcoming, share = own + panel_bytes, divide_up(input_bytes, tiles)
                if tiles == 1:
                    upcoming = own + (max(2 * run * input_bytes, FETCH_AHEAD) if quantized else FETCH_AHEAD)
                elif panel + 1 == end_panel and end < inputs:
                    upcoming = weights + (first_panel * panel_bytes + end * input_bytes)
                if quantized and unpacks:
                    unpack(floats, source)
                row = top
                for tile in range(tiles):
                    height = rows // tiles + (tile < rows % tiles)
                    sums = y + (row * outputs + panel * PANEL)
                    initial, initial_stride = (sums, outputs) if part else (bias + panel * PANEL, 0)
                    operands = sums, outputs, initial, initial_stride, x + row * inputs, inputs
                    for below in range(height if tiles > 1 else 0):
                        for line in range(PANEL * 4 // LINE_BYTES):
                            prefetch(sums + ((height + below) * outputs + line * (LINE_BYTES // 4)))
                    if quantized and unpacks:
                        unpacked = pointer_to(uint8, floats), source[1], group_size, run, start, end
                        multiply_floats(height, (operands, unpacked, upcoming, share))
                    else:
                        multiply(height, (operands, source, upcoming, share))
                    row, upcoming = row + height, upcoming + share * (end - start)

    return kernel


def grouped_product(stored_as: str) -> Any:
    multiply = function(product(stored_as))

    def kernel(
        task: int,
        y: Floats,
        x: Floats,
        blocks: Longs,
        columns: int,
        matrices: Longs,
        bias: Floats,
        inputs: int,
        panels: int,
        group_size: int,
        run: int,
    ) -> None:
        """A block of rows, (matrix, first row, rows), times one of `columns` runs of that matrix's panels.

        `matrices` has the addresses of each one's weights and groups.
        """
        block = blocks + 3 * (task // columns)
        weights, groups = pointer_to(uint8, matrices[2 * block[0]]), pointer_to(uint8, matrices[2 * block[0] + 1])
        y, x = y + block[1] * panels * PANEL, x + block[1] * inputs
        multiply(task % columns, y, x, block[2], 1, columns, weights, groups, bias, inputs, panels, group_size, run)

    return kernel
