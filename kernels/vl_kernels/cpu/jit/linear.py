"""y = x W^T + bias in float32. Memory bounds it up to a few rows, and arithmetic beyond.

W comes in panels of PANEL outputs, input by input (packing.py), so that a thread reads it as one stream and fetches the
next stretch while it multiplies the present one. Each weight is widened to its float32 value, and every sum
starts at the bias and takes the inputs in order. So a row's result depends neither on the other rows of its batch, nor
on how the weights are stored, nor on the instruction set.
"""

from typing import Any, NamedTuple

from numba import float32, int8, int16, int32, uint8

from vl_kernels.cpu.host import BLOCK_INPUTS, BLOCK_ROWS, LANES, PANEL, TILE_ROWS, VECTORS
from vl_kernels.cpu.jit.compiler import function, inline
from vl_kernels.cpu.jit.functions import divide_up
from vl_kernels.cpu.jit.tiles import add_outer, for_any_rows, load_like, store_tile
from vl_kernels.cpu.jit.vectors import (
    LINE_BYTES,
    Bytes,
    Floats,
    constant,
    convert,
    fma,
    from_float16,
    join,
    load,
    pointer_to,
    prefetch,
    repeat,
    scratch,
    store,
    view,
)

FETCH_AHEAD = 4096  # bytes, where one tile has all the rows and so reads each weight once
GROUPS_AHEAD = 4
CUT = 32  # blocks of inputs begin at its multiples
HALF_PANEL = PANEL // 2
GROUP_BYTES = 5 * PANEL  # a float32 scale and a zero point for each output

# In a word of 4-bit codes, each of a row's vectors has its place. The code is not shifted down from there: its
# group's scale is divided by the place's value.
_PLACES = [16 ** (lane // LANES) for lane in range(PANEL)]
_nibbles, _places = constant([15 * place for place in _PLACES], int32), constant(_PLACES, float32)


@inline
def _no_group(groups: Bytes) -> int:
    return 0


@inline
def _scales(groups: Bytes) -> Any:
    for line in range(0, GROUP_BYTES, LINE_BYTES):
        prefetch(groups + (GROUPS_AHEAD * GROUP_BYTES + line))
    return load(pointer_to(float32, groups), PANEL)


@inline
def _group(groups: Bytes) -> Any:
    return _scales(groups), convert(float32, load(groups + 4 * PANEL, PANEL))


@inline
def _int4_group(groups: Bytes) -> Any:
    scales, zeros = _group(groups)
    return scales / _places(), zeros * scales * -1.0


@inline
def _fp8_group(groups: Bytes) -> Any:
    return _scales(groups) * 256.0  # the exponent's bias is 7 in FP8, and 15 in float16


@inline
def _float32(weights: Bytes, index: int, group: Any) -> Any:
    return load(pointer_to(float32, weights), PANEL)


@inline
def _bfloat16(weights: Bytes, index: int, group: Any) -> Any:
    pairs = load(pointer_to(int32, weights), HALF_PANEL)
    return view(float32, join(pairs << 16, pairs & -0x10000))


@inline
def _float16(weights: Bytes, index: int, group: Any) -> Any:
    return from_float16(load(pointer_to(int16, weights), PANEL))


@inline
def _int8(weights: Bytes, index: int, group: Any) -> Any:
    return (convert(float32, load(weights, PANEL)) - group[1]) * group[0]


@inline
def _fp8(weights: Bytes, index: int, group: Any) -> Any:
    return from_float16((convert(int16, load(pointer_to(int8, weights), PANEL)) << 7) & -0x4001) * group


@inline
def _int4(weights: Bytes, index: int, group: Any) -> Any:
    words = repeat(load(pointer_to(int32, weights), LANES) >> (4 * VECTORS * index), VECTORS)
    return fma(convert(float32, words & _nibbles()), group[0], group[1])


class _Storage(NamedTuple):
    bits: int
    read: Any  # (a step's bytes, an input's index in the step, its group) -> that input's weights
    read_group: Any = _no_group
    step: int = 1  # inputs that share words


_STORAGES = {
    "float32": _Storage(32, _float32),
    "bfloat16": _Storage(16, _bfloat16),
    "float16": _Storage(16, _float16),
    "int8": _Storage(8, _int8, _group),
    "fp8": _Storage(8, _fp8, _fp8_group),
    "int4": _Storage(4, _int4, _int4_group, 8 // VECTORS),
}


def _tile_product(storage: _Storage) -> Any:
    """Up to TILE_ROWS rows times one panel, over the inputs from `start` to `end`."""
    bits, read, read_group, step = storage
    step_bytes = step * PANEL * bits // 8
    lines = -(-step_bytes // LINE_BYTES)

    @inline
    def multiply(sums: Any, arguments: Any) -> None:
        (y, y_stride, initial, initial_stride, x, x_stride), source, upcoming, upcoming_step = arguments
        weights, groups, group_size, start, end = source
        sums = load_like(sums, initial, initial_stride)
        while start < end:
            group, stop = read_group(groups + start // group_size * GROUP_BYTES), end
            if bits < 16:
                stop = min(end, (start // group_size + 1) * group_size)
            while start < stop:
                for line in range(lines):
                    prefetch(upcoming + line * LINE_BYTES)
                sums = add_outer(sums, x + start, x_stride, read(weights, 0, group))
                if step > 1:  # LLVM would not unroll a loop here
                    sums = add_outer(sums, x + (start + 1), x_stride, read(weights, 1, group))
                if step > 2:
                    sums = add_outer(sums, x + (start + 2), x_stride, read(weights, 2, group))
                    sums = add_outer(sums, x + (start + 3), x_stride, read(weights, 3, group))
                start, weights, upcoming = start + step, weights + step_bytes, upcoming + upcoming_step
        store_tile(y, y_stride, sums)

    return for_any_rows(multiply)


def _unpacker(storage: _Storage) -> Any:
    bits, read, read_group, step = storage
    step_bytes = step * PANEL * bits // 8

    @function
    def unpack(floats: Floats, source: Any) -> None:
        weights, groups, group_size, start, end = source
        while start < end:
            group = read_group(groups + start // group_size * GROUP_BYTES)
            stop = min(end, (start // group_size + 1) * group_size)
            while start < stop:
                for index in range(step):
                    store(floats + index * PANEL, read(weights, index, group))
                start, weights, floats = start + step, weights + step_bytes, floats + step * PANEL

    return unpack


def product(stored_as: str) -> Any:
    storage = _STORAGES[stored_as]
    multiply, multiply_floats, unpack = _tile_product(storage), _tile_product(_STORAGES["float32"]), _unpacker(storage)
    input_bytes, step, quantized = PANEL * storage.bits // 8, storage.step, storage.bits < 16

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
        length = divide_up(divide_up(inputs, divide_up(inputs, most)), CUT) * CUT
        panel_bytes, panel_groups = inputs * input_bytes, divide_up(inputs, group_size) * GROUP_BYTES
        for part in range(divide_up(inputs, length)):
            start, end = part * length, min((part + 1) * length, inputs)
            for panel in range(first_panel, end_panel):
                own = weights + (panel * panel_bytes + start * input_bytes)
                source = own, groups + panel * panel_groups, group_size, start, end
                # The tiles that share these weights share fetching the next ones.
                upcoming, share = own + panel_bytes, divide_up(input_bytes, tiles)
                if tiles == 1:
                    upcoming = own + FETCH_AHEAD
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
                        unpacked = pointer_to(uint8, floats), groups, group_size, start, end
                        multiply_floats(height, (operands, unpacked, upcoming, share))
                    else:
                        multiply(height, (operands, source, upcoming, share * step))
                    row, upcoming = row + height, upcoming + share * (end - start)

    return kernel
