"""Groups of MPI ranks, with NCCL for their GPUs."""

import weakref
from collections import Counter
from itertools import chain
from typing import Any, cast

from mpi4py import MPI

from collab.communication.backends import Backend
from collab.communication.backends.mpi import (
    CudaAwareMpiBackend,
    MpiBackend,
    is_cuda_aware,
    library_name,
)
from collab.communication.backends.nccl import NcclBackend
from collab.communication.call.calls import Route
from collab.communication.call.options import Options
from collab.communication.checks.mpi import MpiMatcher
from collab.communication.device import Cuda
from collab.communication.groups import Group
from collab.communication.shared import SharedState


class MpiFactory:
    """Makes the MPI communicators of all groups, and keeps track of the living ones.

    They descend from one communicator that is used for nothing else, because one that has an
    abandoned collective can never be duplicated.
    """

    def __init__(self) -> None:
        self._parent = MPI.COMM_WORLD.Dup()
        self.groups: weakref.WeakValueDictionary[int, MpiGroup] = weakref.WeakValueDictionary()
        self.orphans: list[Backend] = []
        self.gpu_orphans: dict[int, tuple[int, Backend | None]] = {}  # with their groups' sizes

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
        for number, (size, backend) in sorted(self.gpu_orphans.copy().items()):
            if dropped[number] == size:
                del self.gpu_orphans[number]
                if backend is not None:
                    backend.close()

    def rebuild(self, shared: SharedState) -> None:
        """Give every group fresh backends. All ranks call this together."""
        mine = {number: group for number, group in self.groups.items() if not group.closed}
        known: dict[int, tuple[int, ...]] = {}
        for theirs in self._parent.allgather({n: group.members for n, group in mine.items()}):
            known.update(theirs)
        shared.broken = True  # the old backends may hold a peer's abandoned transfer
        self.orphans.clear()
        for number, members in sorted(known.items()):
            if shared.rank in members:
                fresh = MpiBackend(self.communicator(members))
                if number in mine:
                    mine[number].close_device_backend()
                    mine[number].use_host(fresh)
                else:
                    fresh.close()
        shared.broken = False


class MpiGroup(Group):
    host: MpiBackend
    matcher: MpiMatcher

    def __init__(
        self,
        shared: SharedState,
        number: int,
        name: str,
        members: tuple[int, ...],
        matcher: MpiMatcher,
        factory: MpiFactory,
    ) -> None:
        super().__init__(shared, number, name, members)
        self.matcher, self.factory = matcher, factory
        self._raw_is_lent = False
        self.use_host(MpiBackend(factory.communicator(members)))
        self._raw = MpiBackend(factory.communicator(members) if number else MPI.COMM_WORLD)
        factory.groups[number] = self
        factory.close_gpu_orphans(self.host.mpi)

    @property
    def mpi(self) -> Any:
        self._raw_is_lent = True
        return self._raw.mpi

    def direct_route(self, options: Options, is_message: bool) -> Route | None:
        automatic = options.transport == "auto" and not options.cuda_aware
        if options.transport == "nccl" or (automatic and not self.shared.shared_gpu):
            if self.device_backend is None:
                self.device_backend = NcclBackend(self.host, cast(Cuda, self.shared.device))
            label = "nccl (shared GPU)" if self.shared.shared_gpu else "nccl"
            return Route(self.device_backend, "nccl", label)
        if options.cuda_aware:
            backend = CudaAwareMpiBackend(self.host.mpi)
            return Route(backend, backend.name, backend.name)
        return None

    def check_options(self, options: Options) -> None:
        if options.cuda_aware and not is_cuda_aware():
            raise ValueError(
                f"cuda_aware=True needs a CUDA-aware MPI, and this {library_name()} is not: "
                "leave it off, and GPU arrays are staged through host memory"
            )

    def spawn(self, number: int, name: str, members: tuple[int, ...]) -> Group:
        return MpiGroup(self.shared, number, name, members, self.matcher, self.factory)

    def close(self) -> None:
        super().close()
        self._raw.close()

    def __del__(self) -> None:
        # Garbage is collected at any moment, so the freeing waits until the next group is made.
        if hasattr(self, "_raw") and not self.closed and not self.shared.broken:
            unused = [self.host, None if self._raw_is_lent else self._raw]
            self.factory.orphans.extend(filter(None, unused))
            self.factory.gpu_orphans[self.channel[0]] = self.size, self.device_backend
