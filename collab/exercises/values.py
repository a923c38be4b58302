"""Results and gradients as plain data, which travel without torch, and how two of them differ."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from numbers import Number
from operator import attrgetter
from typing import Any

import numpy as np

from collab.communication.device import device_of

_NOISE = 1e-6  # what rounding leaves of a float32 sum that should be zero


@dataclasses.dataclass(frozen=True)
class Opaque:
    """Stands for an object that holds nothing to compare."""

    kind: str


def _is_torch(value: Any, kind: str) -> bool:
    return "torch" in sys.modules and isinstance(value, attrgetter(kind)(sys.modules["torch"]))


def _parts(value: Any) -> dict[Any, Any] | None:
    """What a container holds, by key or position. A module holds its parameters."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value.named_parameters()) if _is_torch(value, "nn.Module") else None


def plain(value: Any) -> Any:
    """A copy made of dicts, lists, text, None and NumPy arrays."""
    if (parts := _parts(value)) is not None:
        copies = {str(key): plain(part) for key, part in parts.items()}
        return list(copies.values()) if isinstance(value, list | tuple) else copies
    if _is_torch(value, "Tensor"):
        tensor = value.detach().cpu().to_dense()
        return np.array((tensor.double() if tensor.is_floating_point() else tensor).numpy())
    if isinstance(value, str):
        return str(value)
    if isinstance(value, np.ndarray | np.generic | Number):
        array = np.array(value)
        return array if array.dtype.kind in "biufc" else array.astype(float)
    if (device := device_of(value)).is_gpu:
        return device.to_host(value)
    return None if value is None else Opaque(type(value).__name__)


def nbytes(value: Any) -> int:
    parts = _parts(value)
    return getattr(value, "nbytes", 0) if parts is None else sum(map(nbytes, parts.values()))


def differentiable(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The tensors in `value` that require a gradient, each with the way to it."""
    if _is_torch(value, "Tensor") and value.requires_grad:
        yield path, value
    for key, part in (_parts(value) or {}).items():
        yield from differentiable(part, f"{path}[{key!r}]")


def run_backward(result: Any) -> None:
    """From a loss whose gradient differs between ranks exactly where their results do.

    That is what a real loss gives, both to a result that is sharded and to one that is whole.
    """
    if outputs := [tensor for _, tensor in differentiable(result, "")]:
        torch = sys.modules["torch"]
        ramps = [torch.arange(y.numel(), device=y.device).cos().view(y.shape) for y in outputs]
        gradients = [(y.detach() + ramp).to(y) for y, ramp in zip(outputs, ramps, strict=True)]
        torch.autograd.backward(outputs, gradients)


def opaque_part(value: Any) -> Opaque | None:
    if isinstance(value, Opaque):
        return value
    return next(filter(None, map(opaque_part, (_parts(value) or {}).values())), None)


def difference(found: Any, expected: Any, tolerance: float, path: str) -> str | None:
    """The first way in which two plain values differ, in words."""
    if isinstance(expected, np.ndarray) and isinstance(found, list):
        if all(isinstance(row, np.ndarray) and row.shape == expected.shape[1:] for row in found):
            found = np.array(found)  # a list of rows will do for an array, and the reverse
    elif isinstance(expected, list) and isinstance(found, np.ndarray) and found.ndim:
        found = list(map(np.asarray, found))
    if isinstance(found, np.ndarray) and isinstance(expected, np.ndarray):
        return _of_arrays(found, expected, tolerance, path)
    ours, theirs = _parts(found), _parts(expected)
    if type(found) is not type(expected) or ours is None or theirs is None:
        if type(found) is type(expected) and found == expected:
            return None
    elif ours.keys() == theirs.keys():
        each = (difference(ours[k], theirs[k], tolerance, f"{path}[{k!r}]") for k in theirs)
        return next(filter(None, each), None)
    return f"{path} is {_described(found)}, not {_described(expected)}"


def _described(value: Any) -> str:
    match value:
        case np.ndarray():
            return f"an array of shape {value.shape}" if value.ndim else "a number"
        case list():
            return f"a list of {len(value)}"
        case dict():
            return f"a dict with the keys {list(value)!r:.80}"
        case Opaque():
            return f"a {value.kind}"
    return f"{value!r:.60}"


def _of_arrays(found: np.ndarray, expected: np.ndarray, tolerance: float, path: str) -> str | None:
    if found.shape != expected.shape:
        return f"{path} has shape {found.shape}, not {expected.shape}"
    finite = np.isfinite(expected)
    is_exact = expected.dtype.kind in "biu"
    margin = 0 if is_exact else tolerance * float(abs(expected[finite]).max(initial=0)) + _NOISE
    right = np.isclose(found, expected, rtol=0, atol=margin, equal_nan=True)
    if right.all():
        return None
    if expected.size > 1 and finite.all() and expected.any() and found.any():
        factor = float(abs(found * 1.0).sum() / abs(expected * 1.0).sum())
        if np.allclose(found / factor, expected, rtol=0, atol=margin):
            return f"{path} is {factor:.4g} times what it should be"
    at = np.unravel_index(right.argmin(), right.shape)
    place = f" at {list(map(int, at))}" if at else ""
    return f"{path}{place} is {found[at].item():.6g}, not {expected[at].item():.6g}"
