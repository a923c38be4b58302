"""The hardware of this process: its cores, and which GPU it may use."""

import contextlib
import ctypes
import os
import platform
import re
import runpy
import warnings
from collections import Counter
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from collab.communication import device
from collab.communication.device import cgroups
from collab.communication.device.cuda import CUPY_HINT

DEVICES = ("auto", "cpu", "cuda")
_OLDEST_CUPY = 14


def usable_cores() -> int:
    """Physical cores, or fewer if this process may not use them all."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min([cores, len(affinity() or range(cores)), *cgroups.cores()])


def affinity() -> list[int] | None:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None


def crowded_hosts(ranks: Iterable[tuple[str, int, list[int] | None]]) -> set[str]:
    """The hosts with more ranks than cores, given each rank's host, `usable_cores` and `affinity`.

    Ranks that a launcher has bound to different cores do not compete.
    """
    rivals = Counter((host, cores, tuple(allowed or ())) for host, cores, allowed in ranks)
    return {host for (host, cores, _), count in rivals.items() if count > cores}


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1]
    return platform.processor() or platform.machine()


def visible_gpus() -> list[str]:
    """The UUIDs of the NVIDIA GPUs, asked of the driver so that no large library has to load."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, found = ctypes.c_int(), []
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    for index in range(count.value):
        handle, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
        driver.cuDeviceGet(ctypes.byref(handle), index)
        failed = driver.cuDeviceGetUuid_v2(uuid, handle)  # v2 tells MIG instances apart
        found.append(str(index) if failed else uuid.raw.hex())
    return found


def gpu_count() -> int:
    return len(visible_gpus())


def _build_of(package: str, file: str) -> dict[str, Any]:
    """The names in a package's version file, read without the seconds that importing it takes."""
    spec = find_spec(package)
    return runpy.run_path(str(Path(spec.origin).with_name(file))) if spec and spec.origin else {}


def why_no_gpu() -> str | None:
    if not gpu_count():
        return "no NVIDIA GPU is visible (see nvidia-smi and CUDA_VISIBLE_DEVICES)"
    cupy, torch = _build_of("cupy", "_version.py"), _build_of("torch", "version.py")
    if not cupy:
        return f"CuPy is not installed: {CUPY_HINT}"
    if int(cupy["__version__"].partition(".")[0]) < _OLDEST_CUPY:
        return f"CuPy {cupy['__version__']} is older than {_OLDEST_CUPY}: {CUPY_HINT}"
    if torch and not torch["cuda"]:
        return f"torch {torch['__version__']} is not built for CUDA: install a build that is"
    return None


def check_name(name: str) -> None:
    if name not in DEVICES:
        raise ValueError(f"device must be one of {', '.join(map(repr, DEVICES))}, not {name!r}")


def resolve(name: str) -> str:
    """Turn `auto` into `cpu` or `cuda`, and refuse `cuda` where it cannot work."""
    check_name(name)
    if name == "cpu":
        return name
    if (problem := why_no_gpu()) is None:
        return "cuda"
    if name == "cuda":
        raise ValueError(f"device='cuda' was asked for, but {problem}")
    if gpu_count():
        warnings.warn(f"there is a GPU, but the ranks use the CPU because {problem}", stacklevel=1)
    return "cpu"


def usable_gpus() -> list[str]:
    """The UUIDs of the GPUs that COLLAB_DEVICE and CUDA_VISIBLE_DEVICES leave this process."""
    return [] if resolve(os.environ.get("COLLAB_DEVICE", "auto")) == "cpu" else visible_gpus()


def share_out(views: list[tuple[str, list[str]]]) -> list[int | None]:
    """Each rank's index among the GPUs that it sees, given every rank's host and `usable_gpus`.

    Where a host's ranks see the same GPUs, that is the local rank modulo their number. Slurm may
    show each rank other ones, so each takes its least used, and those with least choice go first.
    """
    users: Counter[tuple[str, str]] = Counter()
    chosen: list[int | None] = [None] * len(views)
    for rank in sorted(range(len(views)), key=lambda rank: len(views[rank][1])):
        host, gpus = views[rank]
        if loads := [users[host, gpu] for gpu in gpus]:
            chosen[rank] = index = loads.index(min(loads))
            users[host, gpus[index]] += 1
    return chosen


def claim(views: list[tuple[str, list[str]]], rank: int) -> device.Device:
    """Choose this rank's device, and make it current."""
    if (index := share_out(views)[rank]) is None:
        return device.HOST
    device.load_cupy()
    device.gpu(index).make_current()
    return device.gpu(index)


def any_shared(placements: list[tuple[str, str | None]]) -> bool:
    """Whether two of these (host, GPU identity) pairs name the same GPU."""
    gpus = [placement for placement in placements if placement[1] is not None]
    return len(set(gpus)) < len(gpus)
