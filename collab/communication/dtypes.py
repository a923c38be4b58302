"""The element types that can be sent, and arithmetic on them where a library has none."""

import contextvars
from collections.abc import Sequence
from typing import Any

import numpy as np

from collab.communication.device import device_of
from collab.communication.device.host import Array

FLOATS = ("float64", "float32", "float16", "bfloat16")
INTEGERS = ("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8")
# NumPy has no bfloat16, so its bits travel as uint16.
STORAGE: dict[str, np.dtype[Any]] = {
    name: np.dtype("uint16" if name == "bfloat16" else name)
    for name in (*FLOATS, *INTEGERS, "bool")
}
HALVES = ("float16", "bfloat16")
UFUNCS = {"sum": "add", "mean": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}
OPS = tuple(UFUNCS)

# The libraries give inf and NaN with no warning. `np.errstate` takes longer than a small sum does.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")


def array_module(array: Array) -> Any:
    """NumPy or CuPy, whichever `array` belongs to."""
    return device_of(array).xp


def to_float32(array: Array, dtype: str) -> Array:
    """The values of an array that stores `dtype`, as float32."""
    if dtype == "bfloat16":
        return (array.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return array.astype(np.float32, copy=False)


def from_float32(array: Array, dtype: str) -> Array:
    """Round float32 values to the nearest of `dtype`, ties to even, in that type's storage."""
    if dtype != "bfloat16":
        with np.errstate(over="ignore"):
            return array.astype(dtype, copy=False)
    xp = array_module(array)
    bits = array.view(np.uint32)
    with np.errstate(over="ignore"):
        rounded = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
    return xp.where(xp.isnan(array), np.uint32(0x7FC0), rounded).astype(np.uint16)


def combine(xp: Any, parts: Sequence[Array], out: Array, dtype: str, op: str) -> None:
    """Reduce `parts` into `out`, which is none of them, in order, so that all ranks round alike.

    Half precision is summed in float32 and rounded once.
    """
    quietly, ufunc, total = _QUIET.copy().run, getattr(xp, UFUNCS[op]), parts[0]
    if dtype in HALVES:
        total = to_float32(total, dtype)
        for part in parts[1:]:
            quietly(ufunc, total, to_float32(part, dtype), out=total)
        if op == "mean":
            quietly(xp.divide, total, len(parts), total)
        out[...] = from_float32(total, dtype)
        return
    for part in parts[1:]:
        total = quietly(ufunc, total, part, out=out)
    if total is not out:
        out[...] = total
    elif op == "mean":
        quietly(xp.divide, out, len(parts), out)


def divide(flat: Array, dtype: str, divisor: float) -> None:
    """In place. Half precision is divided in float32, a window at a time."""
    if dtype not in HALVES:
        flat /= divisor
        return
    step = device_of(flat).window_bytes // flat.itemsize
    for begin in range(0, flat.size, step):
        window = flat[begin : begin + step]
        window[...] = from_float32(to_float32(window, dtype) / divisor, dtype)


def check_op(op: str, dtype: str) -> None:
    if not isinstance(op, str) or op not in OPS:
        raise ValueError(f"op must be one of {', '.join(map(repr, OPS))}, not {op!r}")
    if op == "mean" and dtype not in FLOATS:
        raise TypeError(
            f"the mean of {dtype} values does not fit in {dtype}: "
            "convert them to floats, or use op='sum'"
        )
