"""The hardware of this process: its cores, and its GPU with its streams and pinned memory."""

import contextlib
import ctypes
import os
import platform
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from collab.communication.dtypes import Array

DEVICES = ("auto", "cpu", "cuda")
_CUPY_HINT = "in the collab checkout, run pip install '.[cuda13]' ('.[cuda12]' for CUDA 12)"


def cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(f"arrays on a GPU need CuPy: {_CUPY_HINT}") from error
    return cupy


def usable_cores() -> int:
    """Physical cores, or fewer if this process may not use them all."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(cores, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else cores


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


def gpu_count() -> int:
    """Visible NVIDIA GPUs, asked of the driver so that no large library has to load."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def why_no_gpu() -> str | None:
    if not gpu_count():
        return "no NVIDIA GPU is visible (see nvidia-smi and CUDA_VISIBLE_DEVICES)"
    return f"CuPy is not installed: {_CUPY_HINT}" if find_spec("cupy") is None else None


def check_name(device: str) -> None:
    if device not in DEVICES:
        raise ValueError(f"device must be one of {', '.join(map(repr, DEVICES))}, not {device!r}")


def resolve(device: str) -> str:
    """Turn `auto` into `cpu` or `cuda`, and refuse `cuda` where it cannot work."""
    check_name(device)
    if device == "cpu":
        return device
    if (problem := why_no_gpu()) is None:
        return "cuda"
    if device == "cuda":
        raise ValueError(f"device='cuda' was asked for, but {problem}")
    return "cpu"


def usable_gpus() -> list[str]:
    """The UUIDs of the GPUs that COLLAB_DEVICE and CUDA_VISIBLE_DEVICES leave this process."""
    if resolve(os.environ.get("COLLAB_DEVICE", "auto")) == "cpu":
        return []
    driver, found = ctypes.CDLL("libcuda.so.1"), []
    for index in range(gpu_count()):
        handle, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
        driver.cuDeviceGet(ctypes.byref(handle), index)
        failed = driver.cuDeviceGetUuid_v2(uuid, handle)  # v2 tells MIG instances apart
        found.append(str(index) if failed else uuid.raw.hex())
    return found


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


def claim(views: list[tuple[str, list[str]]], rank: int) -> str:
    """Choose this rank's device, and make it current."""
    if (index := share_out(views)[rank]) is None:
        return "cpu"
    cupy().cuda.Device(index).use()
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_available():
        sys.modules["torch"].cuda.set_device(index)
    return f"cuda:{index}"


def current_device() -> str:
    return f"cuda:{cupy().cuda.runtime.getDevice()}"


def index_of(device: str) -> int:
    return int(device.removeprefix("cuda:"))


def properties(device: str) -> dict[str, Any]:
    return cupy().cuda.runtime.getDeviceProperties(index_of(device))


def identity(device: str) -> str | None:
    """What tells this GPU from the others of its host, whatever CUDA_VISIBLE_DEVICES says."""
    if device == "cpu":
        return None
    return (
        f"{cupy().cuda.Device(index_of(device)).pci_bus_id}/{properties(device)['uuid'][:16].hex()}"
    )


def any_shared(placements: list[tuple[str, str | None]]) -> bool:
    """Whether two of these (host, GPU identity) pairs name the same GPU."""
    gpus = [placement for placement in placements if placement[1] is not None]
    return len(set(gpus)) < len(gpus)


def current_stream(kind: str) -> Any:
    """As a CuPy stream, the stream on which library `kind` is queueing work."""
    cuda = cupy().cuda
    if kind != "torch":
        return cuda.get_current_stream()
    stream = sys.modules["torch"].cuda.current_stream()
    return cuda.Stream.from_external(stream) if stream.cuda_stream else cuda.Stream.null


@contextlib.contextmanager
def on_stream(stream: Any) -> Iterator[None]:
    """As `with stream`, whose end would undo a caller's `other.use()`."""
    before = cupy().cuda.get_current_stream()
    try:
        with stream:
            yield
    finally:
        before.use()


def pinned_like(array: Array) -> Array:
    """Page-locked host memory from CuPy's pool, which the GPU copies to and from directly."""
    import cupyx

    return cupyx.empty_pinned(array.shape, array.dtype)


def mark(stream: Any = None, timing: bool = False) -> Any:
    """An event that is done when the work queued so far on the stream is."""
    event = cupy().cuda.Event(disable_timing=not timing)
    event.record(stream or cupy().cuda.get_current_stream())
    return event
