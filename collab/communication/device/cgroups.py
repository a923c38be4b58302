"""The limits that a container or a Slurm job sets, which psutil and `os` do not see."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIP, ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroups of version 2 and 1: the file with the limit, and the counts of what cannot be given
# back. The page cache counts towards the limit too, but it makes way.
_MEMORY = {
    2: ("memory.max", ("anon", "shmem")),
    1: ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
_CPU = {2: ("cpu.max",), 1: ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def _folders(controller: str, membership: Path, root: Path) -> Iterator[tuple[int, Path]]:
    """This process's cgroup and those above it, each with its version."""
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own, top = Path(name.lstrip("/")), root / controller if controllers else root
            for group in (own, *own.parents):
                yield 1 if controllers else 2, top / group


def free_bytes(membership: Path = MEMBERSHIP, root: Path = ROOT) -> Iterator[int]:
    """What is left under each limit on memory."""
    for version, folder in _folders("memory", membership, root):
        limit, held = _MEMORY[version]
        with contextlib.suppress(OSError, ValueError):  # no limit at this level
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            yield int((folder / limit).read_text()) - sum(int(counts.get(kind, 0)) for kind in held)


def cores(membership: Path = MEMBERSHIP, root: Path = ROOT) -> Iterator[int]:
    """The whole cores, at least one, that each CPU quota amounts to."""
    for version, folder in _folders("cpu", membership, root):
        with contextlib.suppress(OSError, ValueError):
            words = " ".join((folder / name).read_text() for name in _CPU[version])
            quota, period = map(int, words.split())
            if quota > 0:
                yield max(quota // period, 1)


def free_on_host() -> int:
    """The memory that this process can still take."""
    return max(min([psutil.virtual_memory().available, *free_bytes()]), 0)
