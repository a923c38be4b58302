"""What the 1-bit kernels for the CPU share: how a vector is cut up, and how it is compressed.

A kernel works on a range of tiles, which are blocks or else stretches of a fixed length. Each tile
has a sum of its own, so the result does not depend on how many threads shared the work.
"""

from collections.abc import Callable
from typing import Any

from collab.compression._kernels.cpu import simd
from collab.compression._kernels.cpu.jit import helper
from collab.compression._kernels.cpu.walk import walk

#: real elements, length of a chunk, of a tile, tiles in a chunk, scales in a chunk, rms rule
Settings = tuple[int, int, int, int, int, bool]


@helper
def locate(tile: int, settings: Settings) -> tuple[int, int, int, int]:
    """A tile's chunk, which scale of that chunk it has, and its real elements."""
    count, length, size, tiles, blocks, _ = settings
    row, place = tile // tiles, tile % tiles
    start = min(row * length + place * size, count)
    return row, min(place, blocks - 1), start, min(start + size, (row + 1) * length, count)


@helper
def first_bit(row: int, settings: Settings) -> int:
    """Where an element's sign is, less its index: earlier rows' scales lie in between."""
    return row * 32 * settings[4]


@helper
def scale_in(message: Any, row: int, block: int, settings: Settings) -> float:
    signs, blocks = settings[1] // 8, settings[4]
    return simd.read_scale(message, row * (signs + 4 * blocks) + signs + 4 * block)


def compressing(source: Callable) -> Any:
    """The loop of worker and server alike, over what `source(at, count, inputs)` gives.

    It adds the old error, keeps the result, packs its signs and sums for its scale. `new` begins
    on a cache line, so its whole words begin on a byte of signs.
    """

    @helper
    def word(sums: Any, at: int, count: int, stream: bool, arguments: tuple) -> Any:
        inputs, old, scale, new, message, bit, rms = arguments
        values = source(at, count, inputs)
        if scale >= 0:
            simd.prefetch(old, at)
            values = simd.add(values, simd.error(simd.load(old, at, count), scale))
        values = simd.first(values, count)
        simd.store(new, at, count, values, stream)
        simd.write_signs(message, bit + at, count, values)
        return simd.add_squares(sums, values) if rms else simd.add_magnitudes(sums, values)

    return walk(word)
