"""Where arrays live. No other part of collab imports CuPy or touches `torch.cuda`."""

import sys
from functools import cache
from typing import Any

import numpy as np

from collab.communication.device.cuda import Cuda, load_cupy
from collab.communication.device.host import Device

__all__ = ["HOST", "Cuda", "Device", "current_gpu", "device_of", "gpu", "named", "of_module"]

HOST = Device()


@cache
def gpu(index: int) -> Cuda:
    return Cuda(index)


def current_gpu() -> Cuda:
    return gpu(load_cupy().cuda.runtime.getDevice())


def named(name: Any) -> Device:
    """From `comm.device`, or anything else that torch takes for a device."""
    kind, _, index = str(name).partition(":")
    return HOST if kind != "cuda" else gpu(int(index)) if index else current_gpu()


def of_module(xp: Any) -> Device:
    """Where NumPy or CuPy would put a new array."""
    return HOST if xp is np else current_gpu()


def device_of(x: Any) -> Device:
    """The GPU that holds a CuPy array or a CUDA tensor; for anything else, the host."""
    if type(x) is np.ndarray:
        return HOST
    if "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor):
        return _of_tensor(x)
    if "cupy" in sys.modules and isinstance(x, sys.modules["cupy"].ndarray):
        return gpu(x.device.id)
    return HOST


def _of_tensor(tensor: Any) -> Device:
    return gpu(tensor.device.index) if tensor.is_cuda else HOST
