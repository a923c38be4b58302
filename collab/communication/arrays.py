"""One view of NumPy, CuPy and torch arrays, so that nothing below has to tell them apart."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from collab.communication import devices
from collab.communication.dtypes import STORAGE, Array, from_float32, to_float32

__all__ = ["Operand", "from_float32", "to_float32"]

_NAMES = {dtype: name for name, dtype in STORAGE.items() if name != "bfloat16"}
_SCALARS = (bool, int, float, np.generic)
_NO_STREAM = nullcontext()


class Operand:
    """A caller's array, seen as a NumPy or CuPy array over the same memory."""

    __slots__ = ("_copy", "array", "dtype", "kind", "on_device", "original", "shape")

    def __init__(self, x: Any, writable: bool = False, name: str = "x") -> None:
        self.original = x
        self._copy: Array = None
        if isinstance(x, np.ndarray):
            if type(x) is not np.ndarray and isinstance(x, np.ma.MaskedArray):
                raise TypeError(f"{name} is a masked array, whose mask would be lost: use filled()")
            self.kind, self.on_device = "numpy", False
            self._adopt(np.asarray(x), name)
        elif "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor):
            self.kind, self.on_device = "torch", x.is_cuda
            self._adopt_tensor(x, name)
        elif "cupy" in sys.modules and isinstance(x, sys.modules["cupy"].ndarray):
            self.kind, self.on_device = "cupy", True
            self._adopt(x, name)
        else:
            raise TypeError(
                f"{name} must be a NumPy, CuPy or torch array, not {type(x).__name__}"
                + (
                    ": wrap it in numpy.array(...)"
                    if isinstance(x, (list, tuple, *_SCALARS))
                    else ""
                )
            )
        self.shape: tuple[int, ...] = self.array.shape
        if writable:
            self._require_writable(name)

    def _adopt(self, array: Array, name: str) -> None:
        dtype = _NAMES.get(array.dtype)
        if dtype is None:
            if array.dtype.name != "bfloat16":
                raise _unsupported(name, array.dtype)
            dtype, array = "bfloat16", array.view(np.uint16)
        self.array: Array = array
        self.dtype: str = dtype

    def _adopt_tensor(self, tensor: Any, name: str) -> None:
        torch = sys.modules["torch"]
        if tensor.layout != torch.strided:
            raise TypeError(f"{name} is a sparse tensor: convert it with to_dense()")
        if not (tensor.is_cpu or tensor.is_cuda):
            raise TypeError(f"{name} is on {tensor.device}: move it to the CPU or a CUDA device")
        self.dtype = str(tensor.dtype).removeprefix("torch.")
        if self.dtype not in STORAGE:
            raise _unsupported(name, tensor.dtype)
        tensor = tensor.detach()
        if self.dtype == "bfloat16":
            tensor = tensor.view(torch.uint16)
        if self.on_device:
            with self.on_stream():
                self.array = devices.cupy().from_dlpack(tensor)
        else:
            self.array = tensor.numpy()

    def _require_writable(self, name: str) -> None:
        array = self.array
        if not self.on_device and not array.flags.writeable:
            raise ValueError(f"{name} is read-only, and the result goes there: pass a copy of it")
        if not array.flags.c_contiguous and any(
            stride == 0 and length > 1
            for stride, length in zip(array.strides, array.shape, strict=True)
        ):
            raise ValueError(f"{name} is an expanded view whose elements share memory: copy it")

    @property
    def xp(self) -> Any:
        return devices.cupy() if self.on_device else np

    def on_stream(self) -> AbstractContextManager[Any]:
        """Make the stream that the caller's library is using CuPy's current one."""
        if not self.on_device:
            return _NO_STREAM
        return devices.on_stream(devices.current_stream(self.kind))

    def flat(self) -> Array:
        """The elements in C order, contiguous: a view if possible, else a copy."""
        if self.array.flags.c_contiguous:
            return self.array.ravel()
        with self.on_stream():
            self._copy = self.array.copy(order="C").reshape(-1)
        return self._copy

    def store(self, flat: Array) -> Any:
        """Finish a write to what `flat()` gave, and return the caller's own object."""
        if self._copy is not None:
            self.array[...] = flat.reshape(self.shape)
        if self.kind == "torch":
            sys.modules["torch"].autograd.graph.increment_version(self.original)
        return self.original

    def wrap(self, array: Array) -> Any:
        """`array` as the kind of array that the caller passed."""
        same_storage = array.dtype == self.array.dtype
        return as_kind(array, self.kind, self.dtype if same_storage else array.dtype.name)


class Scalar(Operand):
    """A number, which cannot be changed in place: the result is returned as a new one."""

    __slots__ = ()

    def __init__(self, x: Any, op: str | None = None) -> None:
        if op == "mean" and isinstance(x, int | np.integer | np.bool_):
            x = float(x)
        elif op == "sum" and isinstance(x, bool | np.bool_):
            x = int(x)
        super().__init__(np.array(x))
        self.original = x

    def store(self, flat: Array) -> Any:
        if isinstance(self.original, np.generic):
            return flat.view(self.original.dtype)[0]
        return flat.item()


class Stack(Operand):
    """A list of like arrays that stands for one array with a leading axis."""

    __slots__ = ("_parts",)

    def __init__(self, items: Sequence[Any], writable: bool = False, name: str = "x") -> None:
        if not items:
            raise ValueError(f"{name} is an empty list: it needs one array for each rank")
        self._parts = [
            Operand(item, True, f"{name}[{index}]")
            if writable
            else readable(item, name=f"{name}[{index}]")
            for index, item in enumerate(items)
        ]
        first = self._parts[0]
        for index, part in enumerate(self._parts):
            require_like(part, f"{name}[{index}]", first.shape, first)
        self.original, self.array = items, first.array
        self.kind, self.dtype, self.on_device = first.kind, first.dtype, first.on_device
        self.shape = (len(items), *first.shape)

    def flat(self) -> Array:
        with self.on_stream():
            return self.xp.concatenate([part.array.reshape(-1) for part in self._parts])

    def store(self, flat: Array) -> Any:
        for part, row in zip(self._parts, flat.reshape(self.shape), strict=True):
            part.array[...] = row
            part.store(row)
        return self.original


def readable(x: Any, op: str | None = None, writable: bool = False, name: str = "x") -> Operand:
    """An array or a number."""
    return Scalar(x, op) if isinstance(x, _SCALARS) else Operand(x, writable, name)


def rows(x: Any, writable: bool = False, name: str = "x") -> Operand:
    """An array, or a list of arrays in place of its first axis."""
    return (Stack if isinstance(x, list | tuple) else Operand)(x, writable, name)


def require_like(operand: Operand, name: str, shape: tuple[int, ...], like: Operand) -> None:
    if operand.shape != shape:
        raise ValueError(f"{name} has shape {operand.shape}, but it needs shape {shape}")
    if operand.dtype != like.dtype:
        raise TypeError(f"{name} has dtype {operand.dtype}, but it needs dtype {like.dtype}")
    if operand.on_device != like.on_device:
        place = "on the GPU" if like.on_device else "in host memory"
        raise ValueError(f"{name} must be {place}, like the other arrays of this call")


def empty(shape: tuple[int, ...], dtype: str, kind: str, on_device: bool) -> Operand:
    """A new array of the given kind, for a result."""
    if kind == "torch":
        import torch

        device = devices.current_device() if on_device else "cpu"
        return Operand(torch.empty(shape, dtype=getattr(torch, dtype), device=device))
    xp = devices.cupy() if on_device else np
    return Operand(as_kind(xp.empty(shape, STORAGE[dtype]), kind, dtype))


def as_kind(array: Array, kind: str, dtype: str) -> Any:
    if kind == "torch":
        import torch

        on_host = isinstance(array, np.ndarray)
        tensor = torch.from_numpy(array) if on_host else torch.from_dlpack(array)
        return tensor.view(torch.bfloat16) if dtype == "bfloat16" else tensor
    if dtype == "bfloat16":
        import ml_dtypes  # the caller's own array came from it

        return array.view(ml_dtypes.bfloat16)
    return array


def _unsupported(name: str, dtype: Any) -> TypeError:
    return TypeError(f"{name} has dtype {dtype}, which cannot be sent; use {', '.join(STORAGE)}")
