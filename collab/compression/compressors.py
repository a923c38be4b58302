"""The compressors other than 1-bit. Each works on NumPy and CuPy arrays."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from collab.arguments import require_count
from collab.communication.arrays import to_float32
from collab.communication.dtypes import Array, array_module
from collab.compression.compressor import Compressor, Payload, module_of
from collab.compression.scheme import narrow


@dataclass(frozen=True)
class Float16(Compressor):
    """IEEE half precision. Values beyond its range are sent as its largest."""

    def encode(self, x: Array, *, rng: Any = None) -> Payload:
        return (narrow(module_of(x).asarray(x, np.float32), "float16"),)

    def decode(self, payload: Payload, like: Array) -> Array:
        return payload[0].astype(np.float32).reshape(like.shape)


@dataclass(frozen=True)
class BFloat16(Compressor):
    """The upper half of each float32, rounded to nearest even: its range, and 8 bits of digits."""

    #: Its integers are floats in disguise, so that a message needs no status byte.
    _can_hold_nan: ClassVar[bool] = True

    def encode(self, x: Array, *, rng: Any = None) -> Payload:
        return (narrow(module_of(x).asarray(x, np.float32), "bfloat16"),)

    def decode(self, payload: Payload, like: Array) -> Array:
        return to_float32(payload[0], "bfloat16").reshape(like.shape)


@dataclass(frozen=True)
class _Sparsifier(Compressor):
    ratio: float = 0.01

    # Compressing the average again would drop most of what the ranks chose to send.
    scheme: ClassVar[str] = "allgather"

    def __post_init__(self) -> None:
        if not isinstance(self.ratio, Real) or not 0 < self.ratio <= 1:
            raise ValueError(
                f"ratio is the share of elements to keep, above 0 and at most 1, not {self.ratio!r}"
            )

    def _kept(self, size: int) -> int:
        return min(max(round(self.ratio * size), 1), size)


@dataclass(frozen=True)
class TopK(_Sparsifier):
    """The share `ratio` of the elements that are largest in magnitude, with their indices."""

    def encode(self, x: Array, *, rng: Any = None) -> Payload:
        xp, flat = module_of(x), x.ravel()
        kept = self._kept(flat.size)
        largest = xp.argpartition(-abs(flat), kept - 1)[:kept]
        index_type = np.int32 if flat.size <= 2**31 else np.int64
        return flat[largest].astype(np.float32), largest.astype(index_type)

    def decode(self, payload: Payload, like: Array) -> Array:
        values, indices = payload
        return _scatter(values, indices, like)


@dataclass(frozen=True)
class RandomK(_Sparsifier):
    """A random share `ratio` of the elements, and the seed from which their indices follow.

    `unbiased` scales them up by 1 / ratio. The error is then larger than the input, which error
    feedback would amplify without end, so use it with `error_feedback=False`.
    """

    unbiased: bool = False

    def encode(self, x: Array, *, rng: Any) -> Payload:
        xp = module_of(x)
        seed = xp.asarray(rng.integers(0, 2**31, size=1)).astype(np.int32)
        return x.ravel()[self._indices(seed, x.size)].astype(np.float32), seed

    def decode(self, payload: Payload, like: Array) -> Array:
        values, seed = payload
        if self.unbiased and values.size:
            values = values * np.float32(like.size / values.size)
        return _scatter(values, self._indices(seed, like.size), like)

    def _indices(self, seed: Array, size: int) -> Array:
        chooser = np.random.default_rng(int(seed[0]))
        chosen = chooser.choice(size, self._kept(size), replace=False, shuffle=False)
        return array_module(seed).asarray(chosen)


@dataclass(frozen=True)
class QSGD(Compressor):
    """Unbiased random rounding to a few levels of each block's Euclidean norm.

    An element takes `bits` bits, one of them its sign, and a block one float32. With the defaults
    the expected error is smaller than the input, so that error feedback is safe too; it need not
    be once `block` exceeds 4 * levels ** 2, where levels = 2 ** (bits - 1) - 1.
    """

    bits: int = 4
    block: int = 128

    def __post_init__(self) -> None:
        require_count("block", self.block)
        require_count("bits", self.bits, least=2)
        if self.bits not in (2, 4, 8):
            raise ValueError(f"bits must be 2, 4 or 8, so that they fill bytes, not {self.bits}")

    def encode(self, x: Array, *, rng: Any) -> Payload:
        xp, levels = module_of(x), self._levels
        blocks = in_rows(x.ravel(), min(self.block, max(x.size, 1)))
        norms = xp.sqrt((blocks.astype(np.float64) ** 2).sum(axis=1)).astype(np.float32)
        exact = (blocks / xp.where(norms > 0, norms, 1)[:, None]).ravel()[: x.size] * levels
        rounded = xp.floor(exact + rng.random(x.size, dtype=np.float32)).clip(-levels, levels)
        codes = in_rows((rounded + levels).astype(np.uint8), 8 // self.bits)
        packed = xp.zeros(len(codes), np.uint8)
        for place, shift in enumerate(self._shifts):
            packed |= codes[:, place] << shift
        return packed, norms

    def decode(self, payload: Payload, like: Array) -> Array:
        packed, norms = payload
        xp, mask = array_module(packed), 2**self.bits - 1
        codes = xp.stack([packed >> shift & mask for shift in self._shifts], axis=1)
        steps = codes.ravel()[: like.size].astype(np.float32) - self._levels
        step_sizes = xp.repeat(norms / self._levels, min(self.block, like.size))[: like.size]
        return (steps * step_sizes).reshape(like.shape)

    @property
    def _levels(self) -> int:
        return 2 ** (int(self.bits) - 1) - 1

    @property
    def _shifts(self) -> range:
        return range(8 - self.bits, -1, -self.bits)


def _scatter(values: Array, indices: Array, like: Array) -> Array:
    dense = array_module(values).zeros(like.size, np.float32)
    dense[indices] = values
    return dense.reshape(like.shape)


def in_rows(flat: Array, width: int) -> Array:
    """`flat` as rows of `width`, the last one filled up with zeros."""
    rows = array_module(flat).zeros((math.ceil(flat.size / width), width), flat.dtype)
    rows.reshape(-1)[: flat.size] = flat
    return rows
