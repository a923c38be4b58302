"""Device arrays: NumPy's memory, reached only through work on a stream."""

import operator
import weakref
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partialmethod
from types import SimpleNamespace

import numpy as np
from simulated_gpu import fails

from cupy._streams import current_device, get_current_stream


@dataclass
class Block:
    """What the views of one allocation share."""

    device: int
    is_a_tensors: bool = False
    owner: object = None


class Address(int):
    """Keeps its array alive, as a pool keeps memory from reuse until its stream has passed."""


class MemoryPool:
    """Only counts."""

    in_use = []

    def __init__(self):
        self.malloc, self._used, self._most = self, 0, 0

    def count(self, nbytes):
        self._used += nbytes
        self._most = max(self._most, self._used)

    def used_bytes(self):
        return self._used

    def total_bytes(self):
        return self._most

    def free_all_blocks(self):
        self._most = self._used


@contextmanager
def using_allocator(pool):
    MemoryPool.in_use.append(pool)
    try:
        yield
    finally:
        MemoryPool.in_use.pop()


def poisoned(shape, dtype, like=None):
    """Memory that nothing has written yet: NaN, or -1."""
    memory = np.empty(shape, dtype) if like is None else np.empty_like(like, subok=False)
    memory.ravel("K").view(np.uint8).fill(0xFF if memory.dtype != bool else 0)
    return memory


def allocate(shape, dtype, like=None):
    if fails("allocation"):
        raise MemoryError("Out of memory allocating on the GPU")
    array = ndarray.over(poisoned(shape, dtype, like), Block(current_device()))
    for pool in MemoryPool.in_use:
        pool.count(array.nbytes)
        weakref.finalize(array._block, pool.count, -array.nbytes)
    return array


def upload(host):
    array, values = allocate(None, None, host), host.copy()
    get_current_stream().enqueue(lambda: np.copyto(array._host, values))
    return array


def _unwrap(value, arrays, is_index=False):
    if isinstance(value, ndarray):
        if value._block.device != current_device():
            raise ValueError(f"the array is on GPU {value._block.device}, which is not current")
        arrays.append(value)
        return value._host
    if isinstance(value, np.ndarray) and value.ndim and not is_index:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if type(value) in (list, tuple):
        return type(value)(_unwrap(item, arrays, is_index) for item in value)
    return value


def call(function, *args, _index=None, **kwargs):
    """Queue a NumPy function. A trial on whatever the arrays hold now gives the result's shape."""
    arrays, out = [], kwargs.get("out")
    if isinstance(function, np.ufunc) and len(args) > function.nin:
        out = args[-1]
    elif function in (np.copyto, np.ndarray.fill, operator.setitem):
        out = args[0]
    inputs = [_unwrap(value, arrays, at == _index) for at, value in enumerate(args)]
    options = {name: _unwrap(value, arrays) for name, value in kwargs.items()}
    if out is not None:
        get_current_stream().enqueue(lambda: function(*inputs, **options), arrays)
        return out[0] if isinstance(out, tuple) else out
    with np.errstate(all="ignore"):
        trial = function(*inputs, **options)
    many, fresh = isinstance(trial, list | tuple), {}

    def wrap(at, result):
        if not isinstance(result, np.ndarray | np.generic):
            return result
        for array in arrays:
            if result is array._host:
                return array
            if np.may_share_memory(result, array._host):
                return ndarray.over(result, array._block)
        fresh[at] = allocate(None, None, np.asarray(result))
        return fresh[at]

    def run():
        results = function(*inputs, **options)
        for at, array in fresh.items():
            array._host[...] = results[at] if many else results

    wrapped = [wrap(*each) for each in enumerate(trial if many else [trial])]
    if any(array.size for array in fresh.values()):
        get_current_stream().enqueue(run, arrays)
    return wrapped if many else wrapped[0]


def call_when_known(function, *args, **kwargs):
    """For a function that needs the values in order to know its result's shape."""
    get_current_stream().synchronize()
    return call(function, *args, **kwargs)


class ndarray:
    __hash__ = None
    __module__ = "cupy"

    def __init__(self, size, dtype, pointer):
        self._host = pointer.memory.bytes[: size * np.dtype(dtype).itemsize].view(dtype)
        self._block = Block(pointer.memory.device, owner=pointer.memory)

    @classmethod
    def over(cls, host, block):
        array = object.__new__(cls)
        array._host, array._block = host, block
        return array

    @classmethod
    def of_tensor(cls, tensor, device):
        return cls.over(tensor.numpy(), Block(device, is_a_tensors=True))

    def as_tensor(self):
        import torch

        get_current_stream().synchronize()  # DLPack orders the streams
        self._block.is_a_tensors = True
        return torch.from_numpy(self._host)

    def __getattr__(self, name):
        if name in ("shape", "dtype", "size", "ndim", "nbytes", "itemsize", "strides"):
            return getattr(self._host, name)
        raise AttributeError(f"'cupy.ndarray' object has no attribute {name!r}")

    @property
    def flags(self):
        flags = self._host.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    @property
    def device(self):
        return SimpleNamespace(id=self._block.device)

    @property
    def data(self):
        address = Address(self._host.ctypes.data)
        address.array = self
        return SimpleNamespace(ptr=address)

    @property
    def T(self):
        return self.transpose()

    def get(self, out=None, blocking=True):
        out = poisoned(self.shape, self.dtype) if out is None else out
        work = get_current_stream().enqueue(lambda: np.copyto(out, self._host, "no"), [self])
        if blocking or type(out) is np.ndarray:
            work.finish()
        return out

    def set(self, host):
        values = host.copy() if type(host) is np.ndarray else host
        get_current_stream().enqueue(lambda: np.copyto(self._host, values, "no"), [self])

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return call(ufunc, *args, **kwargs) if method == "__call__" else NotImplemented

    def __array_function__(self, function, types, args, kwargs):
        return call(function, *args, **kwargs)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if not any(part is ... for part in key):
            key = (*key, ...)  # one element is a view too
        masked = any(isinstance(part, ndarray) and part.dtype == bool for part in key)
        return (call_when_known if masked else call)(operator.getitem, self, key, _index=1)

    def __setitem__(self, key, value):
        call(operator.setitem, self, key, value, _index=1)

    def __deepcopy__(self, memo):
        return self.copy()

    def __reduce__(self):
        return upload, (self.get(),)


def _queued(array, function, *args, **kwargs):
    return call(function, array, *args, **kwargs)


def _read(array, name, *args):
    return getattr(array.get(), name)(*args)


for _name in (
    *("all", "any", "argmax", "argmin", "argsort", "astype", "clip", "copy", "cumsum", "dot"),
    *("fill", "flatten", "max", "mean", "min", "prod", "ravel", "repeat", "reshape", "round"),
    *("squeeze", "std", "sum", "transpose", "var", "view", "__abs__", "__invert__", "__neg__"),
    *("__eq__", "__ge__", "__gt__", "__le__", "__lt__", "__ne__", "__matmul__"),
):
    setattr(ndarray, _name, partialmethod(_queued, getattr(np.ndarray, _name)))
for _name in ("item", "tobytes", "tolist", "__bool__", "__float__", "__format__", "__int__"):
    setattr(ndarray, _name, partialmethod(_read, _name))
ndarray.__repr__, ndarray.__str__ = (partialmethod(_read, name) for name in ("__repr__", "__str__"))
for _name, _ufunc in {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide},
    **{"floordiv": np.floor_divide, "mod": np.mod, "pow": np.power, "and": np.bitwise_and},
    **{"or": np.bitwise_or, "xor": np.bitwise_xor, "lshift": np.left_shift},
    **{"rshift": np.right_shift},
}.items():
    setattr(ndarray, f"__{_name}__", partialmethod(_queued, _ufunc))
    setattr(ndarray, f"__r{_name}__", lambda a, b, ufunc=_ufunc: call(ufunc, b, a))
    setattr(ndarray, f"__i{_name}__", lambda a, b, ufunc=_ufunc: call(ufunc, a, b, a))
