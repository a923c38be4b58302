"""What the ranks check together before a sweep starts: its methods, transports and memory."""

import contextlib
import socket
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from collab.algorithms.counting import own_log
from collab.communication import Communicator, devices
from collab.costs import format_bytes
from collab.experiments.bandwidth_sweep import methods
from collab.experiments.bandwidth_sweep.timing import TRANSPORTS, communicator_for

# Arrays of the message's size that a rank holds: input, result and scratch, and for a compressor
# its errors and intermediate values too.
_COPIES, _COPIES_COMPRESSED = 4, 10


def refusal(
    world: Communicator, collective: str, specs: dict[str, Any], transports: list[str], largest: int
) -> Exception | None:
    """The reason why the sweep cannot run, returned so that the notebook can raise it plainly."""
    try:
        for label, spec in specs.items():
            methods.validate(label, spec, collective)
        for transport in transports:
            communicator_for(world, transport).using(**TRANSPORTS[transport])
    except (TypeError, ValueError) as error:
        return error
    copies = _COPIES_COMPRESSED if any(map(methods.is_reducer, specs.values())) else _COPIES
    algorithms = [methods.name_of_algorithm(spec, collective) for spec in specs.values()]
    if world.rank == 0 and "parameter-server" in algorithms:
        copies = max(copies, world.size + 1)

    host = socket.gethostname()
    if world.device == "cpu":
        return _shortage(world, "memory", host, copies, largest, _free_memory())
    cupy = world.xp
    free = cupy.cuda.Device().mem_info[0] + cupy.get_default_memory_pool().free_bytes()
    gpu = f"{host} {devices.identity(world.device)}"
    staged = 2 if set(transports) & {"mpi", "torch"} else 1
    return _shortage(world, "GPU memory", gpu, copies, largest, free) or _shortage(
        world, "host memory", host, staged, largest, _free_memory()
    )


def _shortage(
    world: Communicator, kind: str, place: str, copies: int, size: int, free: int
) -> ValueError | None:
    """Ranks in the same place share what is free there."""
    with own_log(world), world.using("auto"), world.link(None):
        places, counts, room = world.allgather(
            np.array([zlib.crc32(place.encode()), copies, free])
        ).T
    fits, count, available = min(
        (int(room[here].min() // counts[here].sum()), int(counts[here].sum()), room[here].min())
        for here in (places == where for where in set(places))
    )
    if size <= fits:
        return None
    return ValueError(
        f"messages of {format_bytes(size)} need about {format_bytes(count * size)} of {kind}, and "
        f"{format_bytes(available)} is free: keep the sizes under {format_bytes(fits)}"
    )


def _free_memory() -> int:
    """Within the limits of a container or a Slurm job too, which psutil does not see."""
    free = psutil.virtual_memory().available
    root = Path("/sys/fs/cgroup")
    with contextlib.suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip())
        for folder in (root / str(group).lstrip("/") for group in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError, KeyError):  # no limit at this level
                limit = int((folder / "memory.max").read_text())
                usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                free = min(free, limit - int(usage["anon"]) - int(usage["shmem"]))
    return max(free, 0)
