"""The CPU kernels of `half`. Each fills `out`, and says whether all its values were finite."""

from functools import cache
from typing import Any

import numpy as np

from collab.compression._kernels.cpu import simd
from collab.compression._kernels.cpu.jit import as_numba, compile_once, helper, kernel, spread
from collab.compression._kernels.cpu.walk import TILE, walk


@helper
def _converted(finite: bool, at: int, count: int, stream: bool, arguments: tuple) -> bool:
    source, out = arguments
    values = simd.load(source, at, count)
    simd.store(out, at, count, values, stream)
    return finite & simd.all_finite(values)


@helper
def _averaged(finite: bool, at: int, count: int, stream: bool, arguments: tuple) -> bool:
    rows, out = arguments
    ranks, length = rows.shape
    mean = simd.repeat(0.0)
    for rank in range(ranks):
        values = simd.load(rows, rank * length + at, count)
        mean = simd.add(mean, simd.divide(values, simd.repeat(ranks)))
    simd.store(out, at, count, mean, stream)
    return finite & simd.all_finite(mean)


_convert_all, _average_all = walk(_converted), walk(_averaged)


@kernel
def _convert(first: int, last: int, source: Any, out: Any, finite: Any) -> None:
    if not _convert_all(True, out, first * TILE, min(last * TILE, out.size), (source, out)):
        finite[0] = False
    simd.finish_streaming()


@kernel
def _average(first: int, last: int, rows: Any, out: Any, finite: Any) -> None:
    if not _average_all(True, out, first * TILE, min(last * TILE, out.size), (rows, out)):
        finite[0] = False
    simd.finish_streaming()


@cache
def prepare(dtype: np.dtype, wire: np.dtype) -> None:
    x, message, finite = as_numba(np.zeros(0, dtype)), as_numba(np.zeros(0, wire)), np.ones(1, bool)
    compile_once(_convert, 0, 0, x, message, finite)
    compile_once(_average, 0, 0, message[None], message, finite)
    compile_once(_convert, 0, 0, message, x, finite)


def convert(source: np.ndarray, out: np.ndarray) -> bool:
    return _run(_convert, source, out)


def average(rows: np.ndarray, out: np.ndarray) -> bool:
    return _run(_average, rows, out)


def _run(dispatcher: Any, source: np.ndarray, out: np.ndarray) -> bool:
    finite = np.ones(1, bool)
    spread(dispatcher, -(-out.size // TILE), out.size, as_numba(source), as_numba(out), finite)
    return bool(finite[0])
