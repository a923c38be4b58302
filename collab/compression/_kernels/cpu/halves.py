"""LLVM vector code between float32 and the two 16-bit types, for `simd`.

It is written in integers, as LLVM's own conversion calls a library on processors without F16C.
"""

from typing import Any

from llvmlite import ir
from numba import types

_FLOAT16, _BFLOAT16 = types.int16, types.uint16
_BIAS = 112 << 23  # between the exponents of float32 and float16
_FLOAT16_MAX, _FLOAT16_LEAST_NORMAL, _ONE_HALF = 0x477FE000, 0x38800000, 0x3F000000


def _kinds(values: Any) -> tuple[Any, ...]:
    elements = (ir.IntType(16), ir.IntType(32), ir.FloatType())
    return tuple(ir.VectorType(element, values.type.count) for element in elements)


def magnitude_bits(b: Any, values: Any) -> Any:
    _, ints, _ = _kinds(values)
    return b.and_(b.bitcast(values, ints), ints(0x7FFFFFFF))


def widen(b: Any, values: Any, dtype: Any) -> Any:
    if dtype not in (_FLOAT16, _BFLOAT16):
        return values
    _, ints, floats = _kinds(values)
    bits = b.zext(values, ints)
    if dtype == _BFLOAT16:
        return b.bitcast(b.shl(bits, ints(16)), floats)
    size = b.and_(bits, ints(0x7FFF))
    special = b.icmp_signed(">=", size, ints(0x7C00))
    normal = b.add(b.shl(size, ints(13)), b.select(special, ints(2 * _BIAS), ints(_BIAS)))
    subnormal = b.bitcast(b.fmul(b.sitofp(size, floats), floats(2.0**-24)), ints)
    wide = b.select(b.icmp_signed("<", size, ints(0x400)), subnormal, normal)
    return b.bitcast(b.or_(wide, b.shl(b.xor(bits, size), ints(16))), floats)


def narrow(b: Any, values: Any, dtype: Any) -> Any:
    """Round finite values to nearest even. float16 stops at its largest number."""
    if dtype not in (_FLOAT16, _BFLOAT16):
        return values
    shorts, ints, floats = _kinds(values)

    def without_last(bits: Any, count: int) -> Any:
        odd = b.and_(b.lshr(bits, ints(count)), ints(1))
        return b.lshr(b.add(b.add(bits, ints(2 ** (count - 1) - 1)), odd), ints(count))

    bits = b.bitcast(values, ints)
    if dtype == _BFLOAT16:
        return b.trunc(without_last(bits, 16), shorts)
    size = magnitude_bits(b, values)
    size = b.select(b.icmp_signed("<", size, ints(_FLOAT16_MAX)), size, ints(_FLOAT16_MAX))
    normal = without_last(b.sub(size, ints(_BIAS)), 13)
    # The last place of 0.5 is that of a subnormal float16, so adding it does the rounding.
    shifted = b.bitcast(b.fadd(b.bitcast(size, floats), floats(0.5)), ints)
    small = b.icmp_signed("<", size, ints(_FLOAT16_LEAST_NORMAL))
    rounded = b.select(small, b.sub(shifted, ints(_ONE_HALF)), normal)
    return b.trunc(b.or_(rounded, b.and_(b.lshr(bits, ints(16)), ints(0x8000))), shorts)
