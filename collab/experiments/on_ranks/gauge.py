"""How much memory this process really holds, asked of the system wherever that can tell."""

import contextlib
import ctypes
import gc
import re
import sys
from itertools import compress
from pathlib import Path
from typing import Any, cast

import psutil

from collab.communication.device import Cuda, named

_SLOW_STRIDE = 5  # finding the live tensors means going through all of Python's objects


def memory_in_use(device: str = "cpu") -> int:
    """Bytes that this process holds on `device`, after it has given back all that it can.

    On a GPU that is what torch has allocated and not freed. On the CPU it is the resident set under
    Linux; macOS does not shrink that after a free, so there it is the storage of the live tensors.
    Only differences mean much, since all that the process held before is counted too.
    """
    gc.collect()
    return _reading(str(device))


def gauge_name(device: str) -> str:
    """What `memory_in_use` reads, for a footnote."""
    if device != "cpu":
        return "CUDA allocations"
    return "resident set" if _resident_set_shrinks() else "live tensors' storage"


def _gpu(device: str) -> Cuda:
    return cast(Cuda, named(device))


def _resident_set_shrinks() -> bool:
    return sys.platform == "linux"


def _reading(device: str) -> int:
    """`memory_in_use` without collecting garbage, which is slow and which training does not do."""
    if device != "cpu":
        return _gpu(device).tensor_bytes()[0]
    if not _resident_set_shrinks():
        return _live_storage()
    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)  # glibc would keep freed pages for the next request
    return psutil.Process().memory_info().rss


def _live_storage() -> int:
    """The bytes behind the CPU tensors that Python can reach, and behind their gradients."""
    if (torch := sys.modules.get("torch")) is None:
        return 0
    from collab.torch_private import as_plain_tensors

    kinds, things = _with_subclasses(torch.Tensor), gc.get_objects()
    spans = set()
    with as_plain_tensors():  # a sharded parameter would gather itself
        for tensor in compress(things, map(kinds.__contains__, map(type, things))):
            for part in (tensor, tensor.grad if tensor.is_leaf else None):
                with contextlib.suppress(RuntimeError):  # a sparse one has no storage of its own
                    if (
                        part is not None
                        and (storage := part.untyped_storage()).device.type == "cpu"
                    ):
                        spans.add((storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
    total = reached = 0
    for start, end in sorted(spans):  # storages borrowed from NumPy can overlap
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def _with_subclasses(kind: Any) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))


class Peak:
    """The most that has been held since this was made.

    Linux and CUDA keep that mark themselves, but Linux's can lag by many pages. So it is also
    never less than a reading taken here, and elsewhere those are all there is.
    """

    def __init__(self, device: str) -> None:
        self._device, self._highest, self._marked = device, _reading(device), False
        self._samples = 0
        if device != "cpu":
            _gpu(device).reset_peak()
            return
        if _resident_set_shrinks():
            with contextlib.suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")  # resets this process's mark
                self._marked = True

    def now(self) -> int:
        held = _reading(self._device)
        self._highest = max(self._highest, held)
        return held

    def sample(self, *_: object) -> None:
        """Take a reading, from a hook. Unless that is often, freed pages will count as held."""
        self._samples += 1
        if self._device != "cpu" or _resident_set_shrinks() or self._samples % _SLOW_STRIDE == 0:
            self.now()

    def read(self) -> int:
        self.now()
        if self._device != "cpu":
            return _gpu(self._device).tensor_bytes()[1]
        status = Path("/proc/self/status").read_text() if self._marked else ""
        mark = re.search(r"VmHWM:\s*(\d+) kB", status)
        return max(self._highest, int(mark[1]) * 1024 if mark else 0)
