"""The fused 1-bit kernels for the CPU. `stage` explains what they store."""

from functools import cache
from typing import Any

import numpy as np

from collab.compression._kernels.cpu import simd
from collab.compression._kernels.cpu.jit import as_numba, compile_once, helper, kernel, spread
from collab.compression._kernels.cpu.walk import TILE, walk
from collab.compression._kernels.onebit import tiles
from collab.compression._kernels.onebit.stage import NO_ERROR, TENSOR, AdamStep, Stage
from collab.compression._kernels.onebit.tiles import Settings


@helper
def _input(at: int, count: int, x: Any) -> Any:
    simd.prefetch(x, at)
    return simd.load(x, at, count)


@helper
def _average(at: int, count: int, inputs: tuple) -> Any:
    received, scale_at = inputs
    ranks, row_bytes = received.shape
    values = simd.repeat(-0.0)
    for rank in range(ranks):
        share = simd.read_scale(received, rank * row_bytes + scale_at) / np.float32(ranks)
        bit = 8 * (rank * row_bytes + (at >> 3))  # so written that LLVM sees a whole byte
        values = simd.add(values, simd.read_signs(received, bit, share))
    return values


@helper
def _decoded(nothing: int, at: int, count: int, stream: bool, arguments: tuple) -> int:
    out, gathered, bit, scale = arguments
    simd.store(out, at, count, simd.read_signs(gathered, bit + at, scale), stream)
    return nothing


_compress_input, _compress_average = tiles.compressing(_input), tiles.compressing(_average)
_decode = walk(_decoded)


@kernel
def encode(
    first: int, last: int, x: Any, old: Any, old_scales: Any, new: Any, sums: Any, message: Any,
    settings: Settings,
) -> None:  # fmt: skip
    for tile in range(first, last):
        row, block, start, stop = tiles.locate(tile, settings)
        bit = tiles.first_bit(row, settings)
        arguments = (x, old, old_scales[row, block], new, message, bit, settings[5])
        sums[tile] = simd.total(_compress_input(simd.no_sums(), new, start, stop, arguments))
    simd.finish_streaming()


@kernel
def serve(
    first: int, last: int, received: Any, old: Any, old_scales: Any, new: Any, sums: Any,
    reply: Any, settings: Settings,
) -> None:  # fmt: skip
    for tile in range(first, last):
        _, block, start, stop = tiles.locate(tile, settings)
        inputs = (received, settings[1] // 8 + 4 * block)
        arguments = (inputs, old, old_scales[0, block], new, reply, 0, settings[5])
        sums[tile] = simd.total(_compress_average(simd.no_sums(), new, start, stop, arguments))
    simd.finish_streaming()


@kernel
def publish(
    sums: Any, scales: Any, message: Any, shared: bool, keep: bool, settings: Settings
) -> None:
    """Put the scales after the signs. If any value was not finite, none of them is."""
    count, length, _, in_chunk, blocks, rms = settings
    total = 0.0
    for tile in range(sums.size):
        total += sums[tile]
    for row in range(scales.shape[0]):
        offset = row * (length // 8 + 4 * blocks) + length // 8
        for block in range(blocks):
            mean = total / max(count, 1)
            if not shared and np.isfinite(total):
                _, _, start, stop = tiles.locate(row * in_chunk + block, settings)
                mean = sums[row * in_chunk + block] / max(stop - start, 1)
            scale = np.float32(np.sqrt(mean) if rms else mean)
            simd.write_scale(message, offset + 4 * block, scale)
            scales[row, block] = scale if keep else NO_ERROR


@kernel
def is_finite(gathered: Any, settings: Settings) -> bool:
    finite = True
    for row in range(gathered.shape[0]):
        finite &= np.isfinite(tiles.scale_in(gathered, row, 0, settings))
    return finite


@kernel
def decode(first: int, last: int, out: Any, gathered: Any, settings: Settings) -> None:
    for tile in range(first, last):
        row, block, start, stop = tiles.locate(tile, settings)
        scale = tiles.scale_in(gathered, row, block, settings)
        _decode(0, out, start, stop, (out, gathered, tiles.first_bit(row, settings), scale))
    simd.finish_streaming()


@kernel
def squared_error(old: Any, scales: Any, settings: Settings) -> float:
    sums = simd.no_sums()
    for tile in range(scales.shape[0] * settings[3]):
        row, block, start, stop = tiles.locate(tile, settings)
        if scales[row, block] >= 0:
            for at in range(start, stop, simd.WORD):
                error = simd.error(simd.load(old, at, simd.WORD), scales[row, block])
                sums = simd.add_squares(sums, simd.first(error, min(stop - at, simd.WORD)))
    return simd.total(sums)


class _Pass:
    """What every kernel call for one stage needs, worked out once."""

    def __init__(self, stage: Stage) -> None:
        size = TILE if stage.shared_scale else stage.block
        in_chunk = max(-(-stage.length // size), 1)
        self.stage, self.sums = stage, np.zeros(stage.rows * in_chunk)
        self.settings = (stage.count, stage.length, size, in_chunk, stage.blocks, stage.rms)

    def run(self, dispatcher: Any, *arguments: Any) -> None:
        spread(dispatcher, self.sums.size, self.stage.count, *arguments, self.settings)

    def compress(self, dispatcher: Any, message: np.ndarray, *inputs: Any) -> None:
        stage, old, new = self.stage, self.stage.old, self.stage.new
        self.run(dispatcher, *inputs, old.values, old.scales, new.values, self.sums, message)
        publish(self.sums, new.scales, message, stage.shared_scale, stage.keep, self.settings)


_VALUES, _SCALES = np.zeros(0, np.float32), np.zeros((1, 1), np.float32)
_MESSAGE, _SETTINGS = np.zeros((1, 1), np.uint8), (0, 8, 8, 1, 1, True)
_STATE = (_VALUES, _SCALES, _VALUES, np.zeros(0), _MESSAGE, _SETTINGS)


@cache
def _compile_server() -> None:
    compile_once(serve, 0, 0, _MESSAGE, *_STATE)
    compile_once(publish, np.zeros(0), _SCALES, _MESSAGE, True, True, _SETTINGS)
    compile_once(is_finite, _MESSAGE, _SETTINGS)
    compile_once(squared_error, _VALUES, _SCALES, _SETTINGS)


@cache
def _compile(dtype: np.dtype) -> None:
    x = as_numba(np.zeros(0, dtype))
    compile_once(encode, 0, 0, x, *_STATE)
    compile_once(decode, 0, 0, x, _MESSAGE, _SETTINGS)
    _compile_server()


@cache
def _adam_kernels() -> Any:
    from collab.compression._kernels.onebit import cpu_adam

    tensors = np.zeros(0, TENSOR)
    compile_once(cpu_adam.encode, 0, 0, tensors, _VALUES, _MESSAGE, *_STATE)
    compile_once(cpu_adam.update, 0, 0, tensors, _VALUES, _VALUES, True, _MESSAGE, _SETTINGS)
    _compile_server()
    return cpu_adam


class CpuKernels:
    def __init__(self, worker: Stage, server: Stage) -> None:
        self._worker, self._server = _Pass(worker), _Pass(server)
        self.finite = True

    def prepare(self, dtype: np.dtype) -> None:
        _compile(dtype)

    def prepare_adam(self, step: AdamStep) -> AdamStep:
        _adam_kernels()
        return step

    def encode(self, x: np.ndarray, message: np.ndarray) -> None:
        self._worker.compress(encode, message, as_numba(x))

    def encode_momentum(self, step: AdamStep, message: np.ndarray) -> None:
        inputs = (step.tensors, step.exp_avg, step.packed)
        self._worker.compress(_adam_kernels().encode, message, *inputs)

    def serve(self, received: np.ndarray, reply: np.ndarray) -> None:
        self._server.compress(serve, reply.reshape(1, -1), received)

    def decode(self, gathered: np.ndarray, out: np.ndarray) -> None:
        if self._accept(gathered):
            self._worker.run(decode, as_numba(out), gathered)
        else:
            out.fill(0x7FC0 if out.dtype == np.uint16 else np.nan)

    def update(self, gathered: np.ndarray, step: AdamStep) -> None:
        if self._accept(gathered):
            state = (step.tensors, step.exp_avg, step.denominator, step.unpack)
            self._worker.run(_adam_kernels().update, *state, gathered)

    def squared_error(self, stage: Stage) -> float:
        _compile_server()
        own = self._worker if stage is self._worker.stage else self._server
        return squared_error(stage.old.values, stage.old.scales, own.settings)

    def _accept(self, gathered: np.ndarray) -> bool:
        self.finite = is_finite(gathered, self._worker.settings)
        if not self.finite:
            for stage in (self._worker.stage, self._server.stage):
                stage.new.values[:], stage.new.scales[:] = stage.old.values, stage.old.scales
        return self.finite
