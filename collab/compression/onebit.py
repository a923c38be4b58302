"""1-bit compression in plain array operations: the version to read, and the tests' oracle."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from collab.arguments import require_count
from collab.communication import Communicator
from collab.communication.device import named
from collab.communication.dtypes import Array, array_module
from collab.compression.compressor import Compressor, Payload, module_of


def onebit_allreduce(
    comm: Communicator,
    x: Array,
    worker_error: Array,
    server_error: Array | float,
    scale: str = "rms",
) -> tuple[Array, Array, Array]:
    """The mean of a float32 vector over the ranks, and both new errors. Errors start at 0."""
    xp, n = module_of(x), comm.size
    length = 8 * -(-x.size // (8 * n))  # of one rank's chunk, in whole bytes of signs

    def compress(values: Array, chunks: int) -> tuple[Array, Array]:
        size = magnitude(values, scale)  # one float32 stands for every |value|
        positive = xp.zeros(chunks * length, dtype=bool)
        positive[: values.size] = values >= 0
        signs = xp.packbits(positive).reshape(chunks, -1)
        message = xp.hstack([signs, xp.tile(size.view(xp.uint8), (chunks, 1))])
        return message, values - xp.where(values >= 0, size, -size)

    def decompress(message: Array) -> Array:
        positive = xp.unpackbits(message[:, :-4].ravel()).reshape(n, length)
        sizes = message[:, -4:].copy().view(xp.float32)
        return xp.where(positive, sizes, -sizes)

    # As a worker: add what earlier calls left out, and send chunk j to rank j.
    message, worker_error = compress(x + worker_error, chunks=n)
    received = decompress(comm.alltoall(message))

    # As the server of one chunk: average it, drop the padding, and compress once more.
    real = x[comm.rank * length :][:length].size
    average = (received / n).sum(axis=0)[:real]
    message, server_error = compress(average + server_error, chunks=1)

    mean = decompress(comm.allgather(message[0])).ravel()[: x.size]
    return mean, worker_error, server_error


def magnitude(values: Array, rule: str) -> Array:
    """The scale of each row of `values`, summed in float64 so that it cannot overflow."""
    xp = array_module(values)
    wide = abs(values.astype(xp.float64))
    terms = wide * wide if rule == "rms" else wide
    mean = terms.sum(axis=-1, keepdims=True) / max(values.shape[-1], 1)
    return (xp.sqrt(mean) if rule == "rms" else mean).astype(xp.float32)


@dataclass(frozen=True)
class OneBit(Compressor):
    """The sign of each element, packed eight to a byte, and a float32 scale.

    `scale` is "rms", which keeps the vector's length (DeepSpeed's rule), or "mean", the mean
    absolute value, which leaves the least error in one step (the textbook's). With `block`,
    a multiple of 8, every run of that many elements in a chunk has a scale of its own.
    """

    scale: str = "rms"
    block: int | None = None

    def __post_init__(self) -> None:
        if self.scale not in ("rms", "mean"):
            raise ValueError(f"scale must be 'rms' or 'mean', not {self.scale!r}")
        if self.block is not None:
            require_count("block", self.block, least=8)
            if self.block % 8:
                raise ValueError(
                    f"block must be a multiple of 8, as signs go eight to a byte, not {self.block}"
                )

    def encode(self, x: Array, *, rng: Any = None) -> Payload:
        xp, flat = module_of(x), x.ravel()
        return xp.packbits(flat >= 0), self._scales(flat)

    def encode_chunks(self, chunks: Sequence[Array], *, rng: Any = None) -> list[Payload]:
        if self.block is not None:
            return super().encode_chunks(chunks, rng=rng)
        xp = array_module(chunks[0])
        shared = self._scales(xp.concatenate(chunks))
        return [(xp.packbits(chunk >= 0), shared) for chunk in chunks]

    def decode(self, payload: Payload, like: Array) -> Array:
        signs, scales = payload
        xp = array_module(signs)
        if self.block is not None:
            scales = xp.repeat(scales, min(self.block, like.size))[: like.size]
        positive = xp.unpackbits(signs)[: like.size]
        return xp.where(positive, scales, -scales).reshape(like.shape)

    def _scales(self, flat: Array) -> Array:
        if self.block is None or flat.size <= self.block:
            return magnitude(flat, self.scale)
        whole = flat.size - flat.size % self.block
        scales = [magnitude(flat[:whole].reshape(-1, self.block), self.scale).ravel()]
        if whole < flat.size:
            scales.append(magnitude(flat[whole:], self.scale))
        return array_module(flat).concatenate(scales)

    @staticmethod
    def warm_up(dtype: str = "float32", device: str = "cpu", *, adam: bool = False) -> None:
        """Compile or load the fused kernels now, so that the first call need not. No ranks.

        With `adam`, also those of `OneBitAdam`'s step.
        """
        from collab.compression._kernels.onebit.fused import warm_up

        warm_up(np.dtype("uint16" if dtype == "bfloat16" else dtype), named(device).xp, adam)
