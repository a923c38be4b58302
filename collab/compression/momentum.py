"""A reducer's call on Adam's momentum, with the optimizer's arithmetic inside its kernels."""

from typing import Any

import numpy as np

from collab.communication.arrays import Operand
from collab.communication.dtypes import Array
from collab.compression._kernels.onebit.stage import AdamStep
from collab.compression.allreduce import CompressedAllreduce
from collab.compression.onebit import OneBit


def fuses_adam(reducer: Any) -> bool:
    return type(reducer) is CompressedAllreduce and reducer._fused and reducer._is_two_stage(OneBit)


class Momentum:
    """A flat `exp_avg`, which between steps may be held as the message that it arrived in.

    That is a 32nd of its size, and spares a step two of its nine passes over memory.
    """

    def __init__(self, exp_avg: Any, denominator: Any) -> None:
        self._exp_avg, self._denominator = Operand(exp_avg, writable=True), Operand(denominator)
        self._nothing = self._packed = self._exp_avg.xp.zeros((0, 0), np.uint8)
        self._onebit = OneBit()

    def step(self, reducer: CompressedAllreduce, tensors: np.ndarray, unpack: bool) -> bool:
        """Take an `AdamStep`; or, if any rank's is not finite, change nothing and return False."""
        exp_avg, packed = self._exp_avg, self._nothing
        step = AdamStep(tensors, exp_avg.array, self._denominator.array, self._packed, unpack)

        def run(scheme: Any, seed: tuple[int, ...], signature: tuple) -> None:
            nonlocal packed
            scheme.run_adam(step, signature)
            if not unpack:
                packed = scheme.last_mean()

        reducer._reduce(exp_avg, run)
        if not reducer.last_call_finite:
            return False
        self._packed, self._onebit = packed, reducer.compressor
        exp_avg.store(exp_avg.array)
        return True

    def unpack(self) -> None:
        """Bring `exp_avg` up to date. The next step reads it, and so sees any edits."""
        if not self._packed.size:
            return
        flat: Array = self._exp_avg.array
        signs = -(-flat.size // (8 * len(self._packed)))
        with self._exp_avg.on_stream():
            for rank, row in enumerate(self._packed):
                if (chunk := flat[8 * signs * rank : 8 * signs * (rank + 1)]).size:
                    scales = row[signs:].copy().view(np.float32)
                    chunk[...] = self._onebit.decode((row[:signs], scales), chunk)
        self._packed = self._nothing
