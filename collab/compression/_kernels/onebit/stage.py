"""How the fused kernels store an error.

The work is memory traffic, so the error itself is never written. A stage keeps the compensated
values c and their scale s, and the next call derives c - s * sign(c) while reading them. Adding
the error, packing the signs and summing for the scale are then a single pass.
"""

from typing import Any, NamedTuple

import numpy as np

from collab.communication.dtypes import Array

#: In place of a scale: the error is zero, whatever the values are.
NO_ERROR = -1.0
#: A row of `AdamStep.tensors`: the same fields as Tensor in adam.cu. `gradient` and `weights` are
#: addresses of contiguous float32 values, and weights of 0 leave the update to the caller.
TENSOR = np.dtype(
    [(name, np.int64) for name in ("start", "stop", "gradient", "weights")]
    + [(name, np.float64) for name in ("beta", "shrink", "step_size")]
)


class AdamStep(NamedTuple):
    """The tensors in the order of the flat state, and that state.

    exp_avg = compressed mean of (beta * exp_avg + (1 - beta) * gradient)
    weights = shrink * weights - step_size * exp_avg / denominator

    That mean is only signs and scales. If `packed` has rows, it is the last step's message, and is
    read in place of `exp_avg`. Unless `unpack` is set, `exp_avg` is not written either.
    """

    tensors: np.ndarray
    exp_avg: Array
    denominator: Array
    packed: Array
    unpack: bool


def aligned_zeros(count: int) -> np.ndarray:
    """Float32 zeros that begin on a cache line. NumPy asks for huge pages for a long array."""
    spare = np.zeros(count + 16, np.float32)
    return spare[-spare.ctypes.data % 64 // 4 :][:count]


class Side:
    def __init__(self, xp: Any, count: int, rows: int, blocks: int) -> None:
        padded = count + 32  # kernels may read a whole word from the last element on
        self.values = aligned_zeros(padded) if xp is np else xp.zeros(padded, np.float32)
        self.scales = xp.full((rows, blocks), NO_ERROR, np.float32)


class Stage:
    """The worker's or the server's compression: `count` values in `rows` chunks of `length`.

    A call reads `old` and writes `new`, and they swap only when it has succeeded. A row of a
    message is a chunk's signs followed by its scales.
    """

    def __init__(
        self, xp: Any, count: int, rows: int, length: int, block: int | None, rms: bool, keep: bool
    ) -> None:
        self.xp, self.count, self.rows, self.length = xp, count, rows, length
        self.rms, self.keep = rms, keep
        self.shared_scale = block is None
        self.block = max(min(int(block or length), length), 8)
        self.blocks = max(-(-length // self.block), 1)
        self.row_bytes = length // 8 + 4 * self.blocks
        self.old = Side(xp, count, rows, self.blocks)
        self.new = Side(xp, count, rows, self.blocks)

    def arrays(self) -> tuple[Array, ...]:
        """In the order in which the kernels take them."""
        return self.old.values, self.old.scales, self.new.values, self.new.scales

    def swap(self) -> None:
        self.old, self.new = self.new, self.old

    def error(self) -> Array:
        xp, values = self.xp, self.old.values[: self.count]
        scales = xp.repeat(self.old.scales, self.block, axis=1)[:, : self.length].ravel()
        scales = scales[: self.count]
        error = values - xp.where(values >= 0, scales, -scales)
        error[scales < 0] = 0
        return error

    def set_error(self, error: Array | None) -> None:
        if error is not None:
            self.old.values[: self.count] = self.xp.asarray(error)
        self.old.scales.fill(NO_ERROR if error is None else 0)
