"""Compiling a Numba kernel once for all the ranks of a machine, and running it on threads."""

import fcntl
import os
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba as _numba
import numpy as np

numba: Any = _numba  # its stubs lack the options and settings used here

# Kernels allocate nothing, so Numba's reference counts can go: they cost more than the loops do.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_LEAST_FOR_A_THREAD = 1 << 20  # elements; fewer are done before it has woken


def helper(function: Callable) -> Any:
    """A piece of a kernel, inlined into it."""
    return numba.njit(function, forceinline=True, no_cpython_wrapper=True, **_OPTIONS)


def kernel(function: Callable) -> Any:
    """Compile on demand, release the GIL, and keep the machine code on disk."""
    # Numba notices a change in the kernel's own file only, but names the cached code after this.
    function.__qualname__ += f"_{_digest(Path(function.__code__.co_filename).parent)}"
    # Numba caches beside the source or, failing that, in the home directory.
    with suppress(RuntimeError):
        return numba.njit(function, cache=True, **_OPTIONS)
    configured = numba.config.CACHE_DIR
    try:
        numba.config.CACHE_DIR = str(_private_folder())
        return numba.njit(function, cache=True, **_OPTIONS)
    except (OSError, RuntimeError):
        return numba.njit(function, **_OPTIONS)
    finally:
        numba.config.CACHE_DIR = configured


@cache
def _digest(folder: Path) -> str:
    """Of the sources that a kernel in `folder` may take its helpers from."""
    sources = sorted([*folder.glob("*.py"), *Path(__file__).parent.glob("*.py")])
    return f"{zlib.crc32(b''.join(map(Path.read_bytes, sources))):08x}"


def compile_once(dispatcher: Any, *arguments: Any) -> None:
    """The first process to ask compiles; the others wait for it, and load its result."""
    with _locked(dispatcher.stats.cache_path):
        dispatcher.compile(tuple(numba.typeof(argument) for argument in arguments))


def as_numba(array: np.ndarray) -> np.ndarray:
    return array.view(np.int16) if array.dtype == np.float16 else array


def spread(dispatcher: Any, tiles: int, elements: int, *arguments: Any) -> None:
    """Call `dispatcher(first, last, *arguments)` for all tiles, on this rank's threads."""
    threads = min(elements // _LEAST_FOR_A_THREAD, tiles)
    if threads < 2 or (threads := min(threads, _thread_count())) < 2:
        dispatcher(0, tiles, *arguments)
        return
    ends = [tiles * thread // threads for thread in range(threads + 1)]
    pool = _pool(os.getpid())
    others = [pool.submit(dispatcher, *ends[at : at + 2], *arguments) for at in range(1, threads)]
    try:
        dispatcher(0, ends[1], *arguments)
    finally:
        wait(others)
    for other in others:
        other.result()


def _thread_count() -> int:
    """As many as the rank's other arithmetic has. Unless told, assume that all cores are taken."""
    if count := getattr(sys.modules.get("torch"), "get_num_threads", None):
        return int(count())
    given = os.environ.get("OMP_NUM_THREADS", "")
    return int(given) if given.isdecimal() else 1


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked one has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), "collab-kernel")


def _private_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"collab-numba-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:  # the cache holds code
        raise PermissionError(f"{folder} is open to other users")
    return folder


@contextmanager
def _locked(folder: str | None) -> Iterator[None]:
    with ExitStack() as stack:
        if folder is not None:
            # Where the file system has no locks, each process compiles: slower, but safe.
            with suppress(OSError):
                lock = stack.enter_context(Path(folder, "compile.lock").open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield
