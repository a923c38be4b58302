"""A stand-in for CuPy, CUDA and NCCL, on which collab's own GPU code runs in real engines.

`site/` goes on PYTHONPATH, so every process that the tests start gets it. It shows whether the
code is right, and says nothing about how fast it is.
"""

import os
import sys
import threading
from contextlib import contextmanager
from functools import cache, wraps
from pathlib import Path

SITE = Path(__file__).with_name("site")
GPUS = 4
_failing = set()


def is_on():
    return str(SITE) in sys.path


def environment():
    """What switches it on in a new process."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))}


@contextmanager
def failing(*what):
    """In the block, `allocation`, `pinned`, `event`, `ipc`, `nccl-init` or `nccl-launch` fail."""
    _failing.update(what)
    try:
        yield
    finally:
        _failing.difference_update(what)


def fails(what):
    return what in _failing


def visible_gpus():
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(GPUS))))
    return [f"{int(number):032x}" for number in chosen.split(",") if number]


@cache
def install():
    """Answer for the driver, and pass ordinary tensors off as device memory."""
    from collab.communication import device
    from collab.communication.call.progress import Progress
    from collab.communication.device import cuda, hardware

    claimed, threads = [], threading.local()

    class Cuda(device.Cuda):
        """Only what would go through `torch.cuda` differs from the real one."""

        def __init__(self, index):
            super().__init__(index)
            self.name = f"cpu:{index}"  # torch takes this, and collab does not take it for "cpu"

        def make_current(self):
            claimed[:] = [self]
            super().make_current()

        def as_array(self, tensor):
            return self.xp.ndarray.of_tensor(tensor, self.index)

        def as_tensor(self, array):
            return array.as_tensor()

        def current_stream(self, library=None):
            if library == "torch" or (library is None and "torch" in sys.modules):
                return getattr(threads, "stream", self.xp.cuda.Stream.null)
            return super().current_stream(library)

        def new_stream(self, urgent=False):
            stream = super().new_stream()
            stream.is_torchs = urgent
            return stream

        @contextmanager
        def on_stream(self, stream, torch_too=False):
            before = self.current_stream("torch")
            threads.stream = stream if torch_too else before
            try:
                with super().on_stream(stream):
                    yield
            finally:
                threads.stream = before

        def tensor_bytes(self):
            raise NotImplementedError("torch's allocator is not simulated")

        def torch_generators(self):
            return []

    def then_catch_up(method):
        """torch computes at once here, so what a call has queued on its tensors must be done."""

        @wraps(method)
        def wrapped(progress, *args, **kwargs):
            result = method(progress, *args, **kwargs)
            if claimed and not progress.lock._is_owned():
                claimed[0].current_stream("torch").catch_up_with_torch()
            return result

        return wrapped

    named, build_of = device.named, hardware._build_of
    replacements = {
        device.gpu: cache(Cuda),
        device.named: lambda name: named(str(name).replace("cpu:", "cuda:")),
        device._of_tensor: lambda tensor: claimed[0] if claimed and tensor.is_cpu else device.HOST,
        cuda.index_in_torch: lambda even_if_unused: claimed[0].index if claimed else None,
        hardware.visible_gpus: visible_gpus,
        hardware._build_of: lambda package, file: build_of(package, file) | {"cuda": "13.0"},
    }
    for name, module in list(sys.modules.items()):
        for key, value in list(vars(module).items()) if name.startswith("collab.") else ():
            if callable(value) and value in replacements:
                setattr(module, key, replacements[value])
    Progress.submit, Progress.wait = map(then_catch_up, (Progress.submit, Progress.wait))
