"""NumPy's functions, put off on a stream, on arrays that the host may not read."""

from functools import partial

import numpy as np

from cupy import cuda
from cupy._arrays import allocate, call, call_when_known, ndarray, upload
from cupy._kernels import RawModule
from cupy._version import __version__

_SIZED_BY_VALUES = ("nonzero", "flatnonzero", "argwhere", "unique", "bincount")


def __getattr__(name):
    found = getattr(np, name)
    if name.startswith("_"):
        raise AttributeError(name)
    if isinstance(found, type) or not callable(found):
        return found
    return partial(call_when_known if name in _SIZED_BY_VALUES else call, found)


def empty(shape, dtype=float):
    return allocate(shape, dtype)


def empty_like(like, dtype=None):
    return allocate(like.shape, dtype or like.dtype)


def _converting(function):
    def convert(x, *args, **kwargs):
        first = x[0] if isinstance(x, list | tuple) and x else x
        if isinstance(first, ndarray):
            return call(function, x, *args, **kwargs)
        return upload(function(x, *args, **kwargs))

    return convert


array, asarray = _converting(np.array), _converting(np.asarray)
ascontiguousarray = _converting(np.ascontiguousarray)
asnumpy = ndarray.get


def RawKernel(code, name):
    return RawModule(code=code).get_function(name)


get_default_memory_pool = cuda.MemoryPool


class _Linalg:
    def __getattr__(self, name):
        return partial(call_when_known, getattr(np.linalg, name))


class _Random:
    generators_made = 0

    def __init__(self, source):
        self._source = source

    def default_rng(self, seed=None):
        assert seed is None or isinstance(seed, int), "CuPy takes no sequence for a seed"
        _Random.generators_made += 1
        return _Random(np.random.default_rng(seed))

    def __getattr__(self, name):
        draw = getattr(self._source, name)
        return lambda *args, **kwargs: upload(np.asarray(draw(*args, **kwargs)))


linalg, random = _Linalg(), _Random(np.random)
