"""The 1-bit allreduce as three fused kernels around two collectives."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from collab.communication.arrays import Operand
from collab.communication.dtypes import Array
from collab.compression._kernels.onebit.stage import TENSOR, AdamStep, Stage
from collab.compression.scheme import FLOAT16_MAX, Scheme, State, Vector


class FusedOneBit(Scheme):
    def __init__(self, vector: Vector, block: int | None, scale: str) -> None:
        super().__init__(vector)
        comm, cut = vector.comm, (vector.chunk_length, block, scale == "rms")
        self._worker = Stage(vector.xp, vector.size, comm.size, *cut, vector.keep_worker)
        self._server = Stage(vector.xp, vector.served(comm.rank), 1, *cut, vector.keep_server)
        self._messages: tuple[Array, ...] | None = None
        self._keep_old = False

    @cached_property
    def _kernels(self) -> Any:
        return _load_kernels(self._worker, self._server)

    def run(self, x: Operand, seed: tuple[int, ...], signature: tuple) -> None:
        vector, worker, kernels = self.vector, self._worker, self._kernels
        # The kernels take contiguous arrays of up to 32 bits. Any other passes through the
        # side of the worker's stage that is idle, and so needs no memory of its own.
        direct = x.array.flags.c_contiguous and x.dtype != "float64"
        flat = x.array.reshape(-1) if direct else worker.new.values[: vector.size]
        kernels.prepare(flat.dtype)

        def encode(message: Array) -> None:
            if not direct:
                _widen(x, flat.reshape(x.shape))
            kernels.encode(flat, message)

        def decode(gathered: Array) -> None:
            out = flat
            if not direct:
                out = (
                    vector.xp.empty_like(flat)
                    if self._keep_old
                    else worker.old.values[: vector.size]
                )
            kernels.decode(gathered, out)
            self._swap()
            if not direct:
                _narrow(out.reshape(x.shape), x)
            x.store(x.array)

        self._exchange(encode, decode, signature)

    def run_adam(self, step: AdamStep, signature: tuple) -> None:
        """The same call on Adam's momentum, which is made and used without being stored between."""
        kernels = self._kernels
        ready = kernels.prepare_adam(step)

        def update(gathered: Array) -> None:
            kernels.update(gathered, ready)
            self._swap()

        self._exchange(partial(kernels.encode_momentum, ready), update, signature)

    def last_mean(self) -> Array:
        """A copy of the message that the last call ended with."""
        assert self._messages is not None
        return self._messages[-1].copy()

    def _exchange(self, encode: Callable, decode: Callable, signature: tuple) -> None:
        vector, comm = self.vector, self.vector.comm
        # A collective that fails half-way may yet write to its buffers, so they are then dropped.
        messages, self._messages = self._messages or _new_messages(self._worker), None
        sent, received, reply, gathered = messages
        if comm.size == 1 and not comm.log.ops:  # the collectives would only copy
            with vector.phase("encode"):
                encode(sent)
                self._kernels.serve(sent, gathered)
                decode(gathered)
        else:
            with vector.phase("encode"):
                encode(sent)
            comm.alltoall(sent, out=received, signature=signature)
            with vector.phase("server"):
                self._kernels.serve(received, reply)
            comm.allgather(reply, out=gathered)
            with vector.phase("decode"):
                decode(gathered)
        self._messages, self._keep_old = messages, False

    def _swap(self) -> None:
        # After non-finite input the last kernel has copied the old sides over the new ones, so
        # that the host can swap without waiting to hear from the device.
        self._worker.swap()
        self._server.swap()

    def undo_point(self) -> Callable[[], None]:
        old, self._keep_old = self._worker.old, True

        def undo() -> None:
            if self._worker.old is not old:
                self._swap()

        return undo

    def last_call_finite(self) -> bool:
        return bool(self._kernels.finite)

    def state(self) -> State:
        return {"worker_error": self._worker.error(), "server_error": self._server.error()}

    def load(self, state: State) -> None:
        self._worker.set_error(state.get("worker_error"))
        self._server.set_error(state.get("server_error"))

    def error_norms(self) -> tuple[float, float]:
        squared = self._kernels.squared_error
        return math.sqrt(squared(self._worker)), math.sqrt(squared(self._server))


def warm_up(dtype: np.dtype, xp: Any, adam: bool) -> None:
    stage = Stage(xp, count=8, rows=1, length=8, block=None, rms=True, keep=True)
    kernels = _load_kernels(stage, stage)
    kernels.prepare(np.dtype(np.float32) if dtype == np.float64 else dtype)
    kernels.squared_error(stage)
    if adam:
        values, nothing = stage.old.values, xp.zeros((0, 0), np.uint8)
        kernels.prepare_adam(AdamStep(np.zeros(0, TENSOR), values, values, nothing, True))


def _load_kernels(worker: Stage, server: Stage) -> Any:
    if worker.xp is np:
        from collab.compression._kernels.onebit.cpu import CpuKernels

        return CpuKernels(worker, server)
    from collab.compression._kernels.onebit.cuda import CudaKernels

    return CudaKernels(worker, server)


def _new_messages(worker: Stage) -> tuple[Array, ...]:
    one, every = (worker.row_bytes,), (worker.rows, worker.row_bytes)
    return tuple(worker.xp.zeros(shape, np.uint8) for shape in (every, every, one, every))


def _widen(x: Operand, out: Array) -> None:
    if x.dtype == "bfloat16":
        bits = out.view(np.uint32)
        bits[...] = x.array
        bits <<= 16
    else:
        with np.errstate(over="ignore"):
            out[...] = x.array


def _narrow(values: Array, x: Operand) -> None:
    """Round `values`, which it overwrites, into `x` with no temporary array."""
    if x.dtype == "bfloat16":
        bits = values.view(np.uint32)
        x.xp.right_shift(bits, 16, out=x.array, casting="unsafe")
        x.xp.bitwise_and(x.array, 1, out=x.array)  # ties go to the even neighbour
        bits += x.array
        bits += 0x7FFF
        values = x.xp.right_shift(bits, 16, out=bits)
    elif x.dtype == "float16":
        values.clip(-FLOAT16_MAX, FLOAT16_MAX, out=values)
    x.array[...] = values
