"""MPI, through mpi4py."""

import ctypes
from functools import cache
from typing import Any

from mpi4py import MPI

from collab.communication.backends import host_library_reduces
from collab.communication.call.calls import Call, Request
from collab.communication.dtypes import Array

_OPS = {"sum": MPI.SUM, "mean": MPI.SUM, "prod": MPI.PROD, "min": MPI.MIN, "max": MPI.MAX}
_TYPES = {"float64": MPI.DOUBLE, "float32": MPI.FLOAT, "int64": MPI.INT64_T, "int32": MPI.INT32_T}
# Messages pass unfinished collectives, so what each of these sends must not be taken for another's.
MESSAGE_TAG, EXCHANGE_TAG, SET_UP_TAG = range(3)


def _reduction(send: Array, recv: Array, call: Call) -> tuple[Any, Any, MPI.Op]:
    kind = _TYPES[call.dtype]
    source = MPI.IN_PLACE if send is recv else (send, kind)
    return source, None if recv is None else (recv, kind), _OPS[call.op]


def _tag(message: Call) -> int:
    return MESSAGE_TAG + 3 * message.tag


def _bytes(buffer: Array) -> Any:
    return None if buffer is None else (buffer, MPI.BYTE)


class _All(list[MPI.Request]):
    def Test(self) -> bool:
        return MPI.Request.Testall(self)


class MpiBackend:
    name = "mpi"
    counts_in_32_bits = votes_carry_payloads = True

    def __init__(self, mpi: MPI.Intracomm) -> None:
        self.mpi = mpi

    def _start(self, blocking: str, nonblocking: str, call: Call, *args: Any) -> Request | None:
        return getattr(self.mpi, blocking if call.may_block else nonblocking)(*args)

    @staticmethod
    def reduces(collective: str, dtype: str, op: str) -> bool:
        return host_library_reduces(dtype, op)

    def allreduce(self, send: Array, recv: Array, call: Call) -> Request | None:
        return self._start("Allreduce", "Iallreduce", call, *_reduction(send, recv, call))

    def reduce(self, send: Array, recv: Array, call: Call) -> Request | None:
        return self._start("Reduce", "Ireduce", call, *_reduction(send, recv, call), call.root)

    def reduce_scatter(self, send: Array, recv: Array, call: Call) -> Request | None:
        buffers = _reduction(send, recv, call)
        return self._start("Reduce_scatter_block", "Ireduce_scatter_block", call, *buffers)

    def broadcast(self, send: Array, recv: Array, call: Call) -> Request | None:
        return self._start("Bcast", "Ibcast", call, _bytes(send) or _bytes(recv), call.root)

    def allgather(self, send: Array, recv: Array, call: Call) -> Request | None:
        return self._start("Allgather", "Iallgather", call, _bytes(send), _bytes(recv))

    def gather(self, send: Array, recv: Array, call: Call) -> Request | None:
        return self._start("Gather", "Igather", call, _bytes(send), _bytes(recv), call.root)

    def scatter(self, send: Array, recv: Array, call: Call) -> Request | None:
        return self._start("Scatter", "Iscatter", call, _bytes(send), _bytes(recv), call.root)

    def alltoall(self, send: Array, recv: Array, call: Call) -> Request | None:
        return self._start("Alltoall", "Ialltoall", call, _bytes(send), _bytes(recv))

    def send(self, send: Array, recv: Array, call: Call) -> Request | None:
        return self._start("Ssend", "Issend", call, _bytes(send), call.root, _tag(call))

    def recv(self, send: Array, recv: Array, call: Call) -> Request | None:
        return self._start("Recv", "Irecv", call, _bytes(recv), call.root, _tag(call))

    def barrier(self, send: Array, recv: Array, call: Call) -> Request | None:
        return self._start("Barrier", "Ibarrier", call)

    def exchange(
        self,
        sends: dict[int, Array],
        receives: dict[int, Array],
        call: Call,
        tag: int = EXCHANGE_TAG,
    ) -> Request:
        requests = _All(self.mpi.Irecv(_bytes(part), peer, tag) for peer, part in receives.items())
        # Each rank starts with its successor, so that not all send to one rank first.
        for peer in sorted(sends, key=lambda peer: peer < call.group.rank):
            requests.append(self.mpi.Isend(_bytes(sends[peer]), peer, tag))
        return requests

    def close(self, abort: bool = False) -> None:
        # MPICH would deliver the unmatched messages of a freed communicator on the next new one.
        if not abort and self.mpi != MPI.COMM_NULL:
            self.mpi.Free()


class CudaAwareMpiBackend(MpiBackend):
    """Hands device memory straight to MPI, which knows nothing of streams."""

    name = "mpi (CUDA-aware)"
    votes_carry_payloads = False

    def _start(self, blocking: str, nonblocking: str, call: Call, *args: Any) -> Request | None:
        call.gpu.stream.synchronize()
        return super()._start(blocking, nonblocking, call, *args)

    def exchange(
        self,
        sends: dict[int, Array],
        receives: dict[int, Array],
        call: Call,
        tag: int = EXCHANGE_TAG,
    ) -> Request:
        call.gpu.stream.synchronize()
        return super().exchange(sends, receives, call, tag)

    @staticmethod
    def reduces(collective: str, dtype: str, op: str) -> bool:
        return False  # Open MPI's non-blocking reductions read device memory from the CPU


@cache
def is_cuda_aware() -> bool:
    """Both Open MPI and MPICH answer this under the same name."""
    query = getattr(ctypes.CDLL(MPI.__file__), "MPIX_Query_cuda_support", None)
    return query is not None and bool(query())


def library_name() -> str:
    vendor, version = MPI.get_vendor()
    return f"{vendor} {'.'.join(map(str, version))}"
