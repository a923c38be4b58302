"""An optimizer's collectives. Each says, alike on all ranks, whether its result can be used."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from collab.communication import Communicator
from collab.compression import as_reducer
from collab.training.optimizers.blocks import is_usable


class Channel:
    def __init__(self, comm: Communicator, spec: Any) -> None:
        self.comm, self._spec = comm, spec
        self.reducer = as_reducer(comm, spec)
        self._earlier_seconds = 0.0

    @property
    def codec_seconds(self) -> float:
        return self._earlier_seconds + getattr(self.reducer, "codec_seconds", 0.0)

    def error_norms(self) -> tuple[float, float]:
        return error_norms(self.reducer)

    def new_reducer(self, shapes: Iterable[Sequence[int]]) -> Any:
        return as_reducer(self.comm, self._spec, shapes=shapes)

    def open(self, shapes: Iterable[Sequence[int]]) -> None:
        """Start with no errors, for a buffer of these tensors."""
        self.adopt(self.new_reducer(shapes))

    def adopt(self, reducer: Any) -> None:
        self._earlier_seconds, self.reducer = self.codec_seconds, reducer

    def average(self, flat: Tensor) -> bool:
        """Overwrite `flat` with its exact mean."""
        return not flat.numel() or is_usable(self.comm.allreduce(flat, "mean"))

    def compress(self, flat: Tensor) -> bool:
        """Overwrite `flat` with its compressed mean."""
        if not flat.numel():
            return True
        if hasattr(type(self.reducer), "last_call_finite"):
            self.reducer(flat)
            return bool(self.reducer.last_call_finite)
        # Someone else's reducer may not protect its state from NaN, so it is never shown any.
        return self.all_usable(flat) and is_usable(self.reducer(flat))

    def all_usable(self, flat: Tensor) -> bool:
        """Agree in a one-byte allreduce that every rank's `flat` is finite."""
        return bool(self.comm._control.allreduce(is_usable(flat), "min"))


def error_norms(reducer: Any) -> tuple[float, float]:
    return reducer.error_norms() if hasattr(reducer, "error_norms") else (0.0, 0.0)
