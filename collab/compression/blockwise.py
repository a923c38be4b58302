"""Block-scaled 8-bit compressors, as in ZeRO++ and FP8 training.

Eight bits cover a narrow range. With one scale for a whole tensor, a single outlier would round
everything else to zero; with a scale for each block it spoils only its neighbours.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from collab.arguments import require_count
from collab.communication.dtypes import Array, array_module
from collab.compression.compressor import Compressor, Payload, module_of
from collab.compression.compressors import in_rows


@dataclass(frozen=True)
class BlockScaled(Compressor):
    """One byte for each value, and one float32, the largest magnitude, for each `block` of them."""

    block: int = 256

    def __post_init__(self) -> None:
        require_count("block", self.block)

    def encode(self, x: Array, *, rng: Any = None) -> Payload:
        xp = module_of(x)
        blocks = self._blocks(xp.asarray(x, np.float32).ravel())
        peaks = abs(blocks).max(axis=1)
        shares = blocks / xp.where(peaks > 0, peaks, 1)[:, None]  # a block of zeros has no peak
        return self._to_codes(shares.ravel()[: x.size]), peaks

    def decode(self, payload: Payload, like: Array) -> Array:
        codes, peaks = payload
        values = self._blocks(self._to_shares(codes)) * peaks[:, None]
        return values.ravel()[: like.size].reshape(like.shape)

    def _blocks(self, flat: Array) -> Array:
        return in_rows(flat, min(self.block, max(flat.size, 1)))

    @abstractmethod
    def _to_codes(self, shares: Array) -> Array:
        """A byte for each number between -1 and 1."""

    @abstractmethod
    def _to_shares(self, codes: Array) -> Array: ...


class Int8(BlockScaled):
    """255 evenly spaced levels in each block: a value misses by 1/254 of the largest at most."""

    def _to_codes(self, shares: Array) -> Array:
        return array_module(shares).rint(shares * 127).astype(np.int8)

    def _to_shares(self, codes: Array) -> Array:
        return codes.astype(np.float32) / 127


class Float8(BlockScaled):
    """E4M3, with each block's largest value at 448: a sign, 4 bits of exponent and 3 of mantissa.

    The levels crowd towards zero, so a value misses by 1/16 of itself at most, down to 1/28,672
    of the largest. The bytes are those of `torch.float8_e4m3fn`.
    """

    def _to_codes(self, shares: Array) -> Array:
        xp, size = array_module(shares), abs(shares * 448)
        # Of float32's 23 bits of mantissa, round off 20, ties to even. Its exponent's bias is
        # 127, and ours is 7. Below 2**-6 there is no smaller exponent, and the steps are equal.
        bits = size.view(np.int32)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        codes = xp.where(size < 2**-6, xp.rint(size * 2**9).astype(np.int32), normal)
        return codes.astype(np.uint8) | (xp.signbit(shares).astype(np.uint8) << 7)

    def _to_shares(self, codes: Array) -> Array:
        return array_module(codes).asarray(_E4M3 / 448)[codes.astype(np.int32)]


#: What each of the 256 bytes stands for. Those for 480 mean NaN elsewhere, and are never sent.
_E4M3 = np.array(
    [
        sign * (mantissa / 8 + (exponent > 0)) * 2.0 ** (max(exponent, 1) - 7)
        for sign in (1, -1)
        for exponent in range(16)
        for mantissa in range(8)
    ],
    np.float32,
)
