"""The ranks' side of the live figure: one call for each reading of a training run."""

import math
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from collab.arguments import require_count
from collab.cluster.engine.services import post
from collab.communication import Communicator
from collab.compression.compressor import require_communicator

_POST_SECONDS = 0.5
# Columns that a result's table or its summary has already, and so no metric may have.
_TAKEN = (
    *("method", "seed", "lr", "link", "source", "workload", "world_size", "diverged", "seeds"),
    *("worker_error_norm", "server_error_norm", "total_bytes_sent", "elapsed_seconds", "reached"),
)


class Reading(NamedTuple):
    """One rank's view of one step."""

    step: int
    loss: float
    accuracy: float
    worker_error_norm: float
    server_error_norm: float
    total_bytes_sent: int
    elapsed_seconds: float
    held_out_loss: float
    metrics: dict[str, float]


class Readings(NamedTuple):
    """A part of one rank's run. `first` counts the readings that came before it."""

    method: str
    seed: int
    lr: float | None
    link: str
    first: int
    readings: list[Reading]


_waiting: list["Recorder"] = []


class Recorder:
    """Follows one training run for `collab.experiments.watch`. It makes no collective call.

    Make it just before the loop, since bytes and time count from then, and call it with the loss
    after each step. `reducer` is the reducer or optimizer whose error norms are wanted. The run
    belongs to the emulated link under which it is made, or records its first steps.
    """

    def __init__(
        self,
        comm: Communicator,
        method: str,
        reducer: Any = None,
        *,
        seed: int = 0,
        lr: float | None = None,
    ) -> None:
        require_communicator(comm, "first", "bytes_sent")
        if not (isinstance(method, str) and method):
            raise TypeError(f"the second argument is a name for the legend, not {method!r:.60}")
        self._comm, self._error_norms = comm, getattr(reducer, "error_norms", None)
        self._run = method, require_count("seed", seed, 0), None if lr is None else float(lr)
        self._seen_pacer = comm._shared.latest_pacer
        self._link = self._current_link()
        self._readings: list[Reading] = []
        self._step, self._handed_over, self._post_at = 0, 0, 0.0
        self._bytes_before, self._began = comm.bytes_sent, time.perf_counter()
        self._paused = False

    def __call__(
        self,
        loss: Any,
        *,
        accuracy: Any = None,
        held_out_loss: Any = None,
        step: int | None = None,
        **metrics: Any,
    ) -> None:
        """Note this rank's loss; the notebook averages the ranks'. Steps count from 1.

        Any other keyword, such as `perplexity=`, is a metric that gets a column of its own. A
        metric may be given at some steps only, or by some ranks only.
        """
        if taken := [name for name in metrics if name in _TAKEN]:
            raise ValueError(f"a result has its own column {taken[0]!r}, so rename this metric")
        if step is not None:
            require_count("step", step, least=0)
        loss = _number("loss", loss)  # on a GPU this waits for the step, so it comes first
        accuracy = math.nan if accuracy is None else _number("accuracy", accuracy)
        held_out = math.nan if held_out_loss is None else _number("held_out_loss", held_out_loss)
        metrics = {name: _number(name, x) for name, x in metrics.items() if x is not None}
        with self.paused():
            link = self._current_link()
            if len(self._readings) < 2:  # the first may be step 0, from before the loop
                self._link = self._link or link
            if link and link != self._link:
                warnings.warn(
                    f"this run began on {self._link or 'no emulated link'} and is labelled so, but "
                    f"has moved to {link}. Make a Recorder for each link.",
                    stacklevel=2,
                )
            self._step = self._step + 1 if step is None else int(step)
            worker, server = self._error_norms() if self._error_norms else (0.0, 0.0)
            values = (loss, accuracy, worker, server, *self._spent, held_out, metrics)
            self._readings.append(Reading(self._step, *values))
            if due := len(self._readings) > 1 and time.monotonic() >= self._post_at:
                self._post_at = time.monotonic() + _POST_SECONDS
            self._offer(due)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time and the bytes of a `with` block, such as an evaluation, uncounted."""
        if self._paused:
            yield
            return
        self._comm._shared.device.synchronize()
        seconds = time.perf_counter() - self._began
        sent = self._comm.bytes_sent - self._bytes_before
        self._spent, self._paused = (sent, seconds), True
        try:
            yield
        finally:
            self._bytes_before = self._comm.bytes_sent - sent
            self._began, self._paused = time.perf_counter() - seconds, False

    def _current_link(self) -> str:
        """That of a call since the last reading, or else the one in force."""
        latest, seen = self._comm._shared.latest_pacer, self._seen_pacer
        pacer, self._seen_pacer = self._comm._options().pacer if latest is seen else latest, latest
        return str(pacer.link) if pacer else ""

    def _offer(self, due: bool) -> None:
        # Nothing tells a recorder that its loop has ended, so its last readings go with another's.
        if self not in _waiting:
            _waiting.append(self)
        for readings in collect(self._comm) if due else ():
            post(readings)

    def _hand_over(self) -> Readings:
        first, self._handed_over = self._handed_over, len(self._readings)
        return Readings(*self._run, self._link, first, self._readings[first:])


class Preview(NamedTuple):
    """Readings of a sweep's run, which a watch must not take for its own."""

    part: Readings


class SweepRecorder(Recorder):
    """For `convergence`, which takes the whole run home when it ends."""

    def _offer(self, due: bool) -> None:
        if due:
            post(Preview(self._hand_over()))

    def whole_run(self) -> Readings:
        return Readings(*self._run, self._link, 0, self._readings)


def collect(comm: Communicator) -> list[Readings]:
    """The readings on this rank that the notebook has not been given yet."""
    unsent = [recorder._hand_over() for recorder in _waiting]
    _waiting.clear()
    return unsent


def _number(name: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be a single number, not {value!r:.60}") from None
