"""Operations on a word of 32 values at once, for Numba: two cache lines, and four bytes of signs.

They are portable LLVM vector instructions. LLVM does not find them by itself in a loop that
packs bits, and it may not reorder a sum to vectorise it. Nothing here checks bounds. Arrays are
contiguous and hold float32, or bfloat16 as uint16, or float16 as int16, which Numba lacks. An
integer in an array's place is the address of float32 values.
"""

import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from collab.compression._kernels.cpu import halves

WORD = 32
_AHEAD = 512  # elements; so much work goes into a word that the processor looks too little ahead
_BYTE, _INT, _LONG = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_INTS, _FLOATS = ir.VectorType(_INT, WORD), ir.VectorType(ir.FloatType(), WORD)
_DOUBLES = ir.VectorType(ir.DoubleType(), WORD // 2)  # more would not stay in AVX2's registers


class Lanes(types.Type):
    def __init__(self, element: str) -> None:
        super().__init__(f"{element} lanes")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, _FLOATS if kind == floats else _DOUBLES)


floats, doubles = Lanes("float32"), Lanes("float64")


class _Array:
    """An array argument while code is being generated."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self.builder, self.dtype = builder, getattr(kind, "dtype", types.float32)
        self.element = context.get_data_type(self.dtype)
        if isinstance(kind, types.Array):
            self.data = context.make_array(kind)(context, builder, value).data
        else:
            self.data = builder.inttoptr(value, self.element.as_pointer())

    def at(self, index: Any, kind: Any) -> Any:
        return self.builder.bitcast(self.builder.gep(self.data, [index]), kind.as_pointer())


def _operation(result: Any, *wanted: Any) -> Callable[[Callable], Any]:
    """Make an intrinsic of `emit(builder, *arguments)`. A wanted type of None is any array."""

    def define(emit: Callable) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            arguments = [
                _Array(context, builder, kind, value) if want is None else value
                for want, kind, value in zip(wanted, signature.args, values, strict=True)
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
    single = b.insert_element(ir.VectorType(value.type, WORD)(None), value, _INT(0))
    return b.shuffle_vector(single, single, _INTS(None))


def _lanes(b: Any, values: Any, order: Any) -> Any:
    order = list(order)
    return b.shuffle_vector(values, values, ir.VectorType(_INT, len(order))(order))


def _positive(b: Any, values: Any) -> Any:
    return b.fcmp_ordered(">=", values, _FLOATS(None))  # true for -0.0 too


def _signed(b: Any, positive: Any, scale: Any) -> Any:
    return b.select(positive, _splat(b, scale), _splat(b, b.fneg(scale)))


def _sign_bits(b: Any, byte: Any) -> Any:
    """For each zero in a byte, the sign bit of a float32. A table is the quickest way there."""
    table = b.module.globals.get("sign_bits")
    if table is None:
        rows = [[0 if byte & 128 >> lane else -(2**31) for lane in range(8)] for byte in range(256)]
        kind = ir.ArrayType(ir.VectorType(_INT, 8), 256)
        table = cgutils.global_constant(b, "sign_bits", kind(rows))
    return b.load(b.gep(table, [_INT(0), byte]))


def _widened(b: Any, values: Any) -> list[Any]:
    parts = (range(WORD // 2), range(WORD // 2, WORD))
    return [b.fpext(_lanes(b, values, part), _DOUBLES) for part in parts]


def _copy(b: Any, to: Any, source: Any, count: Any, array: _Array) -> None:
    # A constant count compiles to plain vector moves.
    cgutils.raw_memcpy(b, to, source, count, array.dtype.bitwidth // 8)


@_operation(floats, None, types.intp, types.intp)
def load(b: Any, array: _Array, index: Any, count: Any) -> Any:
    """`count` elements from `index` on, as float32, followed by zeros."""
    kind = ir.VectorType(array.element, WORD)
    slot = cgutils.alloca_once_value(b, kind(None))
    _copy(b, slot, array.at(index, kind), count, array)
    return halves.widen(b, b.load(slot), array.dtype)


@_operation(types.none, None, types.intp, types.intp, floats, types.boolean)
def store(b: Any, array: _Array, index: Any, count: Any, values: Any, stream: Any) -> None:
    """`stream` bypasses the cache, and needs a whole word that begins on a cache line."""
    values = halves.narrow(b, values, array.dtype)
    place = array.at(index, values.type)
    with b.if_else(stream) as (past_the_cache, usual):
        with past_the_cache:
            hint = b.module.add_metadata([_INT(1)])
            b.store(values, place, align=64).set_metadata("nontemporal", hint)
        with usual:
            _copy(b, place, cgutils.alloca_once_value(b, values), count, array)


@_operation(types.none)
def finish_streaming(b: Any) -> None:
    b.fence("seq_cst")


@_operation(types.none, None, types.intp, types.intp, floats)
def write_signs(b: Any, message: _Array, bit: Any, count: Any, values: Any) -> None:
    """A byte holds its first value's sign in its highest bit. A whole word must begin a byte."""
    order = (lane ^ 7 for lane in range(WORD))
    signs = b.bitcast(_lanes(b, _positive(b, values), order), _INT)
    byte, offset = b.lshr(bit, _LONG(3)), b.and_(bit, _LONG(7))
    with b.if_else(b.icmp_signed("==", count, _LONG(WORD))) as (whole, part):
        with whole:
            b.store(signs, message.at(byte, _INT), align=1)
        with part:  # byte by byte, since the next one may be another thread's
            bits = b.shl(b.zext(b.bswap(signs), _LONG), b.sub(_LONG(32), offset))
            mask = b.lshr(b.not_(b.lshr(_LONG(-1), count)), offset)
            touched = b.lshr(b.add(b.add(offset, count), _LONG(7)), _LONG(3))
            with cgutils.for_range(b, touched) as loop:
                place = message.at(b.add(byte, loop.index), _BYTE)
                shift = b.sub(_LONG(56), b.shl(loop.index, _LONG(3)))
                new, own = (b.trunc(b.lshr(each, shift), _BYTE) for each in (bits, mask))
                b.store(b.or_(b.and_(b.load(place), b.not_(own)), b.and_(new, own)), place)


@_operation(floats, None, types.intp, types.float32)
def read_signs(b: Any, message: _Array, bit: Any, scale: Any) -> Any:
    """`scale` with the signs from any bit on. It reads five bytes: a scale follows the last."""
    byte, offset = b.lshr(bit, _LONG(3)), b.trunc(b.and_(bit, _LONG(7)), _INT)
    four = b.bswap(b.load(message.at(byte, _INT), align=1))
    fifth = b.zext(b.load(message.at(b.add(byte, _LONG(4)), _BYTE)), _INT)
    signs = b.or_(b.shl(four, offset), b.lshr(fifth, b.sub(_INT(8), offset)))
    parts = [_sign_bits(b, b.and_(b.lshr(signs, _INT(by)), _INT(255))) for by in (24, 16, 8, 0)]
    while len(parts) > 1:
        order = ir.VectorType(_INT, both := 2 * parts[0].type.count)(list(range(both)))
        parts = [b.shuffle_vector(*parts[at : at + 2], order) for at in range(0, len(parts), 2)]
    return b.bitcast(b.xor(b.bitcast(_splat(b, scale), _INTS), parts[0]), _FLOATS)


@_operation(types.none, None, types.intp)
def prefetch(b: Any, array: _Array, index: Any) -> None:
    """Ask for a word that a loop will soon reach. One beyond the array's end does no harm."""
    kind = ir.FunctionType(ir.VoidType(), [_BYTE.as_pointer(), _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0")
    for line in (_AHEAD, _AHEAD + WORD // 2):
        b.call(function, [array.at(b.add(index, _LONG(line)), _BYTE), _INT(0), _INT(3), _INT(1)])


@_operation(floats, floats, types.float32)
def error(b: Any, values: Any, scale: Any) -> Any:
    """values - scale * sign(values)"""
    return b.fsub(values, _signed(b, _positive(b, values), scale))


@_operation(floats, types.float32)
def repeat(b: Any, value: Any) -> Any:
    return _splat(b, value)


@_operation(floats, floats, floats)
def add(b: Any, left: Any, right: Any) -> Any:
    return b.fadd(left, right)


@_operation(floats, floats, types.float32)
def times(b: Any, values: Any, factor: Any) -> Any:
    return b.fmul(values, _splat(b, factor))


@_operation(floats, floats, floats)
def divide(b: Any, left: Any, right: Any) -> Any:
    return b.fdiv(left, right)


@_operation(floats, floats, types.intp)
def first(b: Any, values: Any, count: Any) -> Any:
    """The first `count` values, followed by zeros."""
    inside = b.icmp_signed("<", _INTS(list(range(WORD))), _splat(b, b.trunc(count, _INT)))
    return b.select(inside, values, _FLOATS(None))


@_operation(types.boolean, floats)
def all_finite(b: Any, values: Any) -> Any:
    special = b.icmp_signed(">=", halves.magnitude_bits(b, values), _INTS(0x7F800000))
    return b.icmp_signed("==", b.bitcast(special, _INT), _INT(0))


@_operation(doubles)
def no_sums(b: Any) -> Any:
    return _DOUBLES(None)


@_operation(doubles, doubles, floats)
def add_squares(b: Any, sums: Any, values: Any) -> Any:
    # The square of a float32 is exact in float64, so fusing the two steps changes nothing.
    kind = ir.FunctionType(_DOUBLES, [_DOUBLES] * 3)
    multiply_add = cgutils.get_or_insert_function(b.module, kind, f"llvm.fmuladd.v{WORD // 2}f64")
    for wide in _widened(b, values):
        sums = b.call(multiply_add, [wide, wide, sums])
    return sums


@_operation(doubles, doubles, floats)
def add_magnitudes(b: Any, sums: Any, values: Any) -> Any:
    for wide in _widened(b, b.bitcast(halves.magnitude_bits(b, values), _FLOATS)):
        sums = b.fadd(sums, wide)
    return sums


@_operation(types.float64, doubles)
def total(b: Any, sums: Any) -> Any:
    while half := sums.type.count // 2:
        sums = b.fadd(_lanes(b, sums, range(half)), _lanes(b, sums, range(half, 2 * half)))
    return b.extract_element(sums, _INT(0))


@_operation(types.float32, None, types.intp)
def read_scale(b: Any, message: _Array, offset: Any) -> Any:
    return b.load(message.at(offset, ir.FloatType()), align=1)


@_operation(types.none, None, types.intp, types.float32)
def write_scale(b: Any, message: _Array, offset: Any, scale: Any) -> None:
    b.store(scale, message.at(offset, ir.FloatType()), align=1)
