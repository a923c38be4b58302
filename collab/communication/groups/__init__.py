"""A set of ranks and its transports. A `Communicator` keeps its group when those are replaced."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from collab.communication import devices
from collab.communication.arrays import Operand, Scalar
from collab.communication.calls import Channel, Options, Steps
from collab.communication.log import Log
from collab.communication.progress import Matcher, progress
from collab.communication.transports import HostTransport, Transport
from collab.errors import CollectiveError

# The libraries may still read and write the buffers of abandoned transfers, so these live on.
_abandoned: list[object] = []


def number_from(*origin: object) -> int:
    """A group's number, which its members derive alike from how the group came about."""
    return int.from_bytes(hashlib.blake2b(repr(origin).encode(), digest_size=7).digest())


@dataclass(eq=False)
class Family:
    """What a communicator shares with its subgroups."""

    rank: int
    device: str
    shared_gpu: bool
    remedy: str  # for a user whose transports are broken
    log: Log = field(init=False)
    options: Options = field(default_factory=Options)
    bytes_sent: int = 0
    broken: bool = False

    def __post_init__(self) -> None:
        self.log = Log(self.device)
        if self.device != "cpu":
            progress.device = self.device


class Route(NamedTuple):
    transport: Transport
    kind: str  # what the ranks must agree on
    label: str  # what the log says
    staged: bool = False  # device memory passes through pinned host memory


class Group(ABC):
    host: HostTransport
    matcher: Matcher

    def __init__(self, family: Family, number: int, name: str, members: tuple[int, ...]) -> None:
        self.family, self.name, self.members = family, name, members
        self.channel: Channel = (number,)
        self.rank, self.size = members.index(family.rank), len(members)
        self.peers = tuple(rank for rank in members if rank != family.rank)
        self.closed = False
        self.device_transport: Transport | None = None
        self._streams: dict[Channel, Any] = {}

    def require_usable(self) -> None:
        if self.closed:
            raise ValueError(f"group {self.name} has been closed")
        if self.family.broken:
            raise CollectiveError(
                f"an earlier call was given up while its data was moving: {self.family.remedy}"
            )

    def route(self, like: Operand | None, options: Options, is_message: bool) -> Route:
        host = self.host
        if like is None or not like.on_device:
            if options.transport == "nccl" and like is not None and not isinstance(like, Scalar):
                raise ValueError("transport='nccl' moves only arrays on a GPU; this one is not")
            return Route(host, host.name, host.name)
        found = f"cuda:{like.array.device.id}"
        if found != self.family.device:
            raise ValueError(f"the array is on {found}, but this rank uses {self.family.device}")
        direct = self.direct_route(options, is_message)
        return direct or Route(host, host.name, f"{host.name} (host-staged)", staged=True)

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

    def connect(self, transport: Transport, pair: tuple[int, int] | None) -> Steps[None]:
        """Set up whatever a transport leaves until its first use."""
        yield from ()

    def gpu(self) -> Any:
        return devices.cupy().cuda.Device(devices.index_of(self.family.device))

    def stream(self, channel: Channel) -> Any:
        if channel not in self._streams:
            with self.gpu():
                self._streams[channel] = devices.cupy().cuda.Stream(non_blocking=True)
        return self._streams[channel]

    def abandon(self, unfinished: object) -> None:
        _abandoned.append((unfinished, self.host))
        self.family.broken = True
        self.close_device_transport()

    def close_device_transport(self) -> None:
        if self.device_transport is not None:
            self.device_transport.close(abort=self.family.broken)
            self.device_transport = None

    def close(self) -> None:
        self.closed = True
        self.close_device_transport()
        self.host.close(abort=self.family.broken)
