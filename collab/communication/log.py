"""The communication log of one rank."""

import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from collab.communication import devices, places
from collab.costs.bandwidth import algorithm_bandwidth, bus_bandwidth
from collab.costs.units import format_bytes, format_seconds

SPAN = "span"
OPERATIONS = frozenset(
    (
        *("allreduce", "reduce", "broadcast", "allgather", "allgatherv", "gather", "scatter"),
        *("reduce_scatter", "alltoall", "send", "recv", "barrier", "split", "close", SPAN),
    )
)
_NO_SPAN = nullcontext()
_CLOCK_OFFSET = time.time() - time.perf_counter()


class Event(NamedTuple):
    """One finished call, or one span. Ranks are numbered as in the world."""

    op: str
    label: str  # a span's name; for a call, that of the span around it
    start: float  # seconds since 1970
    seconds: float  # from the call until the data has arrived, for async calls too
    waited: float = 0.0  # the part of that spent waiting for the last rank to make the call
    bytes: int = 0  # the larger of the send and receive buffers, as in nccl-tests
    bytes_sent: int = 0
    sends: tuple[tuple[int, int], ...] = ()  # (destination, bytes)
    modelled: bool = False  # whether `sends` is a textbook algorithm's rather than counted
    peer: int | None = None
    group: str = ""
    group_size: int = 0
    call: str = ""  # the same on every rank that took part, and on no other event
    transport: str = ""
    link: str = ""
    caller: str = ""


class Log:
    """Keeps the latest `capacity` events, and counts the older ones in `dropped`."""

    def __init__(self, device: str, capacity: int = 100_000) -> None:
        self.ops: frozenset[str] = frozenset()
        self.dropped = 0
        self._on_gpu = device != "cpu"
        self._verbose = self._callers = False
        self._labels = [""]
        self._entries: deque[tuple[Event, Any]] = deque(maxlen=capacity)

    def start(
        self,
        ops: str | Iterable[str] | None = None,
        verbose: bool = False,
        callers: bool = False,
        *,
        capacity: int | None = None,
    ) -> None:
        """Record all operations, or also these. `verbose` prints each on its group's rank 0."""
        names = _names(ops)
        if capacity is not None:
            if not isinstance(capacity, int) or capacity < 1:
                raise ValueError(f"capacity must be a whole number from 1 up, not {capacity!r}")
            self.dropped += max(len(self._entries) - capacity, 0)
            self._entries = deque(self._entries, maxlen=capacity)
        self.ops |= names
        self._verbose, self._callers = verbose, callers

    def stop(self, ops: str | Iterable[str] | None = None) -> None:
        """Stop recording all operations, or these. What has been recorded stays."""
        self.ops -= _names(ops)

    def clear(self) -> None:
        self._entries.clear()
        self.dropped = 0

    @property
    def events(self) -> tuple[Event, ...]:
        """In order of completion. Reading them is what waits for the GPU; recording never does."""
        return tuple(_timed_on_gpu(*entry) for entry in list(self._entries))

    def span(self, name: str) -> AbstractContextManager[None]:
        """Mark a stretch of computation, to be shown beside the calls on the timeline."""
        return self._span(str(name)) if self.ops else _NO_SPAN

    @contextmanager
    def _span(self, name: str) -> Iterator[None]:
        recording = SPAN in self.ops
        first = self._mark() if recording else None
        self._labels.append(name)
        start = time.perf_counter()
        try:
            yield
        finally:
            self._labels.pop()
            if recording:
                event = Event(SPAN, name, start, time.perf_counter() - start)
                self.record(event, None if first is None else (first, self._mark()))

    def _mark(self) -> Any:
        if not self._on_gpu:
            return None
        library = "torch" if "torch" in sys.modules else "cupy"
        return devices.mark(devices.current_stream(library), timing=True)

    def context(self) -> tuple[str, str]:
        """The label and the caller's name, which have to be taken when a call is made."""
        if not self._callers:
            return self._labels[-1], ""
        name = places.first_frame_outside(sys._getframe()).f_code.co_qualname
        return self._labels[-1], "<cell>" if name == "<module>" else name.rpartition("<locals>.")[2]

    def record(self, event: Event, gpu_marks: Any = None, speaks: bool = False) -> None:
        """`event.start` is a perf_counter time; `gpu_marks` are CUDA events around the work."""
        self.dropped += len(self._entries) == self._entries.maxlen
        self._entries.append((event._replace(start=event.start + _CLOCK_OFFSET), gpu_marks))
        if self._verbose and speaks:
            print(_line(event, gpu_marks is None or gpu_marks[1].done))

    def __repr__(self) -> str:
        dropped = f", {self.dropped} older ones dropped" if self.dropped else ""
        return f"<Log: {'on' if self.ops else 'off'}, {len(self._entries)} events{dropped}>"


def _names(ops: str | Iterable[str] | None) -> frozenset[str]:
    if ops is None:
        return OPERATIONS
    names = {ops} if isinstance(ops, str) else set(ops)
    if "sendrecv" in names:
        names = (names - {"sendrecv"}) | {"send", "recv"}
    if unknown := names - OPERATIONS:
        raise ValueError(
            f"cannot log {', '.join(sorted(map(repr, unknown)))}: "
            f"the operations are {', '.join(sorted(OPERATIONS))}"
        )
    return frozenset(names)


def _timed_on_gpu(event: Event, marks: Any) -> Event:
    if marks is None:
        return event
    marks[1].synchronize()
    on_gpu = devices.cupy().cuda.get_elapsed_time(*marks) / 1e3
    return event._replace(seconds=max(event.seconds, event.waited + on_gpu))


def _line(event: Event, finished: bool) -> str:
    name = f"{event.op} from {event.caller}" if event.caller else event.op
    words = f"{name}: {format_bytes(event.bytes)}"
    if not finished:
        return f"{words}, queued on the GPU"
    words += f" in {format_seconds(event.seconds)}"
    if event.bytes:
        algbw = algorithm_bandwidth(event.bytes, event.seconds)
        busbw = bus_bandwidth(event.op, event.bytes, event.seconds, event.group_size)
        words += f", algbw {algbw:.3g} GB/s, busbw {busbw:.3g} GB/s"
    return f"{words} (emulated {event.link})" if event.link else words
