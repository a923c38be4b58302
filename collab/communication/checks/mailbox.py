"""Small messages between ranks, on a communicator that carries nothing else."""

import marshal
from collections.abc import Iterable
from typing import Any

import numpy as np
from mpi4py import MPI

_LARGEST_MESSAGE = 1 << 22
_BYTE = MPI.BYTE
_VERSION = 2  # later ones keep a table of shared objects, which costs more than it saves here


class Mailbox:
    """Never blocks, and keeps the order of the messages from any one rank.

    Messages are tuples of built-in types, since marshal is quicker than pickle.
    """

    def __init__(self, mpi: MPI.Intracomm) -> None:
        self._mpi = mpi
        self._unsent: list[MPI.Request] = []
        # Untouched pages cost no memory, and decoding stops at the end of the message.
        self._buffer = np.empty(_LARGEST_MESSAGE, np.uint8).data
        self._inbox = mpi.Recv_init([self._buffer, MPI.BYTE], MPI.ANY_SOURCE)
        self._inbox.Start()

    def send(self, message: tuple[Any, ...], ranks: Iterable[int]) -> None:
        data = marshal.dumps(message, _VERSION)
        for rank in ranks:
            request = self._mpi.Isend((data, _BYTE), rank)
            if not request.Test():
                self._unsent.append(request)

    def receive(self, tries: int = 1) -> tuple[Any, ...] | None:
        arrived = self._inbox.Test
        for _ in range(tries):
            if arrived():
                break
        else:
            while self._unsent and self._unsent[-1].Test():
                self._unsent.pop()
            return None
        message: tuple[Any, ...] = marshal.loads(self._buffer)
        self._inbox.Start()
        return message

    def has_unsent(self) -> bool:
        self._unsent = [request for request in self._unsent if not request.Test()]
        return bool(self._unsent)

    def close(self) -> None:
        self._inbox.Cancel()
        self._inbox.Wait()
        self._inbox.Free()
