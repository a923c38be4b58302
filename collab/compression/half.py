"""The two-stage mean in float16 or bfloat16 as three passes over host memory.

NumPy converts to and from float16 one value at a time, which costs more than a fast link saves.
"""

from typing import Any

import numpy as np

from collab.communication.arrays import Operand
from collab.communication.dtypes import Array
from collab.compression.codec import POISON
from collab.compression.compressors import Float16
from collab.compression.exchanges import TwoStage
from collab.compression.scheme import Job


class FusedHalf(TwoStage):
    """Sends the same bytes as `TwoStage` without feedback, which takes the unusual calls."""

    def __init__(self, job: Job, compressor: Any) -> None:
        super().__init__(job, compressor, ef21=False)
        self._wire = np.dtype(np.float16 if type(compressor) is Float16 else np.uint16)
        self._messages: tuple[Array, ...] | None = None

    def run(self, x: Operand, seed: tuple[int, ...], signature: tuple) -> None:
        if self._state or x.dtype == "float64":
            return super().run(x, seed, signature)
        from collab.compression import half_kernels

        job, comm, flat = self.job, self.job.comm, x.flat()
        half_kernels.prepare(flat.dtype, self._wire)
        # An abandoned collective may yet write to its buffers, so they are kept only on success.
        messages, self._messages = self._messages or self._new_messages(), None
        sent, received, reply, gathered = messages
        with job.phase("encode"):
            if not half_kernels.convert(flat, sent.view(self._wire).reshape(-1)[: job.size]):
                sent.fill(POISON)
        comm.alltoall(sent, out=received, signature=signature)
        with job.phase("server"):
            served = reply.view(self._wire)[: job.served(comm.rank)]
            if not half_kernels.average(received.view(self._wire), served):
                reply.fill(POISON)
        comm.allgather(reply, out=gathered)
        with job.phase("decode"):
            self._finite = half_kernels.convert(gathered.view(self._wire).reshape(-1), flat)
            if not self._finite:
                flat.fill(0x7FC0 if x.dtype == "bfloat16" else np.nan)
            x.store(flat)
        self._messages = messages

    def _new_messages(self) -> tuple[Array, ...]:
        one = (2 * self.job.served(0),)
        every = (self.job.comm.size, *one)
        return tuple(np.zeros(shape, np.uint8) for shape in (every, every, one, every))
