"""The runtime's own calls, and memory that other processes can map."""

import mmap
import os
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from simulated_gpu import fails, visible_gpus

from cupy._streams import CUDARuntimeError, current_device

getDevice = current_device
_shareable, _mapped = weakref.WeakValueDictionary(), {}


def getDeviceProperties(index):
    return {"name": b"simulated GPU", "uuid": bytes.fromhex(visible_gpus()[index])}


def runtimeGetVersion():
    return 13000


driverGetVersion = runtimeGetVersion


def eventQuery(event):
    """Asking once is no wait, and gets nothing done."""
    if fails("event"):
        return 710
    asked, event.asked = event.asked, True
    try:
        if asked:
            event.work.hurry()
    except CUDARuntimeError as error:
        return error.status
    return 0 if event.work.done else 600


class Memory:
    def __init__(self, size):
        if fails("allocation"):
            raise MemoryError("cudaErrorMemoryAllocation: out of memory")
        self.file, self.device = os.memfd_create("simulated-gpu"), current_device()
        weakref.finalize(self, os.close, self.file)
        os.truncate(self.file, size)
        self.bytes = np.frombuffer(mmap.mmap(self.file, size), np.uint8)
        self.ptr = self.bytes.ctypes.data
        _shareable[self.ptr] = self


class UnownedMemory:
    def __init__(self, address, size, owner, device):
        self.bytes, self.device = _mapped[address], device


@dataclass
class MemoryPointer:
    memory: Memory
    offset: int


def ipcGetMemHandle(address):
    return f"/proc/{os.getpid()}/fd/{_shareable[address].file}".encode()


def ipcOpenMemHandle(handle):
    if fails("ipc"):
        raise RuntimeError("cudaErrorPeerAccessUnsupported: peer access is not supported")
    with Path(handle.decode()).open("r+b") as file:
        memory = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
    _mapped[memory.ctypes.data] = memory
    return memory.ctypes.data


def ipcCloseMemHandle(address):
    del _mapped[address]
