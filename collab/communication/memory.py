"""How much memory this process can still take, on the host and on its GPU."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from collab.communication import devices

# For each version of cgroups, by its controller's name: the file with the limit, and the counts
# of what cannot be given back. The page cache counts towards the limit too, but it makes way.
_CGROUPS = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def free_on_host() -> int:
    """Within the limits of a container or a Slurm job too, which psutil does not see."""
    limits = free_in_cgroups(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return max(min([psutil.virtual_memory().available, *limits]), 0)


def free_in_cgroups(membership: Path, root: Path) -> Iterator[int]:
    """What is left under each limit on this process's cgroup and those above it."""
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        controller = "memory" if "memory" in controllers.split(",") else controllers
        if controller not in _CGROUPS:
            continue
        limit, held = _CGROUPS[controller]
        own = Path(name.lstrip("/"))
        for folder in (root / controller / group for group in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # no limit at this level
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used = sum(int(counts.get(kind, 0)) for kind in held)
                yield int((folder / limit).read_text()) - used


def free_on_gpu(device: str) -> int:
    """What this process's own pools hold unused is given back first.

    CuPy and torch each keep what they have once had, and neither can take it from the other.
    """
    cupy = devices.cupy()
    with cupy.cuda.Device(devices.index_of(device)) as gpu:
        cupy.get_default_memory_pool().free_all_blocks()
        if "torch" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()
        return int(gpu.mem_info[0])
