"""Mapping every rank's buffer into every rank: an MPI shared window, or CUDA IPC.

The libraries' calls here block until all ranks make them. So each follows a checked call, with
interrupts held off, and whatever can fail on one rank alone is compared before anybody raises.
"""

import contextlib
import shutil
import socket
from typing import Any, Protocol

import numpy as np

from collab.communication.device import Cuda, Device, cgroups
from collab.communication.dtypes import Array
from collab.costs.units import format_bytes

_SHARED_FOLDER = "/dev/shm"


class Region(Protocol):
    label: str  # for the log
    buffers: list[Array]  # every rank's, as bytes

    def fence(self) -> None:
        """Keep this rank's reads and writes on their side of a barrier."""

    def free(self, mpi: Any) -> None:
        """All ranks call this, once none of them is reading."""


def allocate(mpi: Any, nbytes: int, device: Device) -> Region:
    """Every rank gets its region, or every rank gets the same error."""
    _require_one_host(mpi)
    return CudaIpc(mpi, nbytes, device) if isinstance(device, Cuda) else SharedWindow(mpi, nbytes)


def _require_one_host(mpi: Any) -> None:
    from mpi4py import MPI

    neighbours = mpi.Split_type(MPI.COMM_TYPE_SHARED)
    together = neighbours.size == mpi.size
    neighbours.Free()
    # Names too: containers on one machine may pass for one node, and still share no memory.
    hosts = list(dict.fromkeys(mpi.allgather(socket.gethostname())))
    if together and len(hosts) == 1:
        return
    where = f"are on {', '.join(hosts)}" if len(hosts) > 1 else "are on separate nodes, MPI says"
    raise ValueError(
        f"symmetric memory needs all ranks on one host, since they read each other's memory, and "
        f"these {where}: use the communicator's own collectives, or a subgroup for each host"
    )


class SharedWindow:
    label = "symmetric (shared window)"

    def __init__(self, mpi: Any, nbytes: int) -> None:
        from mpi4py import MPI

        # Asking for too much succeeds, and kills the rank that first touches the missing pages.
        room, place = cgroups.free_on_host(), "memory"
        with contextlib.suppress(OSError):
            room, place = min(
                (room, place), (shutil.disk_usage(_SHARED_FOLDER).free, _SHARED_FOLDER)
            )
        room, place = min(mpi.allgather((room, place)))
        if mpi.size * nbytes > room:
            raise ValueError(
                f"{mpi.size} buffers of {format_bytes(nbytes)} do not fit in {place}, where "
                f"{format_bytes(room)} is free: a smaller workspace takes long arrays in pieces"
            )
        own_pages = MPI.Info.Create({"alloc_shared_noncontig": "true"})
        self._window = MPI.Win.Allocate_shared(nbytes, 1, own_pages, mpi)
        own_pages.Free()
        self._window.Lock_all(MPI.MODE_NOCHECK)  # `Sync` is valid only while it is locked
        self.buffers = [
            np.asarray(self._window.Shared_query(rank)[0])[:nbytes] for rank in range(mpi.size)
        ]
        self.buffers[mpi.rank].fill(0)  # takes the pages now, and from this rank's NUMA node

    def fence(self) -> None:
        self._window.Sync()

    def free(self, mpi: Any) -> None:
        self.buffers = []
        self._window.Unlock_all()
        self._window.Free()


class CudaIpc:
    label = "symmetric (CUDA IPC)"

    def __init__(self, mpi: Any, nbytes: int, device: Cuda) -> None:
        self._device = device
        self._mapped: list[Array] = []
        with self._on_all_or_none(mpi, f"allocate {format_bytes(nbytes)} on its GPU"):
            own, handle = device.allocate_shared(nbytes)
        handles = mpi.allgather(handle)
        with self._on_all_or_none(mpi, "map the other GPUs (each must be visible, and a peer)"):
            for theirs in handles[: mpi.rank] + handles[mpi.rank + 1 :]:
                self._mapped.append(device.map_shared(theirs, nbytes))
        self.buffers = [*self._mapped[: mpi.rank], own, *self._mapped[mpi.rank :]]

    @contextlib.contextmanager
    def _on_all_or_none(self, mpi: Any, task: str) -> Any:
        problem = None
        try:
            yield
        except Exception as error:
            problem = f"rank {mpi.rank} could not {task}: {error}"
        if problems := list(filter(None, mpi.allgather(problem))):
            self.free(mpi)
            raise ValueError(f"symmetric memory is not to be had, as {problems[0]}")

    def fence(self) -> None:
        """Waiting for the stream has done it."""

    def free(self, mpi: Any) -> None:
        try:
            while self._mapped:
                self._device.unmap_shared(self._mapped.pop())
        finally:
            mpi.Barrier()  # memory must not be freed while a peer has it mapped
        self.buffers = []
