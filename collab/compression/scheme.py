"""What every way of taking a compressed mean has in common: its state, and when that commits."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from collab.communication import Communicator
from collab.communication.arrays import Operand, from_float32, to_float32
from collab.communication.device import Device, of_module
from collab.communication.dtypes import Array, array_module
from collab.compression.clock import CodecClock

#: Flat float32 arrays by name. One that is absent is all zeros.
State: TypeAlias = dict[str, Array]

FLOAT16_MAX = 65504.0


@dataclass(frozen=True)
class Vector:
    """One reducer's vector: who holds it, how it is cut up, and which errors are kept."""

    comm: Communicator
    clock: CodecClock
    device: Device
    size: int
    keep_worker: bool
    keep_server: bool

    @property
    def xp(self) -> Any:
        return self.device.xp

    @property
    def chunk_length(self) -> int:
        return 8 * -(-self.size // (8 * self.comm.size))

    def chunk(self, rank: int) -> slice:
        """The elements that `rank` serves, without padding: there may be none."""
        length = self.chunk_length
        return slice(min(rank * length, self.size), min((rank + 1) * length, self.size))

    def served(self, rank: int) -> int:
        chunk = self.chunk(rank)
        return chunk.stop - chunk.start

    def phase(self, name: str) -> AbstractContextManager[None]:
        return self.clock.phase(name, self.device)


class Scheme(ABC):
    """Reduces vectors of one size on one device."""

    def __init__(self, vector: Vector) -> None:
        self.vector = vector

    @abstractmethod
    def run(self, x: Operand, seed: tuple[int, ...], signature: tuple) -> None:
        """Overwrite `x` with the mean. State changes only if that is finite and nothing raised."""

    @abstractmethod
    def last_call_finite(self) -> bool: ...

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def load(self, state: State) -> None: ...

    @abstractmethod
    def undo_point(self) -> Callable[[], None]:
        """What brings back the present state, after one more call at most."""

    def error_norms(self) -> tuple[float, float]:
        state = self.state()
        return norm(state.get("worker_error")), norm(state.get("server_error"))


class ArrayScheme(Scheme):
    """A scheme written as a pure function from an input and a state to the next of each."""

    def __init__(self, vector: Vector) -> None:
        super().__init__(vector)
        self._state: State = {}
        self._finite = True

    @abstractmethod
    def step(
        self, x: Array, state: State, seed: tuple[int, ...], signature: tuple
    ) -> tuple[Array, State]:
        """The mean and the next state, leaving the arguments as they are."""

    def run(self, x: Operand, seed: tuple[int, ...], signature: tuple) -> None:
        flat = x.flat()
        # Non-finite values are an expected case, and are reported once, through the output.
        with np.errstate(over="ignore", invalid="ignore"):
            mean, state = self.step(to_float32(flat, x.dtype), self._state, seed, signature)
        with self.vector.phase("store"):
            finite = all_finite(mean)
            if not finite:
                mean = self.vector.xp.full_like(mean, np.nan)
            flat[...] = narrow(mean, x.dtype)
            x.store(flat)
        self._finite = finite
        if finite:
            dropped = {
                "worker_error": self.vector.keep_worker,
                "server_error": self.vector.keep_server,
            }
            self._state = {name: array for name, array in state.items() if dropped.get(name, True)}

    def last_call_finite(self) -> bool:
        return self._finite

    def state(self) -> State:
        return self._state

    def load(self, state: State) -> None:
        self._state = {name: self.vector.xp.array(array) for name, array in state.items()}

    def undo_point(self) -> Callable[[], None]:
        return partial(setattr, self, "_state", self._state)


def narrow(values: Array, dtype: str) -> Array:
    """Round to `dtype`. Feedback can overshoot float16's range, which must not become inf."""
    if dtype == "float16":
        values = values.clip(-FLOAT16_MAX, FLOAT16_MAX)
    return from_float32(values, dtype)


def all_finite(values: Array) -> bool:
    return bool(array_module(values).isfinite(values).all())


def norm(values: Array | None) -> float:
    if values is None:
        return 0.0
    piece = 1 << (16 if array_module(values) is np else 22)
    wide = (values[at : at + piece].astype("float64") for at in range(0, values.size, piece))
    return math.sqrt(float(sum((part * part).sum() for part in wide)))


class RandomStream:
    """Stands for `xp`'s generator with this seed, and makes it only if it is drawn from.

    Making cuRAND's takes longer than compressing, and most compressors draw nothing.
    """

    def __init__(self, xp: Any, *seed: int) -> None:
        self._xp, self._seed = xp, seed

    @cached_property
    def _generator(self) -> Any:
        return of_module(self._xp).random_generator(np.random.SeedSequence(self._seed))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator, name)


def generator(xp: Any, *seed: int) -> Any:
    """A random stream of its own for every distinct seed tuple, on `xp`'s device."""
    return np.random.default_rng(seed) if xp is np else RandomStream(xp, *seed)
