"""Small messages between ranks, on a communicator that carries nothing else."""

import marshal
from collections.abc import Iterable
from typing import Any

import numpy as np
from mpi4py import MPI

_LARGEST_MESSAGE = 1 << 22
_BYTE = MPI.BYTE
_VERSION = 2  # later ones note which objects are shared, so equal values may differ in bytes

decode = marshal.loads


def encode(value: Any) -> bytes:
    return marshal.dumps(value, _VERSION)


class _ProbingInbox:
    """Stands in for a persistent receive from any source, where ranks are on several hosts.

    MPICH 5.0 on UCX never completes one whose message came over the network before it was posted.
    """

    def __init__(self, mpi: MPI.Intracomm, buffer: memoryview) -> None:
        self._mpi, self._buffer = mpi, buffer
        self._request: MPI.Request | None = None

    def Start(self) -> None:
        self._request = None

    def Test(self) -> bool:
        if self._request is None:
            if (message := self._mpi.Improbe()) is None:
                return False
            self._request = message.Irecv([self._buffer, _BYTE])
        return self._request.Test()


class Mailbox:
    """Never blocks, and keeps the order of the messages from any one rank.

    Messages are tuples of built-in types, since marshal is quicker than pickle.
    """

    def __init__(self, mpi: MPI.Intracomm) -> None:
        self._mpi = mpi
        self.unsent: list[MPI.Request] = []
        # Untouched pages cost no memory, and decoding stops at the end of the message.
        self._buffer = np.empty(_LARGEST_MESSAGE, np.uint8).data
        self._inbox: MPI.Prequest | _ProbingInbox
        neighbours = mpi.Split_type(MPI.COMM_TYPE_SHARED)
        if neighbours.size == mpi.size:
            self._inbox = mpi.Recv_init([self._buffer, MPI.BYTE], MPI.ANY_SOURCE)
        else:
            self._inbox = _ProbingInbox(mpi, self._buffer)
        neighbours.Free()
        self._inbox.Start()

    def send(self, message: tuple[Any, ...], ranks: Iterable[int]) -> None:
        data = marshal.dumps(message, _VERSION)
        for rank in ranks:
            request = self._mpi.Isend(data, rank)
            if not request.Test():
                self.unsent.append(request)

    def receive(self, tries: int = 1) -> tuple[Any, ...] | None:
        arrived = self._inbox.Test
        for _ in range(tries):
            if arrived():
                break
        else:
            while self.unsent and self.unsent[-1].Test():
                self.unsent.pop()
            return None
        message: tuple[Any, ...] = marshal.loads(self._buffer)
        self._inbox.Start()
        return message

    def has_unsent(self) -> bool:
        self.unsent = [request for request in self.unsent if not request.Test()]
        return bool(self.unsent)

    def close(self) -> None:
        if isinstance(self._inbox, MPI.Prequest):
            self._inbox.Cancel()
            self._inbox.Wait()
            self._inbox.Free()
