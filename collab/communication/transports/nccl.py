"""NCCL, through `cupy.cuda.nccl`. Work is queued on CuPy's current stream."""

import ctypes
import os
import socket
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from collab.communication import devices
from collab.communication.calls import MOVING, Steps
from collab.communication.dtypes import FLOATS, Array
from collab.communication.transports import HostTransport, Request

_REDUCIBLE = (*FLOATS, "int64", "int32", "int8", "uint64", "uint32", "uint8")
_OPS = {"sum": "SUM", "mean": "AVG", "prod": "PROD", "min": "MIN", "max": "MAX"}
_ID_BYTES = 128


def configure(rank: int, shared_gpu: bool, one_host: bool) -> None:
    """Set NCCL's environment, which it reads once, before the first communicator is made."""
    # Otherwise a communicator's first collective connects, and blocks until the peers make it.
    # They may be just as blocked in the first collective of another group.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    if one_host:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if shared_gpu and one_host:
        # NCCL refuses two ranks on one GPU unless it takes them for different hosts. They then
        # talk over sockets, slowly. NVIDIA does not support this.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-collab-{rank}"
        os.environ["NCCL_IB_DISABLE"] = "1"


def share_id(host: HostTransport, unique_id: bytes | None, peer: int | None = None) -> Steps[bytes]:
    """Pass an opaque NCCL id from the rank that has it: rank 0 to all, or one rank to `peer`."""
    buffer = np.frombuffer(bytearray(unique_id or _ID_BYTES), np.uint8)
    if peer is None:
        request = host.broadcast(buffer, 0, False)
    else:
        request = (host.recv if unique_id is None else host.send)(buffer, peer, False)
    while request is not None and not request.Test():
        yield MOVING
    return buffer.tobytes()


class _Background:
    def __init__(self, future: Future[Any]) -> None:
        self._future = future

    def Test(self) -> bool:
        if self._future.done():
            self._future.result()
        return self._future.done()


class _Lane:
    """One NCCL communicator, and a thread for its calls that block until a peer makes them too."""

    def __init__(self, device: str) -> None:
        self.nccl: Any = None
        self.sent_to: set[int] = set()
        self.received_from: set[int] = set()
        self._thread = ThreadPoolExecutor(1, "collab-nccl")
        self._device = devices.cupy().cuda.Device(devices.index_of(device))

    def run(self, function: Callable[[], Any]) -> Request:
        def on_device() -> None:
            self._device.use()
            function()

        return _Background(self._thread.submit(on_device))

    def close(self, abort: bool) -> None:
        if self.nccl is not None:
            (self.nccl.abort if abort else self.nccl.destroy)()
        self._thread.shutdown(wait=False)


class NcclTransport:
    """Each direction between two ranks has its own lane, so that messages never queue up."""

    name = "nccl"

    def __init__(self, host: HostTransport, device: str) -> None:
        from cupy.cuda import nccl

        if not nccl.available:
            raise RuntimeError("CuPy cannot load NCCL: run collab doctor, or use transport='mpi'")
        self._library = nccl
        self._host, self._device = host, device
        self.rank, self.size = host.rank, host.size
        self._lanes: dict[tuple[int, int] | None, _Lane] = {}

    def is_connected(self, pair: tuple[int, int] | None) -> bool:
        return pair in self._lanes

    def connect(self, pair: tuple[int, int] | None) -> Steps[None]:
        """Make the lane of all ranks, or of a (sender, receiver) pair."""
        size, rank = (self.size, self.rank) if pair is None else (2, pair.index(self.rank))
        peer = None if pair is None else pair[1 - rank]
        mine = self._library.get_unique_id() if rank == 0 else None
        unique_id = yield from share_id(self._host, mine, peer)
        lane = _Lane(self._device)

        def join() -> None:
            lane.nccl = self._library.NcclCommunicator(size, unique_id, rank)
            # Destroying it waits for the peers, so the garbage collector must never do that: at
            # exit each rank would take its communicators in an order of its own.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(lane.nccl))

        request = lane.run(join)
        while not request.Test():
            yield MOVING
        self._lanes[pair] = lane

    @property
    def _all(self) -> Any:
        return self._lanes[None].nccl

    def _reduction(self, dtype: str, op: str) -> tuple[int, int]:
        library = self._library
        return getattr(library, f"NCCL_{dtype.upper()}"), getattr(library, f"NCCL_{_OPS[op]}")

    def reduces(self, collective: str, dtype: str, op: str) -> bool:
        return dtype in _REDUCIBLE

    def allreduce(self, send: Array, recv: Array, dtype: str, op: str, block: bool) -> None:
        self._all.allReduce(
            send.data.ptr, recv.data.ptr, send.size, *self._reduction(dtype, op), _stream()
        )

    def reduce(self, send: Array, recv: Array, dtype: str, op: str, root: int, block: bool) -> None:
        target = send if recv is None else recv  # only the root's is written
        self._all.reduce(
            send.data.ptr, target.data.ptr, send.size, *self._reduction(dtype, op), root, _stream()
        )

    def reduce_scatter(self, send: Array, recv: Array, dtype: str, op: str, block: bool) -> None:
        self._all.reduceScatter(
            send.data.ptr, recv.data.ptr, recv.size, *self._reduction(dtype, op), _stream()
        )

    def broadcast(self, buffer: Array, root: int, block: bool) -> None:
        address = buffer.data.ptr
        self._all.broadcast(
            address, address, buffer.size, self._library.NCCL_UINT8, root, _stream()
        )

    def allgather(self, send: Array, recv: Array, block: bool) -> None:
        self._all.allGather(
            send.data.ptr, recv.data.ptr, send.size, self._library.NCCL_UINT8, _stream()
        )

    def gather(self, send: Array, recv: Array, root: int, block: bool) -> Request | None:
        return self._exchange({root: send}, self._rows(recv))

    def scatter(self, send: Array, recv: Array, root: int, block: bool) -> Request | None:
        return self._exchange(self._rows(send), {root: recv})

    def alltoall(self, send: Array, recv: Array, block: bool) -> Request | None:
        return self._exchange(self._rows(send), self._rows(recv))

    def _rows(self, buffer: Array) -> dict[int, Array]:
        return {} if buffer is None else dict(enumerate(buffer.reshape(self.size, -1)))

    def _exchange(self, sends: dict[int, Array], receives: dict[int, Array]) -> Request | None:
        lane, byte, stream = self._lanes[None], self._library.NCCL_UINT8, _stream()

        def queue() -> None:
            self._library.groupStart()
            try:
                for peer, row in sends.items():
                    lane.nccl.send(row.data.ptr, row.size, byte, peer, stream)
                for peer, row in receives.items():
                    lane.nccl.recv(row.data.ptr, row.size, byte, peer, stream)
            finally:
                self._library.groupEnd()

        if lane.sent_to.issuperset(sends) and lane.received_from.issuperset(receives):
            queue()
            return None
        # NCCL connects two ranks at their first message, and blocks until both have come to it.
        lane.sent_to.update(sends)
        lane.received_from.update(receives)
        return lane.run(queue)

    def send(self, buffer: Array, dest: int, block: bool) -> Request:
        lane, byte, stream = self._lanes[self.rank, dest], self._library.NCCL_UINT8, _stream()
        return lane.run(lambda: lane.nccl.send(buffer.data.ptr, buffer.size, byte, 1, stream))

    def recv(self, buffer: Array, source: int, block: bool) -> Request:
        lane, byte, stream = self._lanes[source, self.rank], self._library.NCCL_UINT8, _stream()
        return lane.run(lambda: lane.nccl.recv(buffer.data.ptr, buffer.size, byte, 0, stream))

    def close(self, abort: bool = False) -> None:
        """Closing a lane waits for its other ranks, so all take them in the same order."""
        for pair in sorted(self._lanes, key=lambda pair: pair or ()):
            self._lanes.pop(pair).close(abort)


def _stream() -> int:
    return int(devices.cupy().cuda.get_current_stream().ptr)
