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
from collab.compression.scheme import Vector


class FusedHalf(TwoStage):
    """Sends the same bytes as `TwoStage` without feedback, which takes the unusual calls."""

    def __init__(self, vector: Vector, compressor: Any) -> None:
        super().__init__(vector, compressor, ef21=False)
        self._wire = np.dtype(np.float16 if type(compressor) is Float16 else np.uint16)
        self._messages: tuple[Array, ...] | None = None

    def run(self, x: Operand, seed: tuple[int, ...], signature: tuple) -> None:
        if self._state or x.dtype == "float64":
            return super().run(x, seed, signature)
        from collab.compression._kernels.half import cpu

        vector, comm, flat = self.vector, self.vector.comm, x.flat()
        cpu.prepare(flat.dtype, self._wire)
        # A collective that fails half-way may yet write to its buffers, so they are then dropped.
        messages, self._messages = self._messages or self._new_messages(), None
        sent, received, reply, gathered = messages
        with vector.phase("encode"):
            if not cpu.convert(flat, sent.view(self._wire).reshape(-1)[: vector.size]):
                sent.fill(POISON)
        comm.alltoall(sent, out=received, signature=signature)
        with vector.phase("server"):
            served = reply.view(self._wire)[: vector.served(comm.rank)]
            if not cpu.average(received.view(self._wire), served):
                reply.fill(POISON)
        comm.allgather(reply, out=gathered)
        with vector.phase("decode"):
            self._finite = cpu.convert(gathered.view(self._wire).reshape(-1), flat)
            if not self._finite:
                flat.fill(0x7FC0 if x.dtype == "bfloat16" else np.nan)
            x.store(flat)
        self._messages = messages

    def _new_messages(self) -> tuple[Array, ...]:
        one = (2 * self.vector.served(0),)
        every = (self.vector.comm.size, *one)
        return tuple(np.zeros(shape, np.uint8) for shape in (every, every, one, every))
