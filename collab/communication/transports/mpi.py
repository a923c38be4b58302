"""MPI, through mpi4py."""

import ctypes
from functools import cache
from typing import Any

from mpi4py import MPI

from collab.communication import devices
from collab.communication.dtypes import Array
from collab.communication.transports import Request, host_library_reduces

_OPS = {"sum": MPI.SUM, "prod": MPI.PROD, "min": MPI.MIN, "max": MPI.MAX}
_TYPES = {"float64": MPI.DOUBLE, "float32": MPI.FLOAT, "int64": MPI.INT64_T, "int32": MPI.INT32_T}


def _reduction(send: Array, recv: Array, dtype: str, op: str) -> tuple[Any, Any, MPI.Op]:
    source = MPI.IN_PLACE if send is recv else [send, _TYPES[dtype]]
    return source, None if recv is None else [recv, _TYPES[dtype]], _OPS[op]


class MpiTransport:
    name = "mpi"

    def __init__(self, mpi: MPI.Intracomm) -> None:
        self.mpi = mpi
        self.rank, self.size = mpi.rank, mpi.size

    def _start(self, blocking: str, nonblocking: str, block: bool, *args: Any) -> Request | None:
        return getattr(self.mpi, blocking if block else nonblocking)(*args)

    def reduces(self, collective: str, dtype: str, op: str) -> bool:
        return host_library_reduces(dtype, op)

    def allreduce(
        self, send: Array, recv: Array, dtype: str, op: str, block: bool
    ) -> Request | None:
        return self._start("Allreduce", "Iallreduce", block, *_reduction(send, recv, dtype, op))

    def reduce(
        self, send: Array, recv: Array, dtype: str, op: str, root: int, block: bool
    ) -> Request | None:
        return self._start("Reduce", "Ireduce", block, *_reduction(send, recv, dtype, op), root)

    def reduce_scatter(
        self, send: Array, recv: Array, dtype: str, op: str, block: bool
    ) -> Request | None:
        return self._start(
            "Reduce_scatter_block",
            "Ireduce_scatter_block",
            block,
            *_reduction(send, recv, dtype, op),
        )

    def broadcast(self, buffer: Array, root: int, block: bool) -> Request | None:
        return self._start("Bcast", "Ibcast", block, buffer, root)

    def allgather(self, send: Array, recv: Array, block: bool) -> Request | None:
        return self._start("Allgather", "Iallgather", block, send, recv)

    def gather(self, send: Array, recv: Array, root: int, block: bool) -> Request | None:
        return self._start("Gather", "Igather", block, send, recv, root)

    def scatter(self, send: Array, recv: Array, root: int, block: bool) -> Request | None:
        return self._start("Scatter", "Iscatter", block, send, recv, root)

    def alltoall(self, send: Array, recv: Array, block: bool) -> Request | None:
        return self._start("Alltoall", "Ialltoall", block, send, recv)

    def send(self, buffer: Array, dest: int, block: bool) -> Request | None:
        return self._start("Ssend", "Issend", block, buffer, dest, 0)

    def recv(self, buffer: Array, source: int, block: bool) -> Request | None:
        return self._start("Recv", "Irecv", block, buffer, source, 0)

    def barrier(self, block: bool) -> Request | None:
        return self._start("Barrier", "Ibarrier", block)

    def close(self, abort: bool = False) -> None:
        # MPICH would deliver the unmatched messages of a freed communicator on the next new one.
        if not abort and self.mpi != MPI.COMM_NULL:
            self.mpi.Free()


class CudaAwareMpiTransport(MpiTransport):
    """Hands device memory straight to MPI, which knows nothing of streams."""

    name = "mpi (CUDA-aware)"

    def _start(self, blocking: str, nonblocking: str, block: bool, *args: Any) -> Request | None:
        devices.cupy().cuda.get_current_stream().synchronize()
        return super()._start(blocking, nonblocking, block, *args)

    def reduces(self, collective: str, dtype: str, op: str) -> bool:
        return False  # Open MPI's non-blocking reductions read device memory from the CPU


@cache
def is_cuda_aware() -> bool:
    """Both Open MPI and MPICH answer this under the same name."""
    query = getattr(ctypes.CDLL(MPI.__file__), "MPIX_Query_cuda_support", None)
    return query is not None and bool(query())


def library_name() -> str:
    vendor, version = MPI.get_vendor()
    return f"{vendor} {'.'.join(map(str, version))}"
