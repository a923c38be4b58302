"""The reducer for a compressor."""

from contextlib import ExitStack
from typing import Any, Literal, cast

import numpy as np

from collab.communication import Communicator
from collab.communication.dtypes import Array
from collab.compression._kernels.half.fused import FusedHalf
from collab.compression._kernels.onebit.fused import FusedOneBit
from collab.compression.compressor import describe, require_compressor
from collab.compression.compressors import BFloat16, Float16
from collab.compression.exchanges import Allgather, TwoStage
from collab.compression.onebit import OneBit, onebit_allreduce
from collab.compression.reducer import FeedbackReducer
from collab.compression.scheme import ArrayScheme, Scheme, State, Vector

_SCHEMES = {"two-stage": TwoStage, "allgather": Allgather}
#: Whether each mode keeps the worker's error, and the server's.
_FEEDBACK = {
    "off": (False, False),
    "worker": (True, False),
    "server": (False, True),
    "both": (True, True),
    "ef21": (True, True),
}


class CompressedAllreduce(FeedbackReducer):
    """Overwrites an array with its compressed mean over the ranks, the same bits on each.

    `error_feedback` is True ("both"), False ("off"), "worker", "server" or "ef21". `scheme` is
    "two-stage" or "allgather", which has no server and so no server error; the default is the
    compressor's own. `fused=False` runs plain array operations instead of kernels.

    If any rank has a non-finite value, all get NaN and the errors stay as they were.
    """

    def __init__(
        self,
        comm: Communicator,
        compressor: Any,
        *,
        error_feedback: bool | Literal["off", "worker", "server", "both", "ef21"] = True,
        scheme: str | None = None,
        seed: int = 0,
        fused: bool = True,
    ) -> None:
        require_compressor(compressor)
        feedback = {True: "both", False: "off"}.get(error_feedback, error_feedback)  # type: ignore[arg-type]
        if feedback not in _FEEDBACK:
            raise ValueError(
                f"error_feedback must be True, False or one of {', '.join(map(repr, _FEEDBACK))}, "
                f"not {error_feedback!r}"
            )
        if scheme is None:
            scheme = getattr(compressor, "scheme", "two-stage")
        if scheme not in _SCHEMES:
            raise ValueError(f"scheme must be 'two-stage' or 'allgather', not {scheme!r}")
        self.compressor, self.error_feedback, self.scheme = compressor, feedback, scheme
        self._fused = fused
        settings = f"{describe(compressor)}, error_feedback={feedback!r}, scheme={scheme!r}"
        super().__init__(comm, f"CompressedAllreduce({settings})", _FEEDBACK[feedback], seed)

    def residual(self) -> Array | None:
        owed = super().residual()
        if owed is not None and self.error_feedback == "ef21":
            owed.fill(0)  # its estimates catch up by themselves, so nothing is owed
        return owed

    def _is_two_stage(self, *kinds: type) -> bool:
        # Not isinstance: a subclass may encode differently from the kernels.
        classic = self.scheme == "two-stage" and self.error_feedback != "ef21"
        return classic and type(self.compressor) in kinds

    def _new_scheme(self, vector: Vector, shape: tuple[int, ...]) -> Scheme:
        compressor = self.compressor
        if self._is_two_stage(OneBit):
            if self._fused:
                return FusedOneBit(vector, compressor.block, compressor.scale)
            if compressor.block is None:
                return PlainOneBit(vector, compressor)
        only_rounds = self._is_two_stage(Float16, BFloat16) and self.error_feedback == "off"
        if only_rounds and self._fused and vector.xp is np:
            return FusedHalf(vector, compressor)
        return _SCHEMES[self.scheme](vector, compressor, self.error_feedback == "ef21")


class PlainOneBit(ArrayScheme):
    """Runs `onebit_allreduce`, standing in as its communicator to time what lies between calls."""

    def __init__(self, vector: Vector, onebit: OneBit) -> None:
        super().__init__(vector)
        self.rank, self.size = vector.comm.rank, vector.comm.size
        self._scale = onebit.scale
        self._phase = ExitStack()

    def step(
        self, x: Array, state: State, seed: tuple[int, ...], signature: tuple
    ) -> tuple[Array, State]:
        self._signature = signature
        errors = state.get("worker_error", 0), state.get("server_error", 0)
        with self._phase:
            self._phase.enter_context(self.vector.phase("encode"))
            mean, worker, server = onebit_allreduce(
                cast(Communicator, self), x, *errors, self._scale
            )
        return mean, {"worker_error": worker, "server_error": server}

    def alltoall(self, message: Array) -> Array:
        self._phase.close()
        received = self.vector.comm.alltoall(message, signature=self._signature)
        self._phase.enter_context(self.vector.phase("server"))
        return received

    def allgather(self, message: Array) -> Array:
        self._phase.close()
        gathered = self.vector.comm.allgather(message)
        self._phase.enter_context(self.vector.phase("decode"))
        return gathered
