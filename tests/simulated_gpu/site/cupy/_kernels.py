"""CUDA C, compiled for the host with `host_cuda.h` in front of it."""

import ctypes
import fcntl
import hashlib
import re
import subprocess
import threading
from functools import partial
from pathlib import Path

import numpy as np
from simulated_gpu import SITE

from cupy._arrays import ndarray
from cupy._streams import get_current_stream

_CACHE = SITE.parents[2] / "build" / "simulated-gpu"
_PTX = re.compile(r'asm\("([\w.]+) %0, %1;" : "=\w"\((\w+)\) : "\w"\((\w+)\)\)')
_KERNEL = re.compile(r"__global__ void (?:__launch_bounds__\(\w+\)\s+)?(\w+)")
_FLAGS = "-std=c++17 -O2 -shared -fPIC -ffp-contract=off -fno-strict-aliasing -U_FORTIFY_SOURCE"
_one_at_a_time = threading.Lock()  # the header keeps a block's state in static variables


class RawModule:
    def __init__(self, code, options=()):
        code = _PTX.sub(
            lambda found: f"{found[2]} = {found[1].replace('.', '_')}({found[3]})", code
        )
        exports = "".join(f"\nEXPORT({name})" for name in _KERNEL.findall(code))
        source = Path(__file__).with_name("host_cuda.h").read_text() + code + exports
        path = _CACHE / f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.so"
        _CACHE.mkdir(parents=True, exist_ok=True)
        with (_CACHE / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                command = ["g++", *_FLAGS.split(), "-x", "c++", "-", "-o", _CACHE / "draft"]
                subprocess.run(command, input=source, text=True, check=True)
                (_CACHE / "draft").rename(path)
        self._library = ctypes.CDLL(str(path))

    def get_function(self, name):
        return partial(_launch, getattr(self._library, f"launch_{name}"))


def _launch(kernel, grid, block, arguments):
    if not all(grid) or len(block) > 1:
        raise RuntimeError(f"CUDA_ERROR_INVALID_VALUE: a grid of {grid}, blocks of {block}")
    arrays, values = [each for each in arguments if isinstance(each, ndarray)], []
    for each in arguments:
        if isinstance(each, ndarray):
            each = np.uint64(each.data.ptr)
        elif not isinstance(each, np.generic | np.ndarray) or each.size != 1:
            raise TypeError(f"a kernel's argument must have a C type, unlike {each!r}")
        values.append(each.tobytes())

    def run():
        pointers = (ctypes.c_char_p * len(values))(*values)
        sizes = (ctypes.c_int * (len(values) + 1))(*map(len, values))
        with _one_at_a_time:
            problem = kernel(*(*grid, 1)[:2], block[0], pointers, sizes)
        assert not problem, ["", "wrong arguments", "threads wait at different barriers"][problem]
        arrays.clear()

    get_current_stream().enqueue(run, arrays)
