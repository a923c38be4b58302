"""torch.distributed: Gloo for host memory and its own NCCL backend for GPUs."""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from collab.communication import devices
from collab.communication.arrays import as_kind
from collab.communication.dtypes import FLOATS, Array
from collab.communication.transports import Request, host_library_reduces
from collab.errors import PeerError

_OPS = {"sum": "SUM", "mean": "AVG", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}


def _wait(work: Any) -> None:
    try:
        work.wait()
    except RuntimeError as error:
        raise PeerError(f"torch.distributed lost a rank or timed out: {error}") from error


class _Polled:
    def __init__(self, work: Any) -> None:
        self._work = work

    def Test(self) -> bool:
        if not self._work.is_completed():
            return False
        _wait(self._work)
        return True


class _Awaited:
    """Gloo's sends and receives complete only inside `wait`, so a thread has to sit there."""

    def __init__(self, work: Any) -> None:
        self._error: PeerError | None = None
        self._thread = threading.Thread(target=self._wait, args=(work,), daemon=True)
        self._thread.start()

    def _wait(self, work: Any) -> None:
        try:
            _wait(work)
        except PeerError as error:
            self._error = error

    def Test(self) -> bool:
        finished = not self._thread.is_alive()
        if finished and self._error is not None:
            raise self._error
        return finished


def _tensor(array: Array, dtype: str = "uint8") -> torch.Tensor:
    if not getattr(array.flags, "writeable", True):
        array = array.copy()  # torch has no read-only tensors
    return as_kind(array, "torch", dtype)


class _TorchTransport:
    """Each has a backend of its own, so its calls never pair with those of the user or of DDP."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.rank: int = backend.rank()
        self.size: int = backend.size()

    def _stream(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _start(self, method: str, block: bool, *args: Any) -> Request | None:
        with self._stream():
            work = getattr(self._backend, method)(*args)
            if not block:
                return _Polled(work)
            _wait(work)
            return None

    @staticmethod
    def _options(kind: Any, op: str | None = None, root: int | None = None) -> Any:
        options = kind()
        if op is not None:
            options.reduceOp = getattr(dist.ReduceOp, _OPS[op])
        if root is not None:
            options.rootRank = root
        return options

    def _rows(self, buffer: Array, dtype: str = "uint8") -> list[list[torch.Tensor]]:
        return [] if buffer is None else [list(_tensor(buffer, dtype).view(self.size, -1))]

    def allreduce(
        self, send: Array, recv: Array, dtype: str, op: str, block: bool
    ) -> Request | None:
        if recv is not send:
            recv[...] = send
        options = self._options(dist.AllreduceOptions, op)
        return self._start("allreduce", block, [_tensor(recv, dtype)], options)

    def reduce(
        self, send: Array, recv: Array, dtype: str, op: str, root: int, block: bool
    ) -> Request | None:
        if recv is None:
            recv = send.copy()  # Gloo uses every rank's buffer for partial sums
        elif recv is not send:
            recv[...] = send
        options = self._options(dist.ReduceOptions, op, root)
        return self._start("reduce", block, [_tensor(recv, dtype)], options)

    def reduce_scatter(
        self, send: Array, recv: Array, dtype: str, op: str, block: bool
    ) -> Request | None:
        options = self._options(dist.ReduceScatterOptions, op)
        pieces = self._rows(send, dtype)
        return self._start("reduce_scatter", block, [_tensor(recv, dtype)], pieces, options)

    def broadcast(self, buffer: Array, root: int, block: bool) -> Request | None:
        options = self._options(dist.BroadcastOptions, root=root)
        return self._start("broadcast", block, [_tensor(buffer)], options)

    def allgather(self, send: Array, recv: Array, block: bool) -> Request | None:
        return self._start("allgather", block, self._rows(recv), [_tensor(send)])

    def gather(self, send: Array, recv: Array, root: int, block: bool) -> Request | None:
        options = self._options(dist.GatherOptions, root=root)
        return self._start("gather", block, self._rows(recv), [_tensor(send)], options)

    def scatter(self, send: Array, recv: Array, root: int, block: bool) -> Request | None:
        options = self._options(dist.ScatterOptions, root=root)
        return self._start("scatter", block, [_tensor(recv)], self._rows(send), options)

    def alltoall(self, send: Array, recv: Array, block: bool) -> Request | None:
        options = dist.AllToAllOptions()
        return self._start("alltoall_base", block, _tensor(recv), _tensor(send), [], [], options)

    def send(self, buffer: Array, dest: int, block: bool, tag: int = 0) -> Request | None:
        return self._message(self._backend.send([_tensor(buffer)], dest, tag), block)

    def recv(self, buffer: Array, source: int, block: bool, tag: int = 0) -> Request | None:
        return self._message(self._backend.recv([_tensor(buffer)], source, tag), block)

    def _message(self, work: Any, block: bool) -> Request | None:
        if not block:
            return _Awaited(work)
        _wait(work)
        return None


class GlooTransport(_TorchTransport):
    name = "gloo"

    def __init__(self, store: Any, rank: int, size: int) -> None:
        store = dist.PrefixStore("gloo", store)
        super().__init__(dist.ProcessGroupGloo(store, rank, size, dist.default_pg_timeout))

    def reduces(self, collective: str, dtype: str, op: str) -> bool:
        # Gloo's reduce-scatter is a whole allreduce, and cannot be polled.
        return collective != "reduce_scatter" and host_library_reduces(dtype, op)

    def barrier(self, block: bool) -> Request | None:
        return self._start("barrier", block)

    def close(self, abort: bool = False) -> None:
        if not abort:  # destroying it would wait for the unfinished work
            self._backend = None


class TorchNcclTransport(_TorchTransport):
    """Collectives only: torch queues both directions between two ranks on one stream."""

    name = "torch-nccl"

    def __init__(self, store: Any, rank: int, size: int) -> None:
        store, options = dist.PrefixStore("nccl", store), dist.ProcessGroupNCCL.Options()
        super().__init__(dist.ProcessGroupNCCL(store, rank, size, options))

    def reduces(self, collective: str, dtype: str, op: str) -> bool:
        return dtype in (*FLOATS, "int64", "int32", "int8", "uint8")

    def _stream(self) -> AbstractContextManager[Any]:
        address = devices.cupy().cuda.get_current_stream().ptr
        return torch.cuda.stream(
            torch.cuda.ExternalStream(address) if address else torch.cuda.default_stream()
        )

    def _start(self, method: str, block: bool, *args: Any) -> Request | None:
        return super()._start(method, True, *args)  # waiting only orders the streams

    def close(self, abort: bool = False) -> None:
        if self._backend is not None:
            (self._backend.abort if abort else self._backend.shutdown)()
        self._backend = None
