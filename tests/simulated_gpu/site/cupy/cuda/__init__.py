from cupy._arrays import MemoryPool, using_allocator
from cupy._streams import Event, Stream, current_device, get_current_stream, get_elapsed_time, state
from cupy.cuda import runtime
from cupy.cuda.runtime import Memory, MemoryPointer, UnownedMemory


class Device:
    mem_info = (8 << 30, 8 << 30)

    def __init__(self, index=None):
        self.id = current_device() if index is None else index
        self.pci_bus_id = f"0000:{runtime.getDeviceProperties(self.id)['uuid'][-1]:02x}:00.0"

    def use(self):
        state.device = self.id

    def __enter__(self):
        self._before, state.device = current_device(), self.id
        return self

    def __exit__(self, *_):
        state.device = self._before

    def synchronize(self):
        for stream in list(Stream.every.values()):
            stream.synchronize()
