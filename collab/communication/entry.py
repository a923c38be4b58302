"""The ways to get a first communicator. MPI and torch load only when they are asked for."""

import os
import socket
import weakref
from ipaddress import IPv4Address
from typing import Any

from collab.communication import devices
from collab.communication.communicator import Communicator
from collab.communication.groups import Family, number_from

_of_torch_group: "weakref.WeakKeyDictionary[Any, Communicator]" = weakref.WeakKeyDictionary()


def world() -> Communicator:
    """The communicator of all ranks, in an engine or under plain `mpiexec`."""
    from collab.communication.job import job

    return job().world


def from_torch(group: Any = None) -> Communicator:
    """A communicator of a torch.distributed group, by default the world. Its ranks all call it."""
    import torch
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
    known = _of_torch_group.get(group)
    if known is not None and not known._group.closed:
        return known

    store = group.get_group_store()
    rank, members = dist.get_rank(), tuple(dist.get_process_group_ranks(group))
    generation = store.add(f"collab/generation/{rank}", 1)
    number = number_from(group.group_name, generation)
    has_nccl = "nccl" in dist.get_backend_config(group) and torch.cuda.is_available()
    on_gpu = has_nccl or torch.cuda.is_initialized()
    device = f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu"
    remedy = "close() the communicator on every rank, and call collab.from_torch() again"
    family = Family(rank, device, shared_gpu=False, remedy=remedy)
    name = "world" if group is dist.group.WORLD else str(list(members))
    made = Communicator(TorchGroup(family, number, name, members, store, has_nccl))
    _of_torch_group[group] = made
    return made


def init_torch(backend: str | None = None) -> None:
    """Set up torch.distributed among the MPI ranks. All call this, and calling it again is safe.

    `backend` is `gloo` or `nccl`: by default NCCL where each rank has a GPU of its own.
    """
    import torch
    import torch.distributed as dist

    from collab.communication.job import job

    this = job()
    comm = this.world
    if backend is None:
        backend = "gloo" if comm.device == "cpu" or this.family.shared_gpu else "nccl"
    if backend not in ("gloo", "nccl") or (backend == "nccl" and comm.device == "cpu"):
        raise ValueError(f"backend must be 'gloo', or 'nccl' on GPUs, not {backend!r}")
    ready = dist.is_initialized() and dist.get_backend() == backend
    if comm.allreduce(ready, "min", signature=backend):
        return
    if dist.is_initialized():
        dist.destroy_process_group()
    if comm.device != "cpu":
        torch.cuda.set_device(devices.index_of(comm.device))

    one_host = len(set(this.hosts)) == 1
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
    with comm.uninterrupted():
        port, number = comm.broadcast(port), comm.broadcast(int(IPv4Address(own or 0)))
        address = str(IPv4Address(number)) if number else this.hosts[0]
        store = dist.TCPStore(address, port, comm.size, comm.rank == 0, master_listen_fd=listener)
        dist.init_process_group(backend, store=store, rank=comm.rank, world_size=comm.size)
