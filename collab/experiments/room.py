"""Whether the ranks have the memory for a sweep. They check together, before anything is taken."""

import json
import socket
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from collab.algorithms.counting import own_log
from collab.communication import Communicator, devices, memory
from collab.costs import format_bytes


class NoRoom(ValueError):
    """A sweep would not fit in memory."""


@dataclass(frozen=True)
class Shortage:
    """Reads as "about 3 GiB of memory for 4 ranks on node1, and 2 GiB is free"."""

    kind: str
    host: str
    ranks: int
    needed: int
    free: int

    def __str__(self) -> str:
        ranks = "1 rank" if self.ranks == 1 else f"{self.ranks} ranks"
        return (
            f"about {format_bytes(self.needed)} of {self.kind} for {ranks} on {self.host}, and "
            f"{format_bytes(self.free)} is free"
        )


def shortage(comm: Communicator, on_device: int, on_host: int = 0) -> Shortage | None:
    """Where memory would be shortest if each rank took these bytes; None if there is enough.

    All ranks call this and get the same answer. Those of one host, or of one GPU, share what is
    free there. Without a GPU, the device is the host.
    """
    host = socket.gethostname()
    if comm.device == "cpu":
        mine = [("memory", host, "", int(on_device + on_host), memory.free_on_host())]
    else:
        gpu = str(devices.identity(comm.device))
        mine = [
            ("GPU memory", host, gpu, int(on_device), memory.free_on_gpu(comm.device)),
            ("host memory", host, "", int(on_host), memory.free_on_host()),
        ]
    sent = comm.bytes_sent
    with own_log(comm), comm.using("auto"), comm.link(None):
        texts = comm.allgatherv(np.frombuffer(json.dumps(mine).encode(), np.uint8))
    comm._family.bytes_sent = sent  # this is no payload
    places = defaultdict(list)
    for text in texts:
        for *place, needed, free in json.loads(text.tobytes()):
            places[tuple(place)].append((needed, free))
    demands = [
        Shortage(kind, host, len(ranks), sum(n for n, _ in ranks), min(f for _, f in ranks))
        for (kind, host, _), ranks in places.items()
    ]
    short = [demand for demand in demands if demand.needed > demand.free]
    return min(short, key=lambda demand: demand.free / demand.needed, default=None)


def require(comm: Communicator, what: str, remedy: str, on_device: int, on_host: int = 0) -> None:
    """Raise `NoRoom` on all ranks, saying that `what` would need too much, unless it fits."""
    if short := shortage(comm, on_device, on_host):
        raise NoRoom(f"{what} would need {short}: {remedy}")
