"""The interface of a compressor."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import is_dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from collab.communication import Communicator
from collab.communication.device import device_of
from collab.communication.dtypes import Array, array_module

Payload: TypeAlias = tuple[Array, ...]


class Compressor(ABC):
    """Turns float32 values into fewer bytes and back. It keeps no state between calls.

    Subclassing is optional: any object with `encode` and `decode` will do. A reducer passes
    one-dimensional arrays that are finite and not empty: NumPy's on the CPU, CuPy's on a GPU.
    """

    #: The scheme that `CompressedAllreduce` uses unless it is given another.
    scheme: ClassVar[str] = "two-stage"

    @abstractmethod
    def encode(self, x: Array, *, rng: Any) -> Payload:
        """The arrays to send. Their shapes and dtypes must follow from `x.shape` alone."""

    @abstractmethod
    def decode(self, payload: Payload, like: Array) -> Array:
        """The values that `payload` stands for, in the shape of `like`."""

    def encode_chunks(self, chunks: Sequence[Array], *, rng: Any) -> list[Payload]:
        """One payload for each piece of a vector. Override it to share a scale between them."""
        return [self.encode(chunk, rng=rng) for chunk in chunks]


def module_of(x: Array) -> Any:
    """NumPy or CuPy, for an array that a user has handed straight to a compressor."""
    if not hasattr(x, "__array_function__"):
        raise TypeError(
            f"a compressor works on NumPy and CuPy arrays, not on a {type(x).__name__}: convert "
            "it first. Reducers and check_compressor take torch tensors too."
        )
    return array_module(x)


def to_host(x: Array) -> np.ndarray:
    return device_of(x).to_host(x)


def is_compressor(candidate: object) -> bool:
    return all(callable(getattr(candidate, name, None)) for name in ("encode", "decode"))


def require_compressor(candidate: object) -> None:
    if isinstance(candidate, type) and is_compressor(candidate):
        name = candidate.__name__
        raise TypeError(f"{name} is a class; pass an instance of it, as in {name}(...)")
    if not is_compressor(candidate):
        raise TypeError(
            "a compressor has the methods encode(x, *, rng) and decode(payload, like), "
            f"which {candidate!r} lacks"
        )


def require_communicator(comm: Communicator, place: str, needs: str = "allreduce") -> None:
    """`place` is the argument's position in words, and `needs` what the caller will use."""
    if not hasattr(comm, needs):
        raise TypeError(f"the {place} argument is the communicator, not {comm!r:.60}")


def describe(compressor: object) -> str:
    """Its class and its plain settings, free of addresses, so that ranks can compare them."""
    names = getattr(compressor, "__dict__", None)
    if names is None and is_dataclass(compressor):
        names = compressor.__dataclass_fields__
    settings = {name: getattr(compressor, name) for name in names or () if name[0] != "_"}
    shown = [
        f"{name}={(value.item() if isinstance(value, np.generic) else value)!r}"
        for name, value in settings.items()
        if isinstance(value, int | float | str | np.generic)
    ]
    return f"{type(compressor).__name__}({', '.join(shown)})"
