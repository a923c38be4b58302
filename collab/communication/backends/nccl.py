"""NCCL, through CuPy. Work is queued on the stream of its call."""

import ctypes
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any

import numpy as np

from collab.communication.backends import nccl_reduces
from collab.communication.backends.launch_order import LaunchOrder
from collab.communication.backends.mpi import SET_UP_TAG, MpiBackend
from collab.communication.call.calls import MOVING, WAITING, Call, Request, Steps
from collab.communication.call.progress import progress
from collab.communication.call.transfers import finish
from collab.communication.device import Cuda
from collab.communication.dtypes import Array

_OPS = {"sum": "SUM", "mean": "SUM", "prod": "PROD", "min": "MIN", "max": "MAX"}
_ID_BYTES = 128
_WATCH_SECONDS = 0.25
# So long does one half of a sendrecv wait for the other, whose peer may be waiting for this one.
HOLD_SECONDS = 0.1


def configure(rank: int, shared_gpu: bool, one_host: bool) -> None:
    """Set NCCL's environment, which it reads once, before the first communicator is made."""
    if one_host:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if shared_gpu and one_host:
        # NCCL refuses two ranks on one GPU unless it takes them for different hosts. They then
        # talk over sockets, slowly. NVIDIA does not support this.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-collab-{rank}"
        os.environ["NCCL_IB_DISABLE"] = "1"


def share_id(
    host: MpiBackend, unique_id: bytes | None, ranks: tuple[int, ...], call: Call
) -> Steps[bytes]:
    """Pass an opaque NCCL id from the first of `ranks`, which has it, to the others."""
    buffer = np.frombuffer(bytearray(unique_id or _ID_BYTES), np.uint8)
    sends, receives = (
        (dict.fromkeys(ranks[1:], buffer), {}) if unique_id else ({}, {ranks[0]: buffer})
    )
    yield from finish(host.exchange(sends, receives, call, SET_UP_TAG))
    return buffer.tobytes()


class _Done(Future[Any]):
    def Test(self) -> bool:
        return self.done() and self.result() is None


class _Helper:
    """A thread for NCCL's calls that may block until the peers make them.

    It is a daemon, and no pool's, as it stays in such a call for ever if a peer has failed.
    """

    def __init__(self, device: Cuda) -> None:
        self._queue: SimpleQueue[tuple[Callable[[], None], _Done] | None] = SimpleQueue()
        threading.Thread(
            target=self._serve, args=(device,), name="collab-nccl", daemon=True
        ).start()

    def run(self, function: Callable[[], None]) -> Request:
        self._queue.put((function, done := _Done()))
        return done

    def close(self) -> None:
        self._queue.put(None)

    def _serve(self, device: Cuda) -> None:
        device.make_current()
        for function, done in iter(self._queue.get, None):
            try:
                done.set_result(function())
            except BaseException as error:
                done.set_exception(error)
            del function


class NcclBackend:
    """One NCCL communicator for the group, made at its first collective, carries messages too.

    Two ranks that send to each other before that cannot wait for the rest, and make one for two.
    """

    name = "nccl"
    counts_in_32_bits = votes_carry_payloads = False
    order = LaunchOrder()  # of the whole process, since all groups share the GPU's queues

    def __init__(self, host: MpiBackend, device: Cuda) -> None:
        self._library, self._host = device.nccl(), host
        self._rank, self._everyone = host.mpi.rank, tuple(range(host.mpi.size))
        self._communicators: dict[tuple[int, ...], Any] = {}
        self._helper = _Helper(device)
        # A kernel can wait for a rank that has failed while this one is in no call of ours.
        progress.watch_every = _WATCH_SECONDS
        progress.wake()

    def in_order(self, call: Call, move: Callable[[Call], Steps[None]]) -> Steps[None]:
        """Wait for the call's turn, and hold it until all its kernels are launched."""
        while call in self.order and not self.order.are_next(call):
            yield MOVING
        calls = [call]
        if not (call.plan.row.is_message and call.peers):
            yield from self._connect(call)
            yield from move(call)
        elif call in self.order:  # unless its other half has taken it along
            calls += yield from self._other_half(call)
            for each in calls:
                yield from self._connect(each)
            work = [
                job for c in calls for job in self._jobs(c.plan.outgoing(), c.plan.incoming(), c)
            ]
            yield from finish(self._launch(*work))
        for each in calls:
            self.order.leave(each)

    def _other_half(self, call: Call) -> Steps[list[Call]]:
        """A sendrecv's halves run side by side only as one group, so one waits for the other."""
        other, deadline = call.other_half, perf_counter() + HOLD_SECONDS
        if not (other and other.gpu and other.route.kind == self.name and other.plan.size):
            return []
        if not call.offers[call.peers[0]]:  # a plain send or recv, which must not be kept waiting
            return []
        while other.gpu and not other.committed and perf_counter() < deadline:
            yield WAITING
        return [other] if other.committed and self.order.are_next(call, other) else []

    def _ranks_of(self, call: Call) -> tuple[int, ...]:
        """Of its communicator. Both ends of a message come to it after the same calls."""
        if not call.plan.row.is_message or self._everyone in self._communicators:
            return self._everyone
        return tuple(sorted({self._rank, call.root or 0}))

    def _connect(self, call: Call) -> Steps[None]:
        ranks = self._ranks_of(call)
        if ranks in self._communicators or not (call.peers or call.plan.n == 1):
            return
        mine = self._library.get_unique_id() if self._rank == ranks[0] else None
        unique_id = yield from share_id(self._host, mine, ranks, call)

        def join() -> None:
            made = self._library.NcclCommunicator(len(ranks), unique_id, ranks.index(self._rank))
            # Destroying it waits for the peers, so the garbage collector must never do that: at
            # exit each rank would take its communicators in an order of its own.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(made))
            self._communicators[ranks] = made

        yield from finish(self._helper.run(join))

    def _launch(self, *jobs: Callable[[], None]) -> Request | None:
        """NCCL connects ranks when it first needs to, and blocks until they have all come.

        They may first need this rank's vote on another call, so with any under way it must not.
        """

        def as_one_group() -> None:
            self._library.groupStart()
            try:
                for job in jobs:
                    job()
            finally:
                self._library.groupEnd()

        if progress.outstanding > 1:
            return self._helper.run(as_one_group)
        as_one_group()
        return None

    def _collective(
        self, name: str, send: Array, recv: Array, call: Call, *rest: Any
    ) -> Request | None:
        method = getattr(self._communicators[self._everyone], name)
        source, target = (recv if send is None else send), (send if recv is None else recv)
        return self._launch(
            partial(method, source.data.ptr, target.data.ptr, *rest, call.gpu.stream.ptr)
        )

    def _reduction(self, call: Call) -> tuple[int, int]:
        names = (call.dtype.upper(), _OPS[call.op])
        kind, op = (getattr(self._library, f"NCCL_{name}") for name in names)
        return kind, op

    @staticmethod
    def reduces(collective: str, dtype: str, op: str) -> bool:
        return nccl_reduces(dtype, op)

    def allreduce(self, send: Array, recv: Array, call: Call) -> Request | None:
        return self._collective("allReduce", send, recv, call, send.size, *self._reduction(call))

    def reduce(self, send: Array, recv: Array, call: Call) -> Request | None:
        how = (send.size, *self._reduction(call), call.root)
        return self._collective("reduce", send, recv, call, *how)

    def reduce_scatter(self, send: Array, recv: Array, call: Call) -> Request | None:
        return self._collective(
            "reduceScatter", send, recv, call, recv.size, *self._reduction(call)
        )

    def broadcast(self, send: Array, recv: Array, call: Call) -> Request | None:
        how = (call.plan.size, self._library.NCCL_UINT8, call.root)
        return self._collective("broadcast", send, recv, call, *how)

    def allgather(self, send: Array, recv: Array, call: Call) -> Request | None:
        return self._collective(
            "allGather", send, recv, call, send.nbytes, self._library.NCCL_UINT8
        )

    def exchange(
        self, sends: dict[int, Array], receives: dict[int, Array], call: Call
    ) -> Request | None:
        return self._launch(*self._jobs(sends, receives, call))

    def _jobs(
        self, sends: dict[int, Array], receives: dict[int, Array], call: Call
    ) -> list[Callable[[], None]]:
        ranks, byte = self._ranks_of(call), self._library.NCCL_UINT8
        nccl, stream = self._communicators[ranks], call.gpu.stream.ptr
        return [
            partial(method, part.data.ptr, part.nbytes, byte, ranks.index(peer), stream)
            for method, parts in ((nccl.send, sends), (nccl.recv, receives))
            for peer, part in parts.items()
        ]

    def close(self, abort: bool = False) -> None:
        """Closing a communicator waits for its other ranks, so all take them in the same order."""
        for ranks in sorted(self._communicators):
            nccl = self._communicators.pop(ranks)
            nccl.abort() if abort else nccl.destroy()
        self._helper.close()
