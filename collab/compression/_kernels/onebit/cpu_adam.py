"""1-bit Adam's step on the CPU: `cpu`'s first and last kernel, with Adam's arithmetic inside."""

from typing import Any

import numpy as np

from collab.compression._kernels.cpu import simd
from collab.compression._kernels.cpu.jit import helper, kernel
from collab.compression._kernels.cpu.walk import walk
from collab.compression._kernels.onebit import tiles
from collab.compression._kernels.onebit.tiles import Settings


@helper
def _holding(tensors: Any, at: int) -> int:
    """The index of the first tensor that ends after element `at`."""
    low, high = 0, tensors.size
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if tensors[middle].stop > at else (middle + 1, high)
    return low


@helper
def _momentum(at: int, count: int, inputs: tuple) -> Any:
    exp_avg, packed, bit, scale, gradient, kept, taken = inputs
    if packed.size:
        earlier = simd.read_signs(packed, bit + at, scale * kept)
    else:
        simd.prefetch(exp_avg, at)
        earlier = simd.times(simd.load(exp_avg, at, count), kept)
    simd.prefetch(gradient, at)
    return simd.add(earlier, simd.times(simd.load(gradient, at, count), taken))


@helper
def _updated(nothing: int, at: int, count: int, stream: bool, arguments: tuple) -> int:
    exp_avg, denominator, unpack, moves, weights, shrink, rate, gathered, bit, scale = arguments
    if unpack:
        simd.store(exp_avg, at, count, simd.read_signs(gathered, bit + at, scale), stream)
    if moves:  # little enough work that prefetching would only slow it
        move = simd.read_signs(gathered, bit + at, scale * rate)
        move = simd.divide(move, simd.load(denominator, at, count))
        shrunk = simd.times(simd.load(weights, at, count), shrink)
        simd.store(weights, at, count, simd.add(shrunk, move), False)
    return nothing


_compress, _update = tiles.compressing(_momentum), walk(_updated)


@kernel
def encode(
    first: int, last: int, tensors: Any, exp_avg: Any, packed: Any, old: Any, old_scales: Any,
    new: Any, sums: Any, message: Any, settings: Settings,
) -> None:  # fmt: skip
    for tile in range(first, last):
        row, block, at, stop = tiles.locate(tile, settings)
        bit, total = tiles.first_bit(row, settings), simd.no_sums()
        scale = tiles.scale_in(packed, row, block, settings) if packed.size else np.float32(0)
        while at < stop:
            tensor = tensors[_holding(tensors, at)]
            gradient = tensor.gradient - 4 * tensor.start  # to be indexed like the flat vector
            shares = (np.float32(tensor.beta), np.float32(1 - tensor.beta))
            inputs = (exp_avg, packed, bit, scale, gradient, *shares)
            arguments = (inputs, old, old_scales[row, block], new, message, bit, settings[5])
            total = _compress(total, new, at, min(stop, tensor.stop), arguments)
            at = tensor.stop
        sums[tile] = simd.total(total)
    simd.finish_streaming()


@kernel
def update(
    first: int, last: int, tensors: Any, exp_avg: Any, denominator: Any, unpack: bool,
    gathered: Any, settings: Settings,
) -> None:  # fmt: skip
    for tile in range(first, last):
        row, block, at, stop = tiles.locate(tile, settings)
        signs = (gathered, tiles.first_bit(row, settings))
        scale = tiles.scale_in(gathered, row, block, settings)
        while at < stop:
            tensor = tensors[_holding(tensors, at)]
            weights = (tensor.weights != 0, tensor.weights - 4 * tensor.start)
            factors = (np.float32(tensor.shrink), np.float32(-tensor.step_size))
            arguments = (exp_avg, denominator, unpack, *weights, *factors, *signs, scale)
            _update(0, exp_avg, at, min(stop, tensor.stop), arguments)
            at = tensor.stop
    simd.finish_streaming()
