"""How much memory this process really holds, asked of the system and not added up from tensors."""

import contextlib
import ctypes
import gc
import re
import sys
from pathlib import Path

import psutil


def memory_in_use(device: str = "cpu") -> int:
    """Bytes that this process holds on `device`, after it has given back all that it can.

    On the CPU that is its resident set. On a GPU it is what torch has allocated and not freed.
    Only differences mean much, since Python and its libraries are counted too.
    """
    gc.collect()
    return _reading(str(device))


def _reading(device: str) -> int:
    """The same without collecting garbage, which is slow and which training does not do."""
    if device != "cpu":
        import torch

        return torch.cuda.memory_allocated(device)
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)  # glibc would keep freed pages for the next request
    return psutil.Process().memory_info().rss


class Peak:
    """The most that has been held since this was made.

    Linux and CUDA keep that mark themselves, but Linux's can lag by many pages. So it is also
    never less than a reading taken here, and elsewhere those are all there is.
    """

    def __init__(self, device: str) -> None:
        self._device, self._highest, self._marked = device, _reading(device), False
        if device != "cpu":
            sys.modules["torch"].cuda.reset_peak_memory_stats(device)
            return
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # resets this process's mark
            self._marked = True

    def now(self) -> int:
        held = _reading(self._device)
        self._highest = max(self._highest, held)
        return held

    def sample(self, *_: object) -> None:
        """A hook to run often, or freed pages that malloc has kept will count as held."""
        self.now()

    def read(self) -> int:
        self.sample()
        if self._device != "cpu":
            return int(sys.modules["torch"].cuda.max_memory_allocated(self._device))
        status = Path("/proc/self/status").read_text() if self._marked else ""
        mark = re.search(r"VmHWM:\s*(\d+) kB", status)
        return max(self._highest, int(mark[1]) * 1024 if mark else 0)
