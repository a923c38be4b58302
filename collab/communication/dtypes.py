"""The element types that can be sent, and arithmetic on them where a library has none."""

from typing import Any

import numpy as np

Array = Any  # a NumPy or CuPy array; CuPy is optional, so its type cannot be named

FLOATS = ("float64", "float32", "float16", "bfloat16")
INTEGERS = ("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8")
# NumPy has no bfloat16, so its bits travel as uint16.
STORAGE: dict[str, np.dtype[Any]] = {
    name: np.dtype("uint16" if name == "bfloat16" else name)
    for name in (*FLOATS, *INTEGERS, "bool")
}
OPS = ("sum", "mean", "prod", "min", "max")


def array_module(array: Array) -> Any:
    """NumPy or CuPy, whichever `array` belongs to."""
    if isinstance(array, np.ndarray | np.generic):
        return np
    import cupy

    return cupy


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


def fold(rows: Array, dtype: str, op: str) -> Array:
    """Reduce over the first axis. Half precision is summed in float32 and rounded once."""
    half = dtype in ("float16", "bfloat16")
    values = to_float32(rows, dtype) if half else rows
    with np.errstate(all="ignore"):
        result = getattr(values, op)(axis=0)
    return from_float32(result, dtype) if half else result.astype(rows.dtype, copy=False)


def check_op(op: str, dtype: str) -> None:
    if not isinstance(op, str) or op not in OPS:
        raise ValueError(f"op must be one of {', '.join(map(repr, OPS))}, not {op!r}")
    if op == "mean" and dtype not in FLOATS:
        raise TypeError(
            f"the mean of {dtype} values does not fit in {dtype}: "
            "convert them to floats, or use op='sum'"
        )
