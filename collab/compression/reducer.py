"""The interface of a reducer, the exact one, and the part that all compressed ones share."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np

from collab.arguments import require_count
from collab.communication import Communicator
from collab.communication.arrays import Operand, to_float32
from collab.communication.device import HOST, Device
from collab.communication.dtypes import FLOATS, Array
from collab.compression.clock import CodecClock
from collab.compression.compressor import require_communicator, to_host
from collab.compression.saved import from_bytes, require_saved_by, to_bytes
from collab.compression.scheme import Scheme, State, Vector, all_finite

STATE_VERSION = 1


@runtime_checkable
class Reducer(Protocol):
    """Overwrites `x` with its mean over the ranks, exact or not, and returns it."""

    def __call__(self, x: Any, /) -> Any: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any], /) -> None: ...

    def reset(self) -> None: ...


class ExactMean:
    """The uncompressed baseline, with the interface of the compressed reducers."""

    codec_seconds = 0.0
    worker_error = server_error = None

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self._last: Any = None

    def __repr__(self) -> str:
        return "ExactMean()"

    def __call__(self, x: Any) -> Any:
        self._last = self.comm.allreduce(x, op="mean")
        return self._last

    @property
    def last_call_finite(self) -> bool:
        """Scans the last result when asked, so that the baseline pays for nothing extra."""
        if self._last is None:
            return True
        last = Operand(self._last, writable=False)
        with last.on_stream():
            return all_finite(to_float32(last.array, last.dtype))

    def error_norms(self) -> tuple[float, float]:
        return 0.0, 0.0

    def residual(self) -> None:
        return None

    def set_residual(self, residual: Any) -> None:
        """The exact mean owes nothing, so this does nothing."""

    def undo_point(self) -> Callable[[], None]:
        return lambda: None

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "reducer": repr(self)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        require_saved_by(state, "reducer", repr(self), STATE_VERSION)

    def reset(self) -> None:
        self._last = None


class FeedbackReducer(ABC):
    """A reducer that carries errors from call to call, for one shape of array."""

    #: The parts of the state that are the same on every rank.
    _replicated: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self, comm: Communicator, settings: str, keep: tuple[bool, bool], seed: int
    ) -> None:
        require_communicator(comm, "first", "allgather")
        require_count("seed", seed, least=0)
        self.comm = comm
        self._settings, self._keep, self._seed = settings, keep, int(seed)
        self._clock = CodecClock(comm)
        self._shape: tuple[int, ...] = ()
        self._scheme: Scheme | None = None
        self._calls = 0

    @abstractmethod
    def _new_scheme(self, vector: Vector, shape: tuple[int, ...]) -> Scheme: ...

    def __repr__(self) -> str:
        return self._settings

    def __call__(self, x: Any) -> Any:
        operand = Operand(x, writable=True)
        self._reduce(operand, lambda scheme, *details: scheme.run(operand, *details))
        return x

    def _reduce(self, operand: Operand, run: Callable[[Any, tuple[int, ...], tuple], None]) -> None:
        """Keep the books around `run(scheme, seed, signature)`."""
        shape = tuple(operand.shape)
        if operand.dtype not in FLOATS:
            raise TypeError(f"only floating-point arrays can be compressed, not {operand.dtype}")
        if self._scheme is not None and shape != self._shape:
            raise ValueError(
                f"this reducer carries the error of an array of shape {self._shape}, but was "
                f"given shape {shape}. Make one reducer for each array, or call reset() first."
            )
        signature = (shape, operand.dtype, self._settings, self._seed)
        with self.comm.uninterrupted(), operand.on_stream():
            scheme = self._scheme
            if scheme is None:
                scheme = self._build(shape, operand.device, {})
            elif scheme.vector.device is not operand.device:
                with self._settled():
                    state = {name: to_host(array) for name, array in scheme.state().items()}
                scheme = self._build(shape, operand.device, state)
            self._clock.follow_latest(operand.device)
            if scheme.vector.size:
                run(scheme, (self._seed, self._calls), signature)
            else:  # No payload, but the other ranks may not agree that it is empty.
                nothing = operand.xp.empty((self.comm.size, 0), np.uint8)
                self.comm.alltoall(nothing, signature=signature)
            self._scheme, self._shape = scheme, shape
            self._calls += 1

    def undo_point(self) -> Callable[[], None]:
        """A function that takes back the next call, whether that ends well or not. No copies."""
        scheme, shape, calls = self._scheme, self._shape, self._calls
        restore = scheme.undo_point() if scheme else lambda: None

        def undo() -> None:
            if self._calls > calls + 1:
                raise RuntimeError("only one call can be taken back, and there have been more")
            restore()
            self._scheme, self._shape, self._calls = scheme, shape, calls

        return undo

    @property
    def codec_seconds(self) -> float:
        """All the time spent encoding and decoding so far."""
        return self._clock.seconds

    @property
    def last_call_finite(self) -> bool:
        """False, on every rank, if the last call gave NaN and left the errors as they were."""
        with self._settled():
            return self._scheme is None or self._scheme.last_call_finite()

    @property
    def worker_error(self) -> Array | None:
        """What this rank has yet to send, in the input's shape; None before the first call."""
        return self._snapshot("worker_error", self._shape)

    @property
    def server_error(self) -> Array | None:
        """What this rank has yet to pass on of the chunk that it serves, without padding."""
        served = self._scheme.vector.served(self.comm.rank) if self._scheme else 0
        return self._snapshot("server_error", (served,))

    def error_norms(self) -> tuple[float, float]:
        """The Euclidean norms of this rank's worker and server error; 0 where there is none."""
        with self._settled():
            return self._scheme.error_norms() if self._scheme else (0.0, 0.0)

    def residual(self) -> Array | None:
        """Both errors as one array in the input's shape, whose mean over ranks is still owed.

        Unlike the server error it does not depend on the chunks, so it can be cut up and given
        to reducers of other shapes with `set_residual`. None before the first call.
        """
        if self._scheme is None:
            return None
        vector = self._scheme.vector
        with self._settled():
            state = self._scheme.state()
            owed = vector.xp.zeros(vector.size, np.float32)
            owed += state.get("worker_error", 0)
            owed[vector.chunk(self.comm.rank)] += self.comm.size * state.get("server_error", 0)
        return owed.reshape(self._shape)

    def set_residual(self, residual: Any) -> None:
        """Start afresh for arrays of the shape of `residual`, which the next call makes up."""
        owed = Operand(residual, writable=False)
        with owed.on_stream():
            values = to_float32(owed.flat(), owed.dtype)
            if not all_finite(values):
                raise ValueError("the residual has non-finite values")
            self._adopt(tuple(owed.shape), owed.device, {"worker_error": values})

    def reset(self) -> None:
        """Forget the errors and the shape, and restart the random stream."""
        with self._settled():
            self._scheme, self._shape, self._calls = None, (), 0

    def state_dict(self) -> dict[str, Any]:
        """This rank's state in plain Python values, as `torch.load(weights_only=True)` needs."""
        with self._settled():
            arrays = self._scheme.state() if self._scheme else {}
            return {
                "version": STATE_VERSION,
                "reducer": self._settings,
                "world_size": int(self.comm.size),
                "rank": int(self.comm.rank),
                "seed": self._seed,
                "calls": self._calls,
                "shape": list(self._shape) if self._scheme else None,
                "arrays": {name: to_bytes(array) for name, array in arrays.items()},
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry on from `state_dict()`, bit for bit if the rank and the rank count are the same."""
        require_saved_by(state, "reducer", self._settings, STATE_VERSION)
        seed, calls, shape = state["seed"], state["calls"], state["shape"]
        arrays = {name: from_bytes(pieces) for name, pieces in state["arrays"].items()}
        if state["world_size"] != self.comm.size:
            warnings.warn(
                f"this state was saved with {state['world_size']} ranks and there are now "
                f"{self.comm.size}, so the compression errors are reset to zero",
                stacklevel=2,
            )
            arrays = {name: arrays[name] for name in self._replicated if name in arrays}
        elif state["rank"] != self.comm.rank and set(arrays) - set(self._replicated):
            raise ValueError(
                f"rank {self.comm.rank} was given the state of rank {state['rank']}. Each rank "
                "has errors of its own, so each must save and load its own state_dict()."
            )
        if shape is None:
            self.reset()
        else:
            self._adopt(tuple(shape), HOST, arrays)
        self._seed, self._calls = seed, calls

    def _build(self, shape: tuple[int, ...], device: Device, state: State) -> Scheme:
        vector = Vector(self.comm, self._clock, device, math.prod(shape), *self._keep)
        for name, size in (
            ("worker_error", vector.size),
            ("server_error", vector.served(vector.comm.rank)),
        ):
            if name in state and state[name].size != size:
                raise ValueError(f"the saved {name} has {state[name].size} elements, not {size}")
        scheme = self._new_scheme(vector, shape)
        if state:
            scheme.load(state)
        return scheme

    def _adopt(self, shape: tuple[int, ...], device: Device, state: State) -> None:
        with self._settled():
            self._scheme, self._shape = self._build(shape, device, state), shape

    def _snapshot(self, name: str, shape: tuple[int, ...]) -> Array | None:
        if self._scheme is None:
            return None
        xp = self._scheme.vector.xp
        with self._settled():
            snapshot = xp.zeros(math.prod(shape), np.float32)
            snapshot[...] = self._scheme.state().get(name, 0)
        if xp is np:
            snapshot.flags.writeable = False
        return snapshot.reshape(shape)

    @contextmanager
    def _settled(self) -> Iterator[None]:
        """State is looked at between calls, from any stream, so the device must be idle."""
        self._wait_for_device()
        yield
        self._wait_for_device()

    def _wait_for_device(self) -> None:
        if self._scheme is not None:
            self._scheme.vector.device.synchronize()
