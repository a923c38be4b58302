"""The loop of every CPU kernel: over a stretch of a vector, a word at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from collab.compression._kernels.cpu.jit import helper
from collab.compression._kernels.cpu.simd import WORD

#: Elements that a thread takes at a time.
TILE = 1 << 16
# A vector this long will have left the cache before it is read again, and writing it past the
# cache saves fetching every line first. A shorter one is up to twice as fast in the cache.
_STREAM_FROM = 1 << 23
_LONG_STRETCH = 1024
_CACHE_LINE = 64


@helper
def _cut(target: Any, start: int, stop: int) -> tuple[int, int, bool]:
    """The whole words in a stretch of `target`, and whether to write them past the cache.

    What is left at either end is shorter than a word.
    """
    size = target.itemsize
    address = np.intp(target.ctypes.data) + start * size
    stream = target.size >= _STREAM_FROM and stop - start >= _LONG_STRETCH and address % size == 0
    head = -address % _CACHE_LINE // size if stream else -start % 8
    first = min(start + head, stop)
    return first, stop - (stop - first) % WORD, stream


def walk(word: Callable) -> Any:
    """A loop of `carried = word(carried, at, count, stream, arguments)` that writes to a target.

    Its whole words are compiled apart from its ends, and so lose all that depends on `count`.
    """

    @helper
    def loop(carried: Any, target: Any, start: int, stop: int, arguments: tuple) -> Any:
        first, last, stream = _cut(target, start, stop)
        for at in range(first, last, WORD):
            carried = word(carried, at, WORD, stream, arguments)
        at = start if start < first else last
        while at < stop:
            count = (first if at < first else stop) - at
            carried = word(carried, at, count, False, arguments)
            at = last if at < first else stop
        return carried

    return loop
