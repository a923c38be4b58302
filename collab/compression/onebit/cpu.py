"""The fused 1-bit kernels for the CPU. `stage` explains what they store."""

from functools import cache
from typing import Any

import numpy as np

from collab.compression.onebit import simd
from collab.compression.onebit.jit import compile_once, helper, kernel
from collab.compression.onebit.stage import NO_ERROR, Stage
from collab.compression.scheme import FLOAT16_MAX

# A vector this long will have left the cache before it is read again, and writing it past the
# cache saves fetching every line first.
_STREAM_FROM = 1 << 20

#: length of a chunk, length of a block, real elements, rms rule, shared scale, keep the error
Settings = tuple[int, int, int, bool, bool, bool]


@helper
def _streams(array: Any) -> bool:
    return array.size >= _STREAM_FROM and array.ctypes.data % 16 == 0


@helper
def _block(settings: Settings, row: int, block: int) -> tuple[int, int]:
    """The real elements of one block of one chunk."""
    length, size, count = settings[0], settings[1], settings[2]
    start = min(row * length + block * size, count)
    return start, min(start + size, (row + 1) * length, count)


@helper
def _scale(total: float, count: int, rms: bool) -> np.float32:
    mean = total / max(count, 1)
    return np.float32(np.sqrt(mean) if rms else mean)


@helper
def _compensate(values: Any, old: Any, at: int, scale: float, count: int) -> Any:
    if scale >= 0:
        values = simd.add(values, simd.error(simd.load(old, at, 8), scale))
    return simd.first(values, count)


@helper
def _accumulate(sums: Any, values: Any, rms: bool) -> Any:
    return simd.add_squares(sums, values) if rms else simd.add_magnitudes(sums, values)


@helper
def _publish(total: float, scales: Any, message: Any, settings: Settings) -> None:
    """Put the scales after the signs. If any value was not finite, none of them is."""
    length, _, count, rms, shared, keep = settings
    rows, blocks = scales.shape
    common = shared or not np.isfinite(total)
    for row in range(rows):
        offset = row * (length // 8 + 4 * blocks) + length // 8
        for block in range(blocks):
            scale = _scale(total, count, rms) if common else scales[row, block]
            simd.write_scale(message, offset + 4 * block, scale)
            scales[row, block] = scale if keep else NO_ERROR


@kernel
def encode(
    x: Any, old: Any, old_scales: Any, new: Any, scales: Any, message: Any, settings: Settings
) -> None:
    rms = settings[3]
    rows, blocks = scales.shape
    stream, total = _streams(new), 0.0
    for row in range(rows):
        signs_at = row * 4 * blocks  # earlier rows' scales lie between the signs
        for block in range(blocks):
            start, stop = _block(settings, row, block)
            scale, sums = old_scales[row, block], simd.no_sums()
            whole = stop - (stop - start) % 8
            for at in range(start, whole, 8):
                values = _compensate(simd.load(x, at, 8), old, at, scale, 8)
                simd.store(new, at, values, stream)
                simd.write_byte(message, signs_at + (at >> 3), simd.pack(values))
                sums = _accumulate(sums, values, rms)
            if whole < stop:
                rest = stop - whole
                values = _compensate(simd.load(x, whole, rest), old, whole, scale, rest)
                simd.store(new, whole, values, False)
                simd.write_byte(message, signs_at + (whole >> 3), simd.pack(values))
                sums = _accumulate(sums, values, rms)
            scales[row, block] = _scale(simd.total(sums), stop - start, rms)
            total += simd.total(sums)
    simd.finish_streaming()
    _publish(total, scales, message, settings)


@helper
def _average(received: Any, shares: Any, at: int) -> Any:
    ranks, row_bytes = received.shape
    values = simd.unpack(simd.read_byte(received, at >> 3), shares[0])
    for rank in range(1, ranks):
        signs = simd.read_byte(received, rank * row_bytes + (at >> 3))
        values = simd.add(values, simd.unpack(signs, shares[rank]))
    return values


@kernel
def serve(
    received: Any,
    shares: Any,
    old: Any,
    old_scales: Any,
    new: Any,
    scales: Any,
    reply: Any,
    settings: Settings,
) -> None:
    length, rms = settings[0], settings[3]
    ranks, row_bytes = received.shape
    stream, total = _streams(new), 0.0
    for block in range(scales.shape[1]):
        for rank in range(ranks):
            offset = rank * row_bytes + length // 8 + 4 * block
            shares[rank] = simd.read_scale(received, offset) / np.float32(ranks)
        start, stop = _block(settings, 0, block)
        scale, sums = old_scales[0, block], simd.no_sums()
        whole = stop - (stop - start) % 8
        for at in range(start, whole, 8):
            values = _compensate(_average(received, shares, at), old, at, scale, 8)
            simd.store(new, at, values, stream)
            simd.write_byte(reply, at >> 3, simd.pack(values))
            sums = _accumulate(sums, values, rms)
        if whole < stop:
            values = _compensate(_average(received, shares, whole), old, whole, scale, stop - whole)
            simd.store(new, whole, values, False)
            simd.write_byte(reply, whole >> 3, simd.pack(values))
            sums = _accumulate(sums, values, rms)
        scales[0, block] = _scale(simd.total(sums), stop - start, rms)
        total += simd.total(sums)
    simd.finish_streaming()
    _publish(total, scales, reply, settings)


@helper
def _bit_pattern(scale: float, half: bool, bfloat: bool) -> np.int64:
    """A scale, which is finite and not negative, rounded to nearest even in the output's type."""
    if not half:
        return np.int64(np.float32(scale).view(np.uint32))
    if bfloat:
        bits = np.int64(np.float32(scale).view(np.uint32))
        return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    if scale < 2.0**-14:
        return np.int64(np.rint(scale * 2.0**24))
    bits = np.int64(np.float32(min(scale, FLOAT16_MAX)).view(np.uint32)) - (112 << 23)
    return (bits + 0xFFF + (bits >> 13 & 1)) >> 13


@kernel
def decode(out: Any, gathered: Any, bfloat: bool, settings: Settings) -> bool:
    """Returns False, having written nothing, if any rank had a non-finite value."""
    length = settings[0]
    rows, row_bytes = gathered.shape
    blocks = (row_bytes - length // 8) // 4
    for row in range(rows):
        if not np.isfinite(simd.read_scale(gathered, row * row_bytes + length // 8)):
            return False
    stream = _streams(out)
    for row in range(rows):
        signs_at = row * 4 * blocks
        for block in range(blocks):
            start, stop = _block(settings, row, block)
            scale = simd.read_scale(gathered, row * row_bytes + length // 8 + 4 * block)
            pattern = _bit_pattern(scale, out.itemsize == 2, bfloat)
            whole = stop - (stop - start) % 8
            for at in range(start, whole, 8):
                signs = simd.read_byte(gathered, signs_at + (at >> 3))
                simd.store_decoded(out, at, 8, signs, pattern, stream)
            if whole < stop:
                signs = simd.read_byte(gathered, signs_at + (whole >> 3))
                simd.store_decoded(out, whole, stop - whole, signs, pattern, False)
    simd.finish_streaming()
    return True


@kernel
def squared_error(old: Any, scales: Any, settings: Settings) -> float:
    sums = simd.no_sums()
    for row in range(scales.shape[0]):
        for block in range(scales.shape[1]):
            if scales[row, block] >= 0:
                start, stop = _block(settings, row, block)
                for at in range(start, stop, 8):
                    error = simd.error(simd.load(old, at, 8), scales[row, block])
                    sums = simd.add_squares(sums, simd.first(error, min(stop - at, 8)))
    return simd.total(sums)


@cache
def _compile(dtype: np.dtype) -> None:
    x, values = _as_numba(np.zeros(0, dtype)), np.zeros(0, np.float32)
    scales, message = np.zeros((1, 1), np.float32), np.zeros((1, 1), np.uint8)
    settings = (8, 8, 0, True, True, True)
    compile_once(encode, x, values, scales, values, scales, message, settings)
    compile_once(serve, message, values, values, scales, values, scales, message[0], settings)
    compile_once(decode, x, message, False, settings)
    compile_once(squared_error, values, scales, settings)


def _as_numba(array: np.ndarray) -> np.ndarray:
    return array.view(np.int16) if array.dtype == np.float16 else array


def _settings(stage: Stage) -> Settings:
    return stage.length, stage.block, stage.count, stage.rms, stage.shared_scale, stage.keep


class CpuKernels:
    def __init__(self, worker: Stage, server: Stage) -> None:
        self._worker, self._server = worker, server
        self._shares = np.empty(worker.rows, np.float32)
        self.finite = True

    def prepare(self, dtype: np.dtype) -> None:
        _compile(dtype)

    def encode(self, x: np.ndarray, message: np.ndarray) -> None:
        encode(_as_numba(x), *self._worker.arrays(), message, _settings(self._worker))

    def serve(self, received: np.ndarray, reply: np.ndarray) -> None:
        serve(received, self._shares, *self._server.arrays(), reply, _settings(self._server))

    def decode(self, gathered: np.ndarray, out: np.ndarray) -> None:
        bfloat = out.dtype == np.uint16
        self.finite = decode(_as_numba(out), gathered, bfloat, _settings(self._worker))
        if not self.finite:
            for stage in (self._worker, self._server):
                stage.new.values[:], stage.new.scales[:] = stage.old.values, stage.old.scales
            out.fill(0x7FC0 if bfloat else np.nan)

    def squared_error(self, stage: Stage) -> float:
        _compile(np.dtype(np.float32))
        return squared_error(stage.old.values, stage.old.scales, _settings(stage))
