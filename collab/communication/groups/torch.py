"""Groups of torch.distributed ranks."""

from typing import Any

import torch.distributed as dist

from collab.communication.calls import Options
from collab.communication.checks.torch import TorchMatcher
from collab.communication.groups import Family, Group, Route
from collab.communication.transports.torch import GlooTransport, TorchNcclTransport


class TorchGroup(Group):
    def __init__(
        self,
        family: Family,
        number: int,
        name: str,
        members: tuple[int, ...],
        store: Any,
        has_nccl: bool,
    ) -> None:
        super().__init__(family, number, name, members)
        self._store, self._has_nccl = store, has_nccl
        own_store = dist.PrefixStore(f"collab/{number}", store)
        self.host = gloo = GlooTransport(own_store, self.rank, self.size)
        self.matcher = TorchMatcher(gloo, members, self.abandon)
        if has_nccl:
            self.device_transport = TorchNcclTransport(own_store, self.rank, self.size)

    @property
    def mpi(self) -> Any:
        raise AttributeError("a communicator made by from_torch has no MPI: use collab.world()")

    def direct_route(self, options: Options, is_message: bool) -> Route | None:
        transport = self.device_transport
        if transport is None or is_message:
            return None
        return Route(transport, transport.name, transport.name)

    def check_options(self, options: Options) -> None:
        if options.transport == "mpi" or options.cuda_aware:
            raise ValueError("a communicator made by from_torch cannot use MPI")
        if options.transport == "nccl" and not self._has_nccl:
            raise ValueError("transport='nccl' needs a torch process group with the NCCL backend")

    def spawn(self, number: int, name: str, members: tuple[int, ...]) -> Group:
        return TorchGroup(self.family, number, name, members, self._store, self._has_nccl)
