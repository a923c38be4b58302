"""The ranks' side of the live figure: one call for each point of a training run."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from collab.cluster.services import post
from collab.compression.compressor import require_count

_POST_SECONDS = 0.5


class Point(NamedTuple):
    """One rank's view of one step."""

    step: int
    loss: float
    accuracy: float
    worker_error_norm: float
    server_error_norm: float
    total_bytes_sent: int
    elapsed_seconds: float


class Points(NamedTuple):
    """What a recorder hands over. `first` counts those that it has handed over before."""

    method: str
    seed: int
    lr: float | None
    first: int
    points: list[Point]


_waiting: list["Recorder"] = []


class Recorder:
    """Follows one training run for `collab.experiments.watch`. It makes no collective call.

    Make it just before the loop, since bytes and time count from then, and call it with the loss
    after each step. `reducer` is the reducer or optimizer whose error norms are wanted.
    """

    def __init__(
        self, comm: Any, method: str, reducer: Any = None, *, seed: int = 0, lr: float | None = None
    ) -> None:
        if not hasattr(comm, "bytes_sent"):
            raise TypeError(f"the first argument is the communicator, not {comm!r:.60}")
        if not (isinstance(method, str) and method):
            raise TypeError(f"the second argument is a name for the legend, not {method!r:.60}")
        require_count("seed", seed, least=0)
        self._comm, self._error_norms = comm, getattr(reducer, "error_norms", None)
        self._run = method, int(seed), None if lr is None else float(lr)
        self._points: list[Point] = []
        self._step, self._handed_over, self._post_at = 0, 0, 0.0
        self._bytes_before, self._began = comm.bytes_sent, time.perf_counter()
        self._paused = False

    def __call__(self, loss: Any, *, accuracy: Any = None, step: int | None = None) -> None:
        """Note this rank's loss; the notebook averages the ranks'. Steps count from 1."""
        if step is not None:
            require_count("step", step, least=0)
        loss = _number("loss", loss)  # on a GPU this waits for the step, so it comes first
        accuracy = math.nan if accuracy is None else _number("accuracy", accuracy)
        with self.paused():
            self._step = self._step + 1 if step is None else int(step)
            norms = self._error_norms() if self._error_norms else (0.0, 0.0)
            self._points.append(Point(self._step, loss, accuracy, *norms, *self._spent))
            if self not in _waiting:
                _waiting.append(self)
            if time.monotonic() >= self._post_at:
                self._post_at = time.monotonic() + _POST_SECONDS
                for points in collect(self._comm):
                    post(points)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time and the bytes of a `with` block, such as an evaluation, uncounted."""
        if self._paused:
            yield
            return
        if self._comm.device != "cpu":
            self._comm.xp.cuda.Device().synchronize()
        sent, seconds = (
            self._comm.bytes_sent - self._bytes_before,
            time.perf_counter() - self._began,
        )
        self._spent, self._paused = (sent, seconds), True
        try:
            yield
        finally:
            self._bytes_before = self._comm.bytes_sent - sent
            self._began, self._paused = time.perf_counter() - seconds, False

    def _hand_over(self, everything: bool = False) -> Points:
        first, self._handed_over = 0 if everything else self._handed_over, len(self._points)
        if self in _waiting:
            _waiting.remove(self)
        return Points(*self._run, first, self._points[first:])


def collect(comm: Any) -> list[Points]:
    """The points on this rank that the notebook has not been given yet."""
    return [recorder._hand_over() for recorder in list(_waiting)]


def _number(name: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be a single number, not {value!r:.60}") from None
