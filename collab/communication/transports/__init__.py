"""Transports move contiguous one-dimensional buffers, and do nothing else."""

from typing import Protocol

from collab.communication.dtypes import Array


class Request(Protocol):
    def Test(self) -> bool:
        """Make progress and say whether the transfer is over, as mpi4py's requests do."""


class Transport(Protocol):
    """Each call returns a request, or None if it is over or ordered on the current CUDA stream.

    `block` permits a blocking call, and is the same on all ranks. Reductions get typed buffers,
    with `send is recv` for in place; the other calls get bytes. A buffer that a rank does not
    use is None.
    """

    name: str
    rank: int
    size: int

    def reduces(self, collective: str, dtype: str, op: str) -> bool:
        """Whether the library can be trusted with this reduction."""

    def allreduce(
        self, send: Array, recv: Array, dtype: str, op: str, block: bool
    ) -> Request | None: ...

    def reduce(
        self, send: Array, recv: Array, dtype: str, op: str, root: int, block: bool
    ) -> Request | None: ...

    def reduce_scatter(
        self, send: Array, recv: Array, dtype: str, op: str, block: bool
    ) -> Request | None: ...

    def broadcast(self, buffer: Array, root: int, block: bool) -> Request | None: ...

    def allgather(self, send: Array, recv: Array, block: bool) -> Request | None: ...

    def gather(self, send: Array, recv: Array, root: int, block: bool) -> Request | None: ...

    def scatter(self, send: Array, recv: Array, root: int, block: bool) -> Request | None: ...

    def alltoall(self, send: Array, recv: Array, block: bool) -> Request | None: ...

    def send(self, buffer: Array, dest: int, block: bool) -> Request | None: ...

    def recv(self, buffer: Array, source: int, block: bool) -> Request | None: ...

    def close(self, abort: bool = False) -> None:
        """Release the library's resources; with `abort`, despite unfinished transfers."""


class HostTransport(Transport, Protocol):
    def barrier(self, block: bool) -> Request | None: ...


def host_library_reduces(dtype: str, op: str) -> bool:
    """What MPI and Gloo all get right.

    They lack half precision, Open MPI saturates small integers where the others wrap, and the
    minimum or maximum of a NaN depends on the order, so it could differ from rank to rank.
    """
    if dtype in ("float32", "float64"):
        return op in ("sum", "prod")
    return dtype in ("int32", "int64")
