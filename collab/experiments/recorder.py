"""The ranks' side of the live figure: one call for each point of a training run."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from collab.cluster.services import post
from collab.compression.compressor import require_communicator, require_count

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
        require_communicator(comm, "first", "bytes_sent")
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
            worker, server = self._error_norms() if self._error_norms else (0.0, 0.0)
            self._points.append(Point(self._step, loss, accuracy, worker, server, *self._spent))
            if due := time.monotonic() >= self._post_at:
                self._post_at = time.monotonic() + _POST_SECONDS
            self._offer(due)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time and the bytes of a `with` block, such as an evaluation, uncounted."""
        if self._paused:
            yield
            return
        if self._comm.device != "cpu":
            self._comm.xp.cuda.Device().synchronize()
        seconds = time.perf_counter() - self._began
        sent = self._comm.bytes_sent - self._bytes_before
        self._spent, self._paused = (sent, seconds), True
        try:
            yield
        finally:
            self._bytes_before = self._comm.bytes_sent - sent
            self._began, self._paused = time.perf_counter() - seconds, False

    def _offer(self, due: bool) -> None:
        # Nothing tells a recorder that its loop has ended, so its last points go with another's.
        if self not in _waiting:
            _waiting.append(self)
        for points in collect(self._comm) if due else ():
            post(points)

    def _hand_over(self) -> Points:
        first, self._handed_over = self._handed_over, len(self._points)
        return Points(*self._run, first, self._points[first:])


class Preview(NamedTuple):
    """Points of a sweep's run, which a watch must not take for its own."""

    batch: Points


class SweepRecorder(Recorder):
    """For `convergence`, which takes the whole run home when it ends."""

    def _offer(self, due: bool) -> None:
        if due:
            post(Preview(self._hand_over()))

    def whole_run(self) -> Points:
        return Points(*self._run, 0, self._points)


def collect(comm: Any) -> list[Points]:
    """The points on this rank that the notebook has not been given yet."""
    unsent = [recorder._hand_over() for recorder in _waiting]
    _waiting.clear()
    return unsent


def _number(name: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be a single number, not {value!r:.60}") from None
