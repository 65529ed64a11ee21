"""Tiles: tuples of vectors that stay in registers. Each operation is written out for every row."""

from typing import Any

from numba import types
from numba.core import cgutils

from vl_kernels.cpu.host import LANES, PANEL, TILE_ROWS
from vl_kernels.cpu.jit.compiler import inline
from vl_kernels.cpu.jit.vectors import (
    Vector,
    emit_fma,
    emit_load,
    emit_pair_products,
    emit_shuffle,
    emit_splat,
    emit_store,
    primitive,
)

_ROW = Vector(types.float32, PANEL)


def _row_pointers(builder: Any, pointer: Any, stride: Any, rows: int) -> list[Any]:
    return [builder.gep(pointer, [builder.mul(stride, stride.type(row))]) for row in range(rows)]


@primitive
def zeros(typing: Any, rows: Any) -> Any:
    tile = types.UniTuple(_ROW, rows.literal_value)
    return tile(rows), lambda context, *_: context.get_constant_null(tile)


@primitive
def load_like(typing: Any, tile: Any, pointer: Any, stride: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers = _row_pointers(builder, arguments[1], arguments[2], tile.count)
        return cgutils.pack_array(builder, [emit_load(builder, each, _ROW.llvm) for each in pointers])

    return tile(tile, pointer, types.int64), emit


@primitive
def store_tile(typing: Any, pointer: Any, stride: Any, tile: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for row, target in enumerate(_row_pointers(builder, arguments[0], arguments[1], tile.count)):
            emit_store(builder, target, builder.extract_value(arguments[2], row))

    return types.void(pointer, types.int64, tile), emit


def _outer_product(multiply_add: Any) -> Any:
    def add(typing: Any, tile: Any, factors: Any, stride: Any, vector: Any) -> Any:
        """tile[row] + factors[row * stride] * vector"""

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            sums, pointer, stride, terms = arguments
            rows = []
            for row, each in enumerate(_row_pointers(builder, pointer, stride, tile.count)):
                factor = emit_splat(builder, builder.load(each), PANEL)
                rows.append(multiply_add(builder, factor, terms, builder.extract_value(sums, row)))
            return cgutils.pack_array(builder, rows)

        return tile(tile, factors, types.int64, vector), emit

    return primitive(add)


add_outer, add_outer_pairs = _outer_product(emit_fma), _outer_product(emit_pair_products)


@primitive
def add_scaled(typing: Any, pointer: Any, stride: Any, tile: Any, vector: Any) -> Any:
    """Adds tile[row] * vector to each row in memory."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for row, target in enumerate(_row_pointers(builder, arguments[0], arguments[1], tile.count)):
            terms = builder.extract_value(arguments[2], row)
            emit_store(builder, target, emit_fma(builder, terms, arguments[3], emit_load(builder, target, _ROW.llvm)))

    return types.void(pointer, types.int64, tile, vector), emit


@primitive
def scale_columns(typing: Any, tile: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows = cgutils.unpack_tuple(builder, arguments[0])
        return cgutils.pack_array(builder, [builder.fmul(row, arguments[1]) for row in rows])

    return tile(tile, vector), emit


@primitive
def transpose(typing: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> Any:
    """Copies a square of LANES x LANES floats. Each round swaps one bit of a row's index with that bit of a lane's."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (target, target_stride, source, source_stride), vector = arguments, Vector(types.float32, LANES).llvm
        rows = [emit_load(builder, each, vector) for each in _row_pointers(builder, source, source_stride, LANES)]
        for bit in (1 << power for power in range(LANES.bit_length() - 1)):
            low = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
            high = [LANES + lane if lane & bit else lane + bit for lane in range(LANES)]
            rows = [
                emit_shuffle(builder, rows[row & ~bit], rows[row | bit], high if row & bit else low)
                for row in range(LANES)
            ]
        for pointer, row in zip(_row_pointers(builder, target, target_stride, LANES), rows, strict=True):
            emit_store(builder, pointer, row)

    return types.void(target, types.int64, source, types.int64), emit


def for_any_rows(body: Any) -> Any:
    """From `body(tile of zeros, arguments)`, makes `f(rows, arguments)`, which has a copy of it for each height."""
    assert TILE_ROWS == 6

    @inline
    def dispatch(rows: int, arguments: Any) -> None:
        if rows == 6:
            body(zeros(6), arguments)
        elif rows == 5:
            body(zeros(5), arguments)
        elif rows == 4:
            body(zeros(4), arguments)
        elif rows == 3:
            body(zeros(3), arguments)
        elif rows == 2:
            body(zeros(2), arguments)
        else:
            body(zeros(1), arguments)

    return dispatch
