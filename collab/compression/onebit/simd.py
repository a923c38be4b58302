"""Operations on eight values at once, for Numba: one byte of signs.

They are portable LLVM vector instructions. LLVM does not find them by itself in a loop that
packs bits, and it may not reorder a sum to vectorise it. Nothing here checks bounds. Arrays are
contiguous and hold float32, or bfloat16 as uint16, or float16 as int16, which Numba lacks.
"""

import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_INTS = ir.VectorType(ir.IntType(32), 8)
_FLOATS, _DOUBLES = ir.VectorType(ir.FloatType(), 8), ir.VectorType(ir.DoubleType(), 8)


class Lanes(types.Type):
    def __init__(self, element: str) -> None:
        super().__init__(f"{element}x8")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, _FLOATS if kind.name == "float32x8" else _DOUBLES)


floats, doubles = Lanes("float32"), Lanes("float64")


class _Array:
    """An array argument while code is being generated."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self.builder, self.dtype = builder, kind.dtype
        self.element = context.get_data_type(kind.dtype)
        self.data = context.make_array(kind)(context, builder, value).data

    def at(self, index: Any, kind: Any) -> Any:
        return self.builder.bitcast(self.builder.gep(self.data, [index]), kind.as_pointer())


def _operation(result: Any, *wanted: Any) -> Callable[[Callable], Any]:
    """Make an intrinsic of `emit(builder, *arguments)`. A wanted type of None is any array."""

    def define(emit: Callable) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            arguments = [
                _Array(context, builder, kind, value) if isinstance(kind, types.Array) else value
                for kind, value in zip(signature.args, values, strict=True)
            ]
            value = emit(builder, *arguments)
            return context.get_dummy_value() if value is None else value

        def typed(context: Any, *given: Any) -> Any:
            kinds = [kind or actual for kind, actual in zip(wanted, given, strict=True)]
            return result(*kinds), generate

        typed.__name__ = emit.__name__
        typed.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        return intrinsic(typed)

    return define


def _splat(b: Any, value: Any) -> Any:
    kind = ir.VectorType(value.type, 8)
    single = b.insert_element(kind(None), value, ir.IntType(32)(0))
    return b.shuffle_vector(single, single, _INTS(None))


def _positive(b: Any, values: Any) -> Any:
    return b.fcmp_ordered(">=", values, _FLOATS(None))  # true for -0.0 too


def _sign_bits(b: Any, signs: Any) -> Any:
    """For each zero in a byte, the sign bit of a float32. A table is the quickest way there."""
    table = b.module.globals.get("sign_bits")
    if table is None:
        rows = [[0 if byte & 128 >> lane else -(2**31) for lane in range(8)] for byte in range(256)]
        table = cgutils.global_constant(b, "sign_bits", ir.ArrayType(_INTS, 256)(rows))
    return b.load(b.gep(table, [ir.IntType(32)(0), b.zext(signs, ir.IntType(32))]))


def _from_float16(b: Any, halves: Any) -> Any:
    # By hand, as LLVM's conversion needs a library call on processors without F16C.
    bits = b.zext(halves, _INTS)
    size = b.and_(bits, _INTS(0x7FFF))
    special = b.icmp_signed(">=", size, _INTS(0x7C00))
    bias = b.select(special, _INTS(224 << 23), _INTS(112 << 23))
    normal = b.add(b.shl(size, _INTS(13)), bias)
    subnormal = b.bitcast(b.fmul(b.sitofp(size, _FLOATS), _FLOATS(2.0**-24)), _INTS)
    wide = b.select(b.icmp_signed("<", size, _INTS(0x400)), subnormal, normal)
    return b.bitcast(b.or_(wide, b.shl(b.xor(bits, size), _INTS(16))), _FLOATS)


def _copy(b: Any, to: Any, source: Any, count: Any, array: _Array) -> None:
    # A constant count of 8 compiles to a single vector move.
    cgutils.raw_memcpy(b, to, source, count, array.dtype.bitwidth // 8)


def _store(b: Any, array: _Array, index: Any, values: Any, count: Any, stream: Any) -> None:
    place = array.at(index, values.type)
    with b.if_else(stream) as (past_the_cache, usual):
        with past_the_cache:
            hint = b.module.add_metadata([ir.IntType(32)(1)])
            b.store(values, place, align=16).set_metadata("nontemporal", hint)
        with usual:
            _copy(b, place, cgutils.alloca_once_value(b, values), count, array)


@_operation(floats, None, types.intp, types.intp)
def load(b: Any, array: _Array, index: Any, count: Any) -> Any:
    """`count` elements from `index` on, as float32, followed by zeros."""
    kind = ir.VectorType(array.element, 8)
    slot = cgutils.alloca_once_value(b, kind(None))
    _copy(b, slot, array.at(index, kind), count, array)
    values = b.load(slot)
    if array.dtype == types.uint16:
        return b.bitcast(b.shl(b.zext(values, _INTS), _INTS(16)), _FLOATS)
    return _from_float16(b, values) if array.dtype == types.int16 else values


@_operation(types.none, None, types.intp, floats, types.boolean)
def store(b: Any, array: _Array, index: Any, values: Any, stream: Any) -> None:
    """With `stream`, bypass the cache; the address must then be a multiple of 16."""
    _store(b, array, index, values, index.type(8), stream)


@_operation(types.none, None, types.intp, types.intp, types.uint8, types.uint32, types.boolean)
def store_decoded(
    b: Any, array: _Array, index: Any, count: Any, signs: Any, pattern: Any, stream: Any
) -> None:
    """Write `count` copies of a number given as its bits, negated where `signs` has a zero."""
    width = array.dtype.bitwidth
    values = b.xor(_splat(b, pattern), b.lshr(_sign_bits(b, signs), _INTS(32 - width)))
    _store(b, array, index, b.trunc(values, ir.VectorType(ir.IntType(width), 8)), count, stream)


@_operation(types.none)
def finish_streaming(b: Any) -> None:
    b.fence("seq_cst")


@_operation(types.uint8, floats)
def pack(b: Any, values: Any) -> Any:
    """The signs, with the first value's as the most significant bit."""
    positive = _positive(b, values)
    reverse = _INTS(list(range(7, -1, -1)))
    return b.bitcast(b.shuffle_vector(positive, positive, reverse), ir.IntType(8))


@_operation(floats, types.uint8, types.float32)
def unpack(b: Any, signs: Any, scale: Any) -> Any:
    return b.bitcast(b.xor(b.bitcast(_splat(b, scale), _INTS), _sign_bits(b, signs)), _FLOATS)


@_operation(floats, floats, types.float32)
def error(b: Any, values: Any, scale: Any) -> Any:
    """values - scale * sign(values)"""
    sent = b.select(_positive(b, values), _splat(b, scale), _splat(b, b.fneg(scale)))
    return b.fsub(values, sent)


@_operation(floats, floats, floats)
def add(b: Any, left: Any, right: Any) -> Any:
    return b.fadd(left, right)


@_operation(floats, floats, types.intp)
def first(b: Any, values: Any, count: Any) -> Any:
    """The first `count` values, followed by zeros."""
    count = _splat(b, b.trunc(count, ir.IntType(32)))
    return b.select(b.icmp_signed("<", _INTS(list(range(8))), count), values, _FLOATS(None))


@_operation(doubles)
def no_sums(b: Any) -> Any:
    return _DOUBLES(None)


@_operation(doubles, doubles, floats)
def add_squares(b: Any, sums: Any, values: Any) -> Any:
    wide = b.fpext(values, _DOUBLES)
    # The square of a float32 is exact in float64, so fusing the two steps changes nothing.
    kind = ir.FunctionType(_DOUBLES, [_DOUBLES] * 3)
    multiply_add = cgutils.get_or_insert_function(b.module, kind, "llvm.fmuladd.v8f64")
    return b.call(multiply_add, [wide, wide, sums])


@_operation(doubles, doubles, floats)
def add_magnitudes(b: Any, sums: Any, values: Any) -> Any:
    sizes = b.bitcast(b.and_(b.bitcast(values, _INTS), _INTS(0x7FFFFFFF)), _FLOATS)
    return b.fadd(sums, b.fpext(sizes, _DOUBLES))


@_operation(types.float64, doubles)
def total(b: Any, sums: Any) -> Any:
    lanes = [b.extract_element(sums, ir.IntType(32)(lane)) for lane in range(8)]
    while len(lanes) > 1:
        lanes = [b.fadd(left, right) for left, right in zip(lanes[::2], lanes[1::2], strict=True)]
    return lanes[0]


@_operation(types.uint8, None, types.intp)
def read_byte(b: Any, message: _Array, offset: Any) -> Any:
    return b.load(message.at(offset, ir.IntType(8)))


@_operation(types.none, None, types.intp, types.uint8)
def write_byte(b: Any, message: _Array, offset: Any, value: Any) -> None:
    b.store(value, message.at(offset, ir.IntType(8)))


@_operation(types.float32, None, types.intp)
def read_scale(b: Any, message: _Array, offset: Any) -> Any:
    return b.load(message.at(offset, ir.FloatType()), align=1)


@_operation(types.none, None, types.intp, types.float32)
def write_scale(b: Any, message: _Array, offset: Any, scale: Any) -> None:
    b.store(scale, message.at(offset, ir.FloatType()), align=1)
