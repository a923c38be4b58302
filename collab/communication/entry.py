"""The ways to get a first communicator. MPI and torch load only when they are asked for."""

import os
import secrets
import socket
import weakref
from collections.abc import Callable
from ipaddress import IPv4Address
from typing import Any

from collab.communication import device
from collab.communication.communicator import Communicator
from collab.communication.device.cuda import index_in_torch
from collab.communication.groups import number_from
from collab.communication.shared import SharedState
from collab.communication.unseen import warn_of_unseen_traffic

_of_torch_group: "weakref.WeakKeyDictionary[Any, Communicator]" = weakref.WeakKeyDictionary()
#: During a dry run, this gives the communicator that stands in for the world.
stand_in: Callable[[], Communicator] | None = None


def world() -> Communicator:
    """The communicator of all ranks, in an engine or under plain `mpiexec`."""
    if stand_in is not None:
        return stand_in()
    from collab.communication.mpi_world import mpi_world

    return mpi_world().world


def from_torch(group: Any = None) -> Communicator:
    """A communicator of a torch.distributed group, by default the world. Its ranks all call it."""
    import torch.distributed as dist

    from collab.communication.groups.torch import TorchGroup

    if not dist.is_initialized():
        raise RuntimeError(
            "torch.distributed is not set up: call collab.init_torch() in the engines, "
            "or torch.distributed.init_process_group() under torchrun"
        )
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"this rank is not a member of a process group {group!r}")
    if isinstance(own := getattr(group, "comm", None), Communicator):  # on collab's own backend
        return own
    known = _of_torch_group.get(group)
    if known is not None and not known._group.closed:
        return known

    store = group.get_group_store()
    rank, members = dist.get_rank(), tuple(dist.get_process_group_ranks(group))
    generation = store.add(f"collab/generation/{rank}", 1)
    number = number_from(group.group_name, generation)
    wants_nccl = "nccl" in dist.get_backend_config(group)
    index = index_in_torch(even_if_unused=wants_nccl)
    place, has_nccl = (
        device.HOST if index is None else device.gpu(index),
        wants_nccl and index is not None,
    )
    remedy = "close() the communicator on every rank, and call collab.from_torch() again"
    job = store.compare_set("collab/job", "", secrets.token_hex(8)).decode()  # the first rank's
    shared = SharedState(rank, place, shared_gpu=False, remedy=remedy, job=job)
    name = "world" if group is dist.group.WORLD else str(list(members))
    made = Communicator(TorchGroup(shared, number, name, members, store, has_nccl))
    _of_torch_group[group] = made
    return made


def init_torch(backend: str | None = None) -> None:
    """Set up torch.distributed among the MPI ranks. All call this, and calling it again is safe.

    `backend` is `gloo` or `nccl`: by default NCCL where each rank has a GPU of its own. With
    `collab`, torch's calls go through `comm`, and so are checked, logged and paced.
    """
    if stand_in is not None:  # torch is on it already
        return
    import torch.distributed as dist

    from collab.communication.mpi_world import mpi_world

    this = mpi_world()
    comm = this.world._unrecorded
    if backend is None:
        has_own_gpu = comm.device != "cpu" and not this.shared.shared_gpu
        backend = "nccl" if has_own_gpu and dist.is_nccl_available() else "gloo"
    if backend not in ("collab", "gloo", "nccl") or (backend == "nccl" and comm.device == "cpu"):
        raise ValueError(f"backend must be 'collab', 'gloo', or 'nccl' on GPUs, not {backend!r}")
    ready = dist.is_initialized() and dist.get_backend() == backend
    if comm.allreduce(ready, "min", signature=backend):
        return
    if dist.is_initialized():
        dist.destroy_process_group()
    this.shared.device.make_current()

    with comm.uninterrupted():
        store = shared_store()
        if backend == "collab":
            from collab.communication.torch_backend import take_over

            take_over(this.world, store)
        dist.init_process_group(backend, store=store, rank=comm.rank, world_size=comm.size)
    if comm.log.ops:
        warn_of_unseen_traffic()


def shared_store() -> Any:
    """A new TCPStore, through which torch's ranks find each other. All MPI ranks call this."""
    import torch.distributed as dist

    from collab.communication.mpi_world import mpi_world

    this = mpi_world()
    comm, one_host = this.world._unrecorded, len(set(this.hosts)) == 1
    # The engines of a profile know their address on the network that it names.
    own = "127.0.0.1" if one_host else os.environ.get("COLLAB_ADDRESS", "")
    port, listener = 0, None
    if one_host:
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    if comm.rank == 0:
        # Left to itself, the store would listen on every interface.
        server = socket.create_server((own, 0))
        port, listener = server.getsockname()[1], server.detach()
    port, number = comm.broadcast(port), comm.broadcast(int(IPv4Address(own or 0)))
    address = str(IPv4Address(number)) if number else this.hosts[0]
    return dist.TCPStore(address, port, comm.size, comm.rank == 0, master_listen_fd=listener)
