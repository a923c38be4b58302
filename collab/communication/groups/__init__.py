"""A set of ranks and its backends. A `Communicator` keeps its group when those are replaced."""

import hashlib
import threading
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

from collab.communication.arrays import Operand, Scalar
from collab.communication.backends import Backend
from collab.communication.call.calls import Call, Channel, Route
from collab.communication.call.options import Options
from collab.communication.call.progress import Matcher
from collab.communication.checks import wording
from collab.communication.device import HOST
from collab.communication.device.host import Stream
from collab.communication.shared import SharedState
from collab.errors import CollectiveError, PeerError

# The libraries may still read and write the buffers of abandoned transfers, so these live on.
_abandoned: list[object] = []


def number_from(*origin: object) -> int:
    """A group's number, which its members derive alike from how the group came about."""
    return int.from_bytes(hashlib.blake2b(repr(origin).encode(), digest_size=7).digest())


class Group(ABC):
    matcher: Matcher
    axis = ""  # of the mesh that it lies in, if any

    def __init__(
        self, shared: SharedState, number: int, name: str, members: tuple[int, ...]
    ) -> None:
        self.shared, self.name, self.members = shared, name, members
        self.channel: Channel = (number,)
        self.rank, self.size = members.index(shared.rank), len(members)
        self.peers = tuple(rank for rank in members if rank != shared.rank)
        self.closed = False
        self.callers: dict[Channel, int] = {}  # the thread that is in a call
        self.workers: dict[Channel, threading.Thread] = {}  # the latest that was not the cell's
        self.device_backend: Backend | None = None
        self._streams: dict[Channel, Stream] = {}
        shared.groups.add(self)

    def use_host(self, host: Any) -> None:
        self.host, self.host_route = host, Route(host, host.name, host.name)
        self.cargo_route = self.host_route if host.votes_carry_payloads else None

    def require_usable(self, moving: Call | None = None) -> None:
        if self.closed:
            raise ValueError(f"group {self.name} has been closed")
        if self.shared.broken and moving:
            raise wording.failure(moving, PeerError, self.shared.cause)
        if self.shared.broken:
            error = CollectiveError(f"{self.shared.cause}; {self.shared.remedy}")
            error.root_cause = self.shared.cause
            raise error

    def route(self, like: Operand | None, options: Options, is_message: bool) -> Route:
        if self.closed or self.shared.broken:
            self.require_usable()
        if like is None or like.device is HOST:
            if options.transport == "nccl" and like is not None and not isinstance(like, Scalar):
                raise ValueError("transport='nccl' moves only arrays on a GPU; this one is not")
            return self.host_route
        if like.device is not self.shared.device:
            raise ValueError(
                f"the array is on {like.device.name}, but this rank uses {self.shared.device.name}"
            )
        staged = replace(self.host_route, label=f"{self.host.name} (host-staged)", staged=True)
        return self.direct_route(options, is_message) or staged

    @abstractmethod
    def direct_route(self, options: Options, is_message: bool) -> Route | None:
        """The way for device memory that avoids the host, if the options lead to one."""

    @abstractmethod
    def check_options(self, options: Options) -> None: ...

    @abstractmethod
    def spawn(self, number: int, name: str, members: tuple[int, ...]) -> "Group":
        """Make a subgroup. Its members are all doing the same, so this may block."""

    @property
    @abstractmethod
    def mpi(self) -> Any: ...

    def stream(self, channel: Channel) -> Stream:
        if channel not in self._streams:
            self._streams[channel] = self.shared.device.new_stream()
        return self._streams[channel]

    def abandon(self, unfinished: object, error: BaseException) -> None:
        """Give up a transfer half-way. No call works until the backends have been replaced."""
        _abandoned.append((unfinished, self.host))
        if not self.shared.broken:
            self.shared.break_down(wording.why_leaving(self.shared.rank, error))
            self.matcher.tell_of_failure(self.shared.cause)

    def close_device_backend(self) -> None:
        if self.device_backend is not None:
            self.device_backend.close(abort=self.shared.broken)
            self.device_backend = None

    def close(self) -> None:
        self.closed = True
        self.close_device_backend()
        self.host.close(abort=self.shared.broken)
