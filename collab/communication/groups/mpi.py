"""Groups of MPI ranks, with NCCL for their GPUs."""

import weakref
from collections import Counter
from itertools import chain
from typing import Any

from mpi4py import MPI

from collab.communication.calls import Options, Steps
from collab.communication.checks.mpi import MpiMatcher
from collab.communication.groups import Family, Group, Route
from collab.communication.transports import Transport
from collab.communication.transports.mpi import (
    CudaAwareMpiTransport,
    MpiTransport,
    is_cuda_aware,
    library_name,
)
from collab.communication.transports.nccl import NcclTransport


class Nursery:
    """Makes the MPI communicators of all groups, and keeps track of the living ones.

    They descend from one communicator that is used for nothing else, because one that has an
    abandoned collective can never be duplicated.
    """

    def __init__(self) -> None:
        self._parent = MPI.COMM_WORLD.Dup()
        self.groups: weakref.WeakValueDictionary[int, MpiGroup] = weakref.WeakValueDictionary()
        self.orphans: list[Transport] = []
        self.gpu_orphans: dict[int, tuple[int, Transport | None]] = {}  # with their groups' sizes

    def communicator(self, members: tuple[int, ...]) -> MPI.Intracomm:
        # MPICH has room for about 2000, and a re-run cell makes new groups without closing any.
        while self.orphans:
            self.orphans.pop().close()
        everyone = self._parent.Get_group()
        chosen = everyone.Incl(members)
        try:
            return self._parent.Create_group(chosen)
        finally:
            chosen.Free()
            everyone.Free()

    def close_gpu_orphans(self, mpi: MPI.Intracomm) -> None:
        """Closing waits for NCCL's other ranks, so it is done once all have dropped the group."""
        dropped = Counter(chain.from_iterable(mpi.allgather(list(self.gpu_orphans))))
        for number, (size, transport) in sorted(self.gpu_orphans.copy().items()):
            if dropped[number] == size:
                del self.gpu_orphans[number]
                if transport is not None:
                    transport.close()

    def rebuild(self, family: Family) -> None:
        """Give every group fresh transports. All ranks call this together."""
        mine = {number: group for number, group in self.groups.items() if not group.closed}
        known: dict[int, tuple[int, ...]] = {}
        for theirs in self._parent.allgather({n: group.members for n, group in mine.items()}):
            known.update(theirs)
        family.broken = True  # the old transports may hold a peer's abandoned transfer
        self.orphans.clear()
        for number, members in sorted(known.items()):
            if family.rank in members:
                fresh = MpiTransport(self.communicator(members))
                if number in mine:
                    mine[number].close_device_transport()
                    mine[number].host = fresh
                else:
                    fresh.close()
        family.broken = False


class MpiGroup(Group):
    host: MpiTransport
    matcher: MpiMatcher

    def __init__(
        self,
        family: Family,
        number: int,
        name: str,
        members: tuple[int, ...],
        matcher: MpiMatcher,
        nursery: Nursery,
    ) -> None:
        super().__init__(family, number, name, members)
        self.matcher, self.nursery = matcher, nursery
        self._raw_is_lent = False
        self.host = MpiTransport(nursery.communicator(members))
        self._raw = MpiTransport(nursery.communicator(members) if number else MPI.COMM_WORLD)
        nursery.groups[number] = self
        nursery.close_gpu_orphans(self.host.mpi)

    @property
    def mpi(self) -> Any:
        self._raw_is_lent = True
        return self._raw.mpi

    def direct_route(self, options: Options, is_message: bool) -> Route | None:
        automatic = options.transport == "auto" and not options.cuda_aware
        if options.transport == "nccl" or (automatic and not self.family.shared_gpu):
            if self.device_transport is None:
                self.device_transport = NcclTransport(self.host, self.family.device)
            label = "nccl (shared GPU)" if self.family.shared_gpu else "nccl"
            return Route(self.device_transport, "nccl", label)
        if options.cuda_aware:
            transport = CudaAwareMpiTransport(self.host.mpi)
            return Route(transport, transport.name, transport.name)
        return None

    def check_options(self, options: Options) -> None:
        if options.cuda_aware and not is_cuda_aware():
            raise ValueError(
                f"cuda_aware=True needs a CUDA-aware MPI, and this {library_name()} is not: "
                "leave it off, and GPU arrays are staged through host memory"
            )

    def connect(self, transport: Transport, pair: tuple[int, int] | None) -> Steps[None]:
        if isinstance(transport, NcclTransport) and not transport.is_connected(pair):
            yield from transport.connect(pair)

    def spawn(self, number: int, name: str, members: tuple[int, ...]) -> Group:
        return MpiGroup(self.family, number, name, members, self.matcher, self.nursery)

    def close(self) -> None:
        super().close()
        self._raw.close()

    def __del__(self) -> None:
        # Garbage is collected at any moment, so the freeing waits until the next group is made.
        if hasattr(self, "_raw") and not self.closed and not self.family.broken:
            unused = [self.host, None if self._raw_is_lent else self._raw]
            self.nursery.orphans.extend(filter(None, unused))
            self.nursery.gpu_orphans[self.channel[0]] = self.size, self.device_transport
