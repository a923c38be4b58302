"""One view of NumPy, CuPy and torch arrays, so that nothing below has to tell them apart."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from collab.communication.device import HOST, Device, device_of
from collab.communication.dtypes import STORAGE, Array, from_float32, to_float32

__all__ = ["Operand", "from_float32", "to_float32"]

_NAMES = {dtype: name for name, dtype in STORAGE.items() if name != "bfloat16"}
_SCALARS = (bool, int, float, np.generic)


class Operand:
    """A caller's array, seen as a NumPy or CuPy array over the same memory."""

    __slots__ = ("_is_copied", "array", "device", "dtype", "kind", "original", "shape")

    def __init__(self, x: Any, writable: bool = False, name: str = "x") -> None:
        self.original = x
        self.kind = "numpy"
        self.device: Device = HOST
        self._is_copied = False
        if type(x) is np.ndarray:
            array = x
        elif isinstance(x, np.ndarray):
            if isinstance(x, np.ma.MaskedArray):
                raise TypeError(f"{name} is a masked array, whose mask would be lost: use filled()")
            array = np.asarray(x)
        elif "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor):
            self.kind, self.device = "torch", device_of(x)
            array = self._memory_of(x, name)
        elif device_of(x).is_gpu:
            self.kind, self.device, array = "cupy", device_of(x), x
        else:
            raise TypeError(
                f"{name} must be a NumPy, CuPy or torch array, not {type(x).__name__}"
                + (
                    ": wrap it in numpy.array(...)"
                    if isinstance(x, (list, tuple, *_SCALARS))
                    else ""
                )
            )
        if self.kind != "torch":
            if (dtype := _NAMES.get(array.dtype)) is None:
                if array.dtype.name != "bfloat16":
                    raise _unsupported(name, array.dtype)
                dtype, array = "bfloat16", array.view(np.uint16)
            self.dtype: str = dtype
        self.array: Array = array
        self.shape: tuple[int, ...] = array.shape
        if writable and not (self.device is HOST and array.flags.carray):
            self._require_writable(name)

    def _memory_of(self, tensor: Any, name: str) -> Array:
        torch = sys.modules["torch"]
        if tensor.layout != torch.strided:
            raise TypeError(f"{name} is a sparse tensor: convert it with to_dense()")
        if not (tensor.is_cpu or self.device.is_gpu):
            raise TypeError(f"{name} is on {tensor.device}: move it to the CPU or a CUDA device")
        self.dtype = str(tensor.dtype).removeprefix("torch.")
        if self.dtype not in STORAGE:
            raise _unsupported(name, tensor.dtype)
        tensor = tensor.detach()
        return self.device.as_array(
            tensor.view(torch.uint16) if self.dtype == "bfloat16" else tensor
        )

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
    def on_device(self) -> bool:
        return self.device.is_gpu

    @property
    def xp(self) -> Any:
        return self.device.xp

    def on_stream(self) -> AbstractContextManager[None]:
        """Make the stream that the caller's library is using CuPy's current one."""
        return self.device.on_stream(self.device.current_stream(self.kind))

    def flat(self) -> Array:
        """The elements in C order, contiguous: a view if possible, else a copy."""
        if self.array.flags.c_contiguous:
            return self.array.ravel()
        self._is_copied = True
        with self.on_stream():
            return self.array.copy(order="C").reshape(-1)

    def store(self, flat: Array) -> Any:
        """Finish a write to what `flat()` gave, and return the caller's own object."""
        if self._is_copied:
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

    def __init__(self, items: Sequence[Any], writable: bool = False, name: str = "x") -> None:
        if not items:
            raise ValueError(f"{name} is an empty list: it needs one array for each rank")
        self.parts = [
            Operand(item, True, f"{name}[{index}]")
            if writable
            else readable(item, name=f"{name}[{index}]")
            for index, item in enumerate(items)
        ]
        first = self.parts[0]
        for index, part in enumerate(self.parts):
            require_like(part, f"{name}[{index}]", self._shape_for(part), first)
        self.original, self.array = items, first.array
        self.kind, self.dtype, self.device = first.kind, first.dtype, first.device
        self.shape = (len(items), *first.shape)

    def _shape_for(self, part: Operand) -> tuple[int, ...]:
        return self.parts[0].shape

    def flat(self) -> Array:
        with self.on_stream():
            return self.xp.concatenate([part.array.reshape(-1) for part in self.parts])

    def store(self, flat: Array) -> Any:
        for part, row in zip(self.parts, flat.reshape(self.shape), strict=True):
            part.array[...] = row
            part.store(row)
        return self.original


class Ragged(Stack):
    """A list of arrays that may differ in the length of their first axis."""

    def _shape_for(self, part: Operand) -> tuple[int, ...]:
        return (*part.shape[:1], *self.parts[0].shape[1:])


def readable(x: Any, op: str | None = None, writable: bool = False, name: str = "x") -> Operand:
    """An array or a number."""
    is_number = type(x) is not np.ndarray and isinstance(x, _SCALARS)
    return Scalar(x, op) if is_number else Operand(x, writable, name)


def rows(x: Any, writable: bool = False, name: str = "x") -> Operand:
    """An array, or a list of arrays in place of its first axis."""
    return (Stack if isinstance(x, list | tuple) else Operand)(x, writable, name)


def require_like(operand: Operand, name: str, shape: tuple[int, ...], like: Operand) -> None:
    if operand.shape != shape:
        raise ValueError(f"{name} has shape {operand.shape}, but it needs shape {shape}")
    if operand.dtype != like.dtype:
        raise TypeError(f"{name} has dtype {operand.dtype}, but it needs dtype {like.dtype}")
    if operand.device is not like.device:
        place = f"on {like.device.name}" if like.on_device else "in host memory"
        raise ValueError(f"{name} must be {place}, like the other arrays of this call")


def empty(shape: tuple[int, ...], dtype: str, kind: str, device: Device) -> Operand:
    """A new array of the given kind, for a result."""
    if kind == "torch":
        import torch

        return Operand(torch.empty(shape, dtype=getattr(torch, dtype), device=device.name))
    return Operand(as_kind(device.xp.empty(shape, STORAGE[dtype]), kind, dtype))


def as_kind(array: Array, kind: str, dtype: str) -> Any:
    if kind == "torch":
        import torch

        tensor = device_of(array).as_tensor(array)
        return tensor.view(torch.bfloat16) if dtype == "bfloat16" else tensor
    if dtype == "bfloat16":
        import ml_dtypes  # the caller's own array came from it

        return array.view(ml_dtypes.bfloat16)
    return array


def _unsupported(name: str, dtype: Any) -> TypeError:
    return TypeError(f"{name} has dtype {dtype}, which cannot be sent; use {', '.join(STORAGE)}")
