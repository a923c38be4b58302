"""Groups of torch.distributed ranks."""

from typing import Any

import torch.distributed as dist

from collab.communication.backends.torch import GlooBackend, TorchNcclBackend
from collab.communication.call.calls import Route
from collab.communication.call.options import Options
from collab.communication.checks.torch import TorchMatcher
from collab.communication.groups import Group
from collab.communication.shared import SharedState


class TorchGroup(Group):
    def __init__(
        self,
        shared: SharedState,
        number: int,
        name: str,
        members: tuple[int, ...],
        store: Any,
        has_nccl: bool,
    ) -> None:
        super().__init__(shared, number, name, members)
        self._store, self._has_nccl = store, has_nccl
        own_store = dist.PrefixStore(f"collab/{number}", store)
        self.use_host(GlooBackend(own_store, self.rank, self.size))
        self.matcher = TorchMatcher()
        if has_nccl:
            self.device_backend = TorchNcclBackend(own_store, self.rank, self.size)

    @property
    def mpi(self) -> Any:
        raise AttributeError("a communicator made by from_torch has no MPI: use collab.world()")

    def direct_route(self, options: Options, is_message: bool) -> Route | None:
        backend = self.device_backend
        if backend is None or is_message:
            return None
        return Route(backend, backend.name, backend.name)

    def check_options(self, options: Options) -> None:
        if options.transport == "mpi" or options.cuda_aware:
            raise ValueError("a communicator made by from_torch cannot use MPI")
        if options.transport == "nccl" and not self._has_nccl:
            raise ValueError("transport='nccl' needs a torch process group with the NCCL backend")

    def spawn(self, number: int, name: str, members: tuple[int, ...]) -> Group:
        return TorchGroup(self.shared, number, name, members, self._store, self._has_nccl)
