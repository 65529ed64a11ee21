"""Vectors and pointer arithmetic for Numba, in LLVM's portable instructions.

A vector has any fixed length, and LLVM spreads it over as many registers as that takes. Operators work lane by lane,
and take a scalar for either operand. Nothing is reordered or fused, so a result's bits follow from the source alone.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Floats: TypeAlias = types.CPointer(types.float32)  # type: ignore[valid-type]
Ints: TypeAlias = types.CPointer(types.int32)  # type: ignore[valid-type]
Longs: TypeAlias = types.CPointer(types.int64)  # type: ignore[valid-type]
Bytes: TypeAlias = types.CPointer(types.uint8)  # type: ignore[valid-type]
# To float32 or bfloat16, whichever the kernel is compiled for. `load_first` and `store_first` convert.
Activations: TypeAlias = types.CPointer(types.undefined)  # type: ignore[valid-type]

bfloat16 = types.uint16  # Numba has no such type

LINE_BYTES = 64  # of a cache line
_INT = ir.IntType(32)
primitive: Callable[[Callable[..., Any]], Any] = intrinsic(prefer_literal=True)


class Vector(types.Type):
    def __init__(self, dtype: Any, length: int) -> None:
        self.dtype, self.length = dtype, length
        super().__init__(f"Vector({dtype}, {length})")

    @property
    def is_float(self) -> bool:
        return isinstance(self.dtype, types.Float)

    @property
    def llvm(self) -> ir.VectorType:
        return ir.VectorType(ir.FloatType() if self.is_float else ir.IntType(self.dtype.bitwidth), self.length)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


# These emit instructions, for the primitives here and in tiles.py.


def emit_shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(lanes))(list(lanes)))


def emit_splat(builder: Any, scalar: Any, length: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, _INT(0))
    return emit_shuffle(builder, single, single, [0] * length)


def emit_load(builder: Any, pointer: Any, vector: ir.VectorType) -> Any:
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)


def emit_pair_products(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """As `emit_fma`, where each lane of a and b holds two bfloat16 and both products are added. Needs AVX-512 BF16."""
    words, parts = ir.VectorType(_INT, 16), []
    for start in range(0, c.type.count, words.count):
        x, y, sums = (emit_shuffle(builder, each, each, range(start, start + words.count)) for each in (a, b, c))
        pairs = builder.bitcast(x, words), builder.bitcast(y, words)
        parts.append(_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *pairs))
    while len(parts) > 1:
        lanes = range(2 * parts[0].type.count)
        parts = [emit_shuffle(builder, *halves, lanes) for halves in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _from_bfloat16(builder: Any, halves: Any) -> Any:
    words = ir.VectorType(_INT, halves.type.count)
    bits = builder.shl(builder.zext(halves, words), words(16))
    return builder.bitcast(bits, ir.VectorType(ir.FloatType(), words.count))


def _to_bfloat16(builder: Any, floats: Any) -> Any:
    """To the nearest, and a tie to the even one. A NaN stays one."""
    words = ir.VectorType(_INT, floats.type.count)
    bits = builder.bitcast(floats, words)
    odd = builder.and_(builder.lshr(bits, words(16)), words(1))
    rounded = builder.lshr(builder.add(builder.add(bits, words(0x7FFF)), odd), words(16))
    rounded = builder.select(builder.fcmp_ordered("ord", floats, floats), rounded, words(0x7FC0))
    return builder.trunc(rounded, ir.VectorType(ir.IntType(16), words.count))


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _operands(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> list[Any]:
    """Scalars become vectors of the result's type."""
    vector = signature.return_type
    return [
        value
        if isinstance(kind, Vector)
        else emit_splat(builder, context.cast(builder, value, kind, vector.dtype), vector.length)
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


def _vector_among(*kinds: Any) -> Vector | None:
    return next((each for each in kinds if isinstance(each, Vector)), None)


def _first_lanes(builder: Any, count: Any, length: int) -> Any:
    lanes = ir.VectorType(_INT, length)(list(range(length)))
    return builder.icmp_signed("<", lanes, emit_splat(builder, builder.trunc(count, _INT), length))


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _define_operator(name: str, for_floats: str | None, for_integers: str | None) -> None:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        instruction = for_floats if signature.return_type.is_float else for_integers
        return getattr(builder, str(instruction))(*_operands(context, builder, signature, arguments))

    for each in getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__"):
        type_callable(each)(lambda context: lambda a, b: _vector_among(a, b))
        for operands in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
            lower_builtin(each, *operands)(lower)


_define_operator("add", "fadd", "add")
_define_operator("sub", "fsub", "sub")
_define_operator("mul", "fmul", "mul")
_define_operator("truediv", "fdiv", None)
_define_operator("and", None, "and_")
_define_operator("or", None, "or_")
_define_operator("lshift", None, "shl")
_define_operator("rshift", None, "lshr")


@type_callable(operator.add)
@type_callable(operator.iadd)
def _type_offset(context: Any) -> Any:
    return lambda a, b: a if isinstance(a, types.CPointer) and isinstance(b, types.Integer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
@lower_builtin(operator.iadd, types.CPointer, types.Integer)
def _offset(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.gep(arguments[0], [context.cast(builder, arguments[1], signature.args[1], types.int64)])


@primitive
def pointer_to(typing: Any, dtype: Any, place: Any) -> Any:
    """From another pointer, or from an address."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        cast = builder.inttoptr if isinstance(place, types.Integer) else builder.bitcast
        return cast(arguments[1], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.instance_type)(dtype, place), emit


@primitive
def address_of(typing: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, _, values: builder.ptrtoint(values[0], ir.IntType(64))


@primitive
def opaque(typing: Any, value: Any) -> Any:
    """The same integer, whose value the optimiser no longer knows."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.asm(ir.FunctionType(_INT, [_INT]), "", "=r,0", arguments, side_effect=False)

    return types.int32(types.int32), emit


@primitive
def scratch(typing: Any, count: Any) -> Any:
    """Floats on the thread's stack, until the calling function returns. Not for use in a loop."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        floats = builder.alloca(ir.FloatType(), arguments[0])
        floats.align = LINE_BYTES
        return floats

    return Floats(types.int64), emit


@primitive
def prefetch(typing: Any, pointer: Any) -> Any:
    """Into the second-level cache. The address need not be valid."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        line = builder.bitcast(arguments[0], cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _INT(0), _INT(2), _INT(1))

    return types.void(pointer), emit


@primitive
def splat(typing: Any, value: Any, length: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_splat(builder, arguments[0], length.literal_value)

    return Vector(types.float32, length.literal_value)(types.float32, length), emit


@primitive
def load(typing: Any, pointer: Any, length: Any) -> Any:
    vector = Vector(pointer.dtype, length.literal_value)
    return vector(pointer, length), lambda context, builder, _, values: emit_load(builder, values[0], vector.llvm)


@primitive
def store(typing: Any, pointer: Any, vector: Any) -> Any:
    return types.void(pointer, vector), lambda context, builder, _, values: emit_store(builder, *values)


@primitive
def load_first(typing: Any, pointer: Any, count: Any, length: Any) -> Any:
    """Reads no more than `count` lanes, and gives zeros for the others. bfloat16 becomes float32."""
    vector, widens = Vector(pointer.dtype, length.literal_value), pointer.dtype == bfloat16

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, count, _ = arguments
        result = cgutils.alloca_once(builder, vector.llvm)
        with builder.if_else(builder.icmp_signed(">=", count, count.type(vector.length)), likely=True) as (whole, part):
            with whole:
                builder.store(emit_load(builder, source, vector.llvm), result)
            with part:
                name = f"llvm.masked.load.v{vector.length}{vector.llvm.element.intrinsic_name}.p0"
                mask = _first_lanes(builder, count, vector.length)
                builder.store(_call(builder, name, vector.llvm, source, _INT(1), mask, vector.llvm(None)), result)
        return _from_bfloat16(builder, builder.load(result)) if widens else builder.load(result)

    return (Vector(types.float32, vector.length) if widens else vector)(pointer, types.int64, length), emit


@primitive
def store_first(typing: Any, pointer: Any, count: Any, vector: Any) -> Any:
    """Writes no more than `count` lanes, rounded if the pointer is to bfloat16."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, count, value = arguments
        if pointer.dtype == bfloat16:
            value = _to_bfloat16(builder, value)
        with builder.if_else(builder.icmp_signed(">=", count, count.type(vector.length)), likely=True) as (whole, part):
            with whole:
                emit_store(builder, target, value)
            with part:
                name = f"llvm.masked.store.v{vector.length}{value.type.element.intrinsic_name}.p0"
                _call(builder, name, ir.VoidType(), value, target, _INT(1), _first_lanes(builder, count, vector.length))

    return types.void(pointer, types.int64, vector), emit


@primitive
def keep_first(typing: Any, vector: Any, count: Any, other: Any) -> Any:
    """The lanes from `count` on become `other`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        mask = _first_lanes(builder, arguments[1], vector.length)
        return builder.select(mask, arguments[0], emit_splat(builder, arguments[2], vector.length))

    return vector(vector, types.int64, vector.dtype), emit


@primitive
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_fma(builder, *_operands(context, builder, signature, arguments))

    vector = _vector_among(a, b, c)
    return vector and (vector(a, b, c), emit)


@primitive
def maximum(typing: Any, a: Any, b: Any) -> Any:
    """b, if either is NaN."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _larger(builder, *_operands(context, builder, signature, arguments))

    vector = _vector_among(a, b)
    return vector and (vector(a, b), emit)


@primitive
def minimum(typing: Any, a: Any, b: Any) -> Any:
    """b, if either is NaN."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first, second = _operands(context, builder, signature, arguments)
        return builder.select(builder.fcmp_ordered("<", first, second), first, second)

    vector = _vector_among(a, b)
    return vector and (vector(a, b), emit)


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    def reduce(typing: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            (value,) = arguments
            while half := value.type.count // 2:
                halves = (emit_shuffle(builder, value, value, range(start, start + half)) for start in (0, half))
                value = combine(builder, *halves)
            return builder.extract_element(value, _INT(0))

        return vector.dtype(vector), emit

    return primitive(reduce)


sum_of = _reduction(ir.IRBuilder.fadd)
max_of = _reduction(_larger)


@primitive
def join(typing: Any, first: Any, second: Any) -> Any:
    joined = Vector(first.dtype, 2 * first.length)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_shuffle(builder, arguments[0], arguments[1], range(joined.length))

    return joined(first, second), emit


@primitive
def repeat(typing: Any, vector: Any, times: Any) -> Any:
    lanes = list(range(vector.length)) * times.literal_value

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_shuffle(builder, arguments[0], arguments[0], lanes)

    return Vector(vector.dtype, len(lanes))(vector, times), emit


@primitive
def view(typing: Any, dtype: Any, vector: Any) -> Any:
    """The same bits, as another type of the same size."""
    result = Vector(dtype.instance_type, vector.length)
    return result(dtype, vector), lambda context, builder, _, values: builder.bitcast(values[1], result.llvm)


@primitive
def convert(typing: Any, dtype: Any, vector: Any) -> Any:
    """Integers, as floats or as wider integers."""
    result = Vector(dtype.instance_type, vector.length)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        widen = builder.sext if vector.dtype.signed else builder.zext
        if result.is_float:
            return builder.sitofp(widen(arguments[1], ir.VectorType(_INT, vector.length)), result.llvm)
        return widen(arguments[1], result.llvm)

    return result(dtype, vector), emit


@primitive
def from_float16(typing: Any, bits: Any) -> Any:
    result = Vector(types.float32, bits.length)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fpext(builder.bitcast(arguments[0], ir.VectorType(ir.HalfType(), bits.length)), result.llvm)

    return result(bits), emit


def constant(values: Sequence[float], dtype: Any) -> Any:
    """A function that gives these values as a vector."""
    vector = Vector(dtype, len(values))
    return primitive(lambda typing: (vector(), lambda *_: vector.llvm(list(values))))
