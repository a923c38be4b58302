"""What one rank gives its GPU to do, in order: kernels, calls and waits, on each stream."""

import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from collab.communication.log import Event
from collab.results.trace.playing import Compute, Start, Step, Wait
from collab.simulation.gpus import GPU


class Kernel(NamedTuple):
    at: int  # its place in the main stream, or that which the stream had reached
    phase: str  # empty on another stream
    seconds: float
    flops: float
    dtype: str


class Issued(NamedTuple):
    """A call, whose event has no times yet."""

    event: Event
    members: tuple[int, ...]  # numbered as in the world
    stream: "Stream"
    at: int  # its place there
    reached: int  # the place that the main stream had reached


class Stream:
    """A queue of work on the GPU, with the methods of torch's CUDA streams."""

    def __init__(self, recording: "Recording") -> None:
        self.recording = recording
        self.steps: list[Step] = []
        recording.streams.append(self)

    def record_event(self, event: "Mark | None" = None) -> "Mark":
        return (event or Mark(self.recording)).record(self)

    def wait_event(self, event: "Mark | None") -> None:
        if event is not None and event.key is not None:
            self.steps.append(Wait(event.key))

    def wait_stream(self, other: "Stream") -> None:
        self.wait_event(other.record_event())


class Mark:
    """A point in a stream, with the methods of torch's CUDA events."""

    def __init__(self, recording: "Recording") -> None:
        self._recording = recording
        self.key: Hashable = None

    def record(self, stream: Stream | None = None) -> "Mark":
        self.key = ("mark", self._recording.rank, next(self._recording.numbers))
        (stream or self._recording.stream).steps.append(Start(self.key, queue=self.key))
        return self

    def wait(self, stream: Stream | None = None) -> None:
        (stream or self._recording.stream).wait_event(self)

    synchronize = wait


class Recording:
    """The host is taken to be always ahead of the GPU, so only the streams take time."""

    def __init__(self, rank: int, gpu: GPU) -> None:
        self.rank, self.gpu = rank, gpu
        self.numbers = itertools.count()
        self.streams: list[Stream] = []
        self.stream = self.main = Stream(self)
        self.kernels: list[Kernel] = []
        self.calls: list[Issued] = []
        self.held = 0  # bytes
        # Each of these has places in the main stream.
        self.peaks: dict[int, int] = {}
        self.spans: list[tuple[str, int, int]] = []
        self.first_forward: int | None = None
        self.updates: list[tuple[Any, int]] = []  # where each optimizer step ended
        self.labels = [""]
        self.optimizers = 0  # how many are taking a step
        self.paused = False

    @property
    def here(self) -> int:
        return len(self.main.steps)

    def compute(self, phase: str, seconds: float, flops: float, dtype: str) -> None:
        self.hold(0)
        if not self.paused:
            phase = phase if self.stream is self.main else ""
            self.kernels.append(Kernel(self.here, phase, seconds, flops, dtype))
            self.stream.steps.append(Compute(seconds))

    def hold(self, nbytes: int) -> None:
        self.held += nbytes
        self.peaks[self.here] = max(self.peaks.get(self.here, 0), self.held)

    def start(self, event: Event, members: tuple[int, ...], queue: Hashable) -> None:
        event = event._replace(label=self.labels[-1])
        self.calls.append(Issued(event, members, self.stream, len(self.stream.steps), self.here))
        self.stream.steps.append(Start(event.call, queue))

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        began = self.here
        self.labels.append(str(name))
        try:
            yield
        finally:
            self.spans.append((self.labels.pop(), began, self.here))

    @contextmanager
    def on(self, stream: Stream | None) -> Iterator[None]:
        before, self.stream = self.stream, stream or self.stream
        try:
            yield
        finally:
            self.stream = before

    @contextmanager
    def pause(self) -> Iterator[None]:
        """For kernels that only stand in for a transfer."""
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before
