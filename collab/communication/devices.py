"""The hardware of this process: its cores, and its GPU with its streams and pinned memory."""

import contextlib
import ctypes
import os
import platform
import re
import sys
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


def resolve(device: str) -> str:
    """Turn `auto` into `cpu` or `cuda`, and refuse `cuda` where it cannot work."""
    if device not in DEVICES:
        raise ValueError(f"device must be one of {', '.join(map(repr, DEVICES))}, not {device!r}")
    if device == "cpu":
        return device
    if not gpu_count():
        problem = "no NVIDIA GPU is visible (see nvidia-smi and CUDA_VISIBLE_DEVICES)"
    elif find_spec("cupy") is None:
        problem = f"CuPy is not installed: {_CUPY_HINT}"
    else:
        return "cuda"
    if device == "cuda":
        raise ValueError(f"device='cuda' was asked for, but {problem}")
    return "cpu"


def claim(local_rank: int) -> str:
    """Choose this rank's device, as COLLAB_DEVICE allows, and make it current."""
    if resolve(os.environ.get("COLLAB_DEVICE", "auto")) == "cpu":
        return "cpu"
    index = local_rank % gpu_count()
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


def pinned_like(array: Array) -> Array:
    """Page-locked host memory from CuPy's pool, which the GPU copies to and from directly."""
    import cupyx

    return cupyx.empty_pinned(array.shape, array.dtype)


def mark(stream: Any = None, timing: bool = False) -> Any:
    """An event that is done when the work queued so far on the stream is."""
    event = cupy().cuda.Event(disable_timing=not timing)
    event.record(stream or cupy().cuda.get_current_stream())
    return event
