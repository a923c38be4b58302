"""An NVIDIA GPU, through CuPy and `torch.cuda`."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from typing import Any

import numpy as np

from collab.communication.device.host import Array, Device, Mark, Stream

CUPY_HINT = "in the collab checkout, run pip install '.[cuda13]' ('.[cuda12]' for CUDA 12)"
_SUCCESS, _NOT_READY = 0, 600
_IPC_BLOCK = 2 << 20  # CUDA packs smaller allocations into one block, and a handle exposes it all


def load_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(f"arrays on a GPU need CuPy: {CUPY_HINT}") from error
    return cupy


def _torch_cuda() -> Any:
    import torch

    return torch.cuda


class Cuda(Device):
    """A function returns once its work is queued on a stream, and errors come later."""

    kind = "cuda"
    is_gpu = True
    window_bytes = 32 << 20  # enough to dwarf the launch of a kernel

    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"cuda:{index}"

    @cached_property
    def xp(self) -> Any:
        return load_cupy()

    @property
    def _cuda(self) -> Any:
        return self.xp.cuda

    def _current(self) -> Any:
        return self._cuda.Device(self.index)

    @cached_property
    def model(self) -> str:  # type: ignore[override]
        return str(self._cuda.runtime.getDeviceProperties(self.index)["name"].decode())

    @cached_property
    def identity(self) -> str:  # type: ignore[override]
        uuid = self._cuda.runtime.getDeviceProperties(self.index)["uuid"]
        return f"{self._current().pci_bus_id}/{uuid[:16].hex()}"

    def versions(self) -> tuple[str, int, int]:
        """Those of CuPy, the CUDA runtime and the driver."""
        runtime = self._cuda.runtime
        return self.xp.__version__, runtime.runtimeGetVersion(), runtime.driverGetVersion()

    # Memory

    def free_bytes(self) -> int:
        """CuPy and torch each keep what they have once had, so both first free what is idle."""
        with self._current() as device:
            self.xp.get_default_memory_pool().free_all_blocks()
            if "torch" in sys.modules:
                _torch_cuda().empty_cache()
            return int(device.mem_info[0])

    def tensor_bytes(self) -> tuple[int, int]:
        """What torch holds now, and the most that it has held since `reset_peak`."""
        cuda = _torch_cuda()
        return cuda.memory_allocated(self.index), cuda.max_memory_allocated(self.index)

    def reset_peak(self) -> None:
        _torch_cuda().reset_peak_memory_stats(self.index)

    def as_array(self, tensor: Any) -> Array:
        with self.on_stream(self.current_stream("torch")):
            return self.xp.from_dlpack(tensor)

    def as_tensor(self, array: Array) -> Any:
        import torch

        return torch.from_dlpack(array)

    def to_host(self, array: Array) -> np.ndarray:
        return array.get()

    def overlap(self, a: Array, b: Array) -> bool:
        # CuPy's own function takes two views of one torch tensor for separate allocations.
        return bool(a.data.ptr < b.data.ptr + b.nbytes and b.data.ptr < a.data.ptr + a.nbytes)

    def pinned_like(self, array: Array) -> np.ndarray:
        """Page-locked host memory, which the GPU copies to and from while the host goes on."""
        import cupyx

        return cupyx.empty_pinned(array.shape, array.dtype)

    def start_download(self, array: Array, pinned: np.ndarray) -> None:
        array.get(out=pinned, blocking=False)

    def start_upload(self, pinned: np.ndarray, array: Array) -> None:
        array.set(pinned)

    def allocate_shared(self, nbytes: int) -> tuple[Array, bytes]:
        """Bytes that other processes can map, and the handle by which they do."""
        with self._current():
            # A handle is to a whole allocation, so this cannot come from CuPy's pool.
            block = self._cuda.Memory(-(-nbytes // _IPC_BLOCK) * _IPC_BLOCK)
            return self._bytes_of(block, nbytes), self._cuda.runtime.ipcGetMemHandle(block.ptr)

    def map_shared(self, handle: bytes, nbytes: int) -> Array:
        with self._current():
            address = self._cuda.runtime.ipcOpenMemHandle(handle)
            # Named as this device's memory, so that CuPy runs kernels on it here.
            block = self._cuda.UnownedMemory(address, nbytes, None, self.index)
            return self._bytes_of(block, nbytes)

    def unmap_shared(self, array: Array) -> None:
        with self._current():
            self._cuda.runtime.ipcCloseMemHandle(array.data.ptr)

    def _bytes_of(self, block: Any, nbytes: int) -> Array:
        return self.xp.ndarray(nbytes, np.uint8, self._cuda.MemoryPointer(block, 0))

    # Streams and marks

    def make_current(self) -> None:
        if "torch" in sys.modules and _torch_cuda().is_available():
            _torch_cuda().set_device(self.index)
        if "cupy" in sys.modules:
            self._current().use()

    def synchronize(self) -> None:
        self._current().synchronize()

    def current_stream(self, library: str | None = None) -> Stream:
        if library is None and "torch" in sys.modules and _torch_cuda().is_initialized():
            library = "torch"
        if library != "torch":
            return self._cuda.get_current_stream(self.index)
        stream = _torch_cuda().current_stream(self.index)
        return (
            self._cuda.Stream.from_external(stream)
            if stream.cuda_stream
            else self._cuda.Stream.null
        )

    def new_stream(self, urgent: bool = False) -> Stream:
        with self._current():
            if urgent:
                return self._cuda.Stream.from_external(_torch_cuda().Stream(self.index, -1))
            return self._cuda.Stream(non_blocking=True)

    @contextmanager
    def on_stream(self, stream: Stream, torch_too: bool = False) -> Iterator[None]:
        with self._current(), ExitStack() as stack:
            # The end of `with stream` would undo a caller's `other.use()`.
            stack.callback(self._cuda.get_current_stream().use)
            stack.enter_context(stream)
            if torch_too:
                cuda, address = _torch_cuda(), stream.ptr
                same = cuda.ExternalStream(address) if address else cuda.default_stream()
                stack.enter_context(cuda.stream(same))
            yield

    def mark(self, stream: Stream, timing: bool = False) -> Mark:
        with self._current():
            event = self._cuda.Event(disable_timing=not timing)
            event.record(stream)
            return event

    def follow(self, mark: Mark, stream: Stream) -> None:
        with self._current():
            stream.wait_event(mark)

    def is_reached(self, mark: Mark) -> bool:
        """Raises if the GPU has failed, where CuPy's `done` would say no for ever."""
        status = self._cuda.runtime.eventQuery(mark.ptr)
        if status not in (_SUCCESS, _NOT_READY):
            raise self._cuda.runtime.CUDARuntimeError(status)
        return bool(status == _SUCCESS)

    def seconds_between(self, first: Mark, last: Mark) -> float:
        """Waits for both marks, which must have been made with `timing`."""
        first.synchronize()
        last.synchronize()
        return float(self._cuda.get_elapsed_time(first, last)) / 1e3

    # Kernels and libraries

    def kernel(self, source: str, name: str) -> Any:
        """A function `(grid, block, arguments)` that launches it on CuPy's current stream."""
        return _module(source).get_function(name)

    def random_generator(self, seed: np.random.SeedSequence) -> Any:
        return self.xp.random.default_rng(int(seed.generate_state(1)[0]))

    def torch_generators(self) -> list[int]:
        return [self.index]

    def nccl(self) -> Any:
        from cupy.cuda import nccl

        if not nccl.available:
            raise RuntimeError("CuPy cannot load NCCL: run collab doctor, or use transport='mpi'")
        return nccl


@cache
def _module(source: str) -> Any:
    return load_cupy().RawModule(code=source, options=("--std=c++17",))


def index_in_torch(even_if_unused: bool) -> int | None:
    """The GPU that torch has been told to use, if it has one."""
    cuda = _torch_cuda()
    usable = cuda.is_initialized() or (even_if_unused and cuda.is_available())
    return cuda.current_device() if usable else None
