"""Refusing a sweep that would not fit: out of memory, a rank is killed and its variables lost."""

import socket

from collab.communication import Communicator, device
from collab.communication.device import cgroups
from collab.costs import format_bytes
from collab.experiments.on_ranks.together import allgather_json


class NotEnoughMemory(ValueError):
    """A sweep would not fit in memory."""


def require_memory(
    comm: Communicator, what: str, remedy: str, on_device: int, on_host: int = 0, size: int = 0
) -> None:
    """Raise on all ranks unless each can take these bytes. Without a GPU, the device is the host.

    The ranks of one host, or of one GPU, share what is free there. If the need grows in
    proportion to some `size`, the largest that would fit takes the place of "{}" in `remedy`.
    """
    host, free = socket.gethostname(), cgroups.free_on_host()
    if comm.device == "cpu":
        mine = [(["memory", host, ""], int(on_device + on_host), free)]
    else:
        gpu = device.named(comm.device)
        mine = [(["GPU memory", host, str(gpu.identity)], int(on_device), gpu.free_bytes())]
        mine += [(["host memory", host, ""], int(on_host), free)]
    claims = [claim for of_rank in allgather_json(comm, mine) for claim in of_rank]
    for pool in dict.fromkeys(tuple(claim[0]) for claim in claims):
        _, needs, frees = zip(*(claim for claim in claims if tuple(claim[0]) == pool), strict=True)
        if (needed := sum(needs)) > (free := min(frees)):
            ranks = "1 rank" if len(needs) == 1 else f"{len(needs)} ranks"
            raise NotEnoughMemory(
                f"{what} would need about {format_bytes(needed)} of {pool[0]} for {ranks} on "
                f"{pool[1]}, and {format_bytes(free)} is free: "
                + remedy.format(format_bytes(size * free // needed))
            )
