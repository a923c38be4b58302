"""The workspace: making it, calling through it, and giving it back."""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from collab.arguments import integer
from collab.communication.call.calls import Call, Route, Steps
from collab.communication.call.plans import Plan
from collab.communication.communicator import Communicator
from collab.communication.device import named
from collab.communication.symmetric import exchange, regions
from collab.costs.collectives import ALLGATHER, ALLREDUCE, Collective
from collab.costs.units import format_bytes, parse_bytes

_ALIGNMENT = 64


@dataclass(eq=False)
class _Lease:
    region: regions.Region
    holder: "weakref.ref[SymmetricWorkspace]"


# For each set of ranks, its workspaces in the order in which all those ranks made them. Freeing
# takes all of them, so one that was dropped without `close` waits here until the next is made.
_leases: dict[tuple[int, ...], list[_Lease | None]] = defaultdict(list)


class SymmetricWorkspace:
    """A buffer of `nbytes` on each rank of `comm`, which all of them read directly.

    It is an MPI shared window on the CPU and CUDA IPC on GPUs, so the ranks must be on one host.
    `device="cpu"` makes one for host arrays on ranks that have GPUs. All ranks make it together,
    and `close` it together. An array longer than `nbytes` passes through in pieces.
    """

    def __init__(self, comm: Communicator, nbytes: int | str, *, device: str | None = None) -> None:
        if not isinstance(comm, Communicator):
            raise TypeError(f"comm must be a Communicator, not {comm!r:.60}")
        asked = parse_bytes(nbytes) if isinstance(nbytes, str) else integer("nbytes", nbytes)
        if asked < 1:
            raise ValueError(f"nbytes must be above zero, not {nbytes!r}")
        if device is not None and str(device) not in ("cpu", comm.device):
            raise ValueError(f"device must be 'cpu' or this rank's {comm.device!r}, not {device!r}")
        if not hasattr(comm._group.host, "mpi"):
            raise ValueError(
                "symmetric memory is set up through MPI, and a communicator made by from_torch "
                "has none: use collab.world()"
            )
        self.comm, self.device = comm, str(device or comm.device)
        self.nbytes = -(-asked // _ALIGNMENT) * _ALIGNMENT
        self._leases = _leases[comm._group.members]
        self._region: regions.Region | None = None
        with self._together("SymmetricWorkspace", self.nbytes, named(self.device).kind) as mpi:
            self._free_dropped(mpi)
            self._region = regions.allocate(mpi, self.nbytes, named(self.device))
            self._number = len(self._leases)
            self._leases.append(_Lease(self._region, weakref.ref(self)))

    def allgather(
        self, x: Any, *, out: Any = None, async_op: bool = False, signature: Hashable = None
    ) -> Any:
        """As `Communicator.allgather`: each rank copies the others' `x` out of their buffers."""
        return self._call(ALLGATHER, x, out, None, async_op, signature)

    def allreduce(
        self,
        x: Any,
        op: str = "sum",
        *,
        out: Any = None,
        async_op: bool = False,
        signature: Hashable = None,
    ) -> Any:
        """As `Communicator.allreduce`, in one shot: each rank reads and combines every `x`."""
        return self._call(ALLREDUCE, x, out, op, async_op, signature)

    def close(self) -> None:
        """Give the memory back, after any calls that are under way. All ranks call this."""
        if self._region is None:
            return
        with self._together("close", self._name) as mpi:
            region, self._region = self._region, None
            self._leases[self._number] = None
            region.free(mpi)

    def __enter__(self) -> "SymmetricWorkspace":
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if kind is None:  # after an error, the other ranks may not be coming
            self.close()

    @property
    def _name(self) -> str:
        return f"symmetric workspace {self._number}"

    @contextmanager
    def _together(self, *what: Hashable) -> Iterator[Any]:
        """A block that runs on all ranks or on none, so that it may make blocking MPI calls."""
        comm = self.comm
        with comm.uninterrupted():
            comm._unrecorded.allgather(np.empty(0, np.uint8), signature=what)
            yield comm._group.host.mpi

    def _free_dropped(self, mpi: Any) -> None:
        mine = {n for n, lease in enumerate(self._leases) if lease and lease.holder() is None}
        for number in sorted(mine.intersection(*mpi.allgather(mine))):
            lease, self._leases[number] = self._leases[number], None
            assert lease is not None
            lease.region.free(mpi)

    def _call(
        self, row: Collective, x: Any, out: Any, op: str | None, async_op: bool, signature: Hashable
    ) -> Any:
        comm, region = self.comm, self._region
        if region is None:
            raise ValueError("this symmetric workspace has been closed")
        plan, options = Plan(row, comm.rank, comm.size, x, out, op), comm._options()
        if plan.like.on_device != (self.device != "cpu"):
            found = "on a GPU" if plan.like.on_device else "in host memory"
            raise ValueError(f"x is {found}, but this symmetric workspace is on {self.device}")
        if pacer := options.pacer:
            self._require_one_node(pacer.link.ranks_per_node)
        details = self._name if signature is None else (self._name, signature)
        traffic = partial(exchange.traffic_of, region)
        call = Call(comm._group, options, plan, not async_op, op, details)
        call.route = Route(comm._group.host, "symmetric", region.label, False, self._move, traffic)
        return comm._submit(call, async_op)

    def _move(self, call: Call) -> Steps[None]:
        """A method, so that a call under way keeps its workspace from counting as dropped."""
        return getattr(exchange, call.name)(self._region, call)

    def _require_one_node(self, ranks_per_node: int | None) -> None:
        members = self.comm._group.members
        if ranks_per_node and len({rank // ranks_per_node for rank in members}) > 1:
            raise ValueError(
                "symmetric memory needs all ranks on one host, and the emulated link puts these "
                f"on several (ranks_per_node={ranks_per_node})"
            )

    def __repr__(self) -> str:
        state = "closed" if self._region is None else f"{format_bytes(self.nbytes)} on each rank"
        return f"<SymmetricWorkspace of {self.comm.size} ranks on {self.device}: {state}>"

    def __reduce__(self) -> Any:
        raise TypeError("a SymmetricWorkspace belongs to its rank, and cannot be pickled")

    def __deepcopy__(self, memo: Any) -> "SymmetricWorkspace":
        return self  # so that a model that holds one can be copied
