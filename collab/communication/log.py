"""The communication log of one rank."""

import math
import sys
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from collab.arguments import require_count
from collab.communication import device, source_lines, unseen
from collab.costs.bandwidth import algorithm_bandwidth, bus_bandwidth
from collab.costs.collectives import COLLECTIVES
from collab.costs.units import format_bytes, format_seconds

SPAN = "span"
OPERATIONS = frozenset(COLLECTIVES) - {"sendrecv"} | {SPAN}
_NO_SPAN = nullcontext()
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
# Losing the core between the two readings can only make their difference too small.
_CLOCK_OFFSET = max(time.time() - time.perf_counter() for _ in range(5))


class Event(NamedTuple):
    """One finished call, or one span. Ranks are numbered as in the world."""

    op: str
    label: str  # a span's name; for a call, that of the span around it
    start: float  # seconds since 1970
    seconds: float  # from the call until the data has arrived, for async calls too
    queued: float = 0.0  # the first part of that, spent behind this rank's own earlier work
    waited: float = 0.0  # the next, spent waiting for the last rank; NaN in lockstep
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
    mesh_axis: str = ""  # that the group lies along; pandas would misread a column called "axis"
    # When the rank's own code asked for the call, and began to wait for it, in seconds after
    # `start`. The first is below zero if it handed the work to a thread. NaN where it is not known.
    issued: float = 0.0
    awaited: float = 0.0


# A call's label and caller, and when it was handed to its thread: None for the rank's own.
Context = tuple[str, str, float | None]


@dataclass(slots=True)
class _OnGpu:
    event: Event
    marks: Any  # CUDA events around the work, until their times have been read


class Log:
    """Keeps the latest `capacity` events, and counts the older ones in `dropped`."""

    def __init__(self, device_name: str, capacity: int = 100_000) -> None:
        self.ops: frozenset[str] = frozenset()
        self.dropped = 0
        self._device: Any = device.named(device_name)
        self._verbose = self._callers = False
        self._open: dict[object, tuple[int | None, str]] = {}  # each span's thread and name
        # Plain tuples, which the garbage collector skips: it would stall a rank with a long log.
        self._entries: deque[tuple[float, tuple[Any, ...] | _OnGpu]] = deque(maxlen=capacity)
        # A wait may come after its call has been recorded. The moment of issue ties the two.
        self._waits: OrderedDict[float, float] = OrderedDict()
        self._handed: dict[int, float] = {}  # by thread

    def start(
        self,
        ops: str | Iterable[str] | None = None,
        verbose: bool = False,
        callers: bool = False,
        *,
        capacity: int | None = None,
    ) -> None:
        """Record all operations, or these as well as any that are being recorded.

        `verbose` prints a line for each: a collective on its group's rank 0, a message at both
        ends. `callers` records the name of the calling function.
        """
        names = _names(ops)
        if capacity is not None:
            capacity = require_count("capacity", capacity)
            self.dropped += max(len(self._entries) - capacity, 0)
            self._entries = deque(self._entries, maxlen=capacity)
        self.ops |= names
        self._verbose, self._callers = verbose, callers
        unseen.warn_of_unseen_traffic()

    def stop(self, ops: str | Iterable[str] | None = None) -> None:
        """Stop recording all operations, or these. What has been recorded stays."""
        self.ops -= _names(ops)

    def clear(self) -> None:
        """Forget what has been recorded. The log stays on or off."""
        self._entries.clear()
        self._waits.clear()
        self.dropped = 0

    @property
    def events(self) -> tuple[Event, ...]:
        """In order of completion. Reading them is what waits for the GPU; recording never does."""
        entries = list(self._entries)
        if unread := [entry for _, entry in entries if isinstance(entry, _OnGpu) and entry.marks]:
            self._read_gpu_times(unread)
        return tuple(self._completed(*entry) for entry in entries)

    def _completed(self, issued: float, entry: tuple[Any, ...] | _OnGpu) -> Event:
        event = entry.event if isinstance(entry, _OnGpu) else Event._make(entry)
        if math.isnan(event.awaited) and issued in self._waits:
            return event._replace(awaited=self._waits[issued] + _CLOCK_OFFSET - event.start)
        return event

    def _read_gpu_times(self, entries: list[_OnGpu]) -> None:
        gpu = self._device
        lengths = [gpu.seconds_between(*entry.marks) for entry in entries]
        # CUDA gives only the time between two marks, so one more ties them to the clock.
        anchor = gpu.mark(gpu.new_stream(), timing=True)
        gpu.seconds_between(anchor, anchor)
        now = time.perf_counter() + _CLOCK_OFFSET
        for entry, seconds in zip(entries, lengths, strict=True):
            began = now - gpu.seconds_between(entry.marks[0], anchor)
            entry.event, entry.marks = as_on_gpu(entry.event, began, seconds), None

    def span(self, name: str) -> AbstractContextManager[None]:
        """Mark a stretch of computation, to be shown beside the calls on the timeline."""
        return self._span(str(name)) if self.ops else _NO_SPAN

    @contextmanager
    def _span(self, name: str) -> Iterator[None]:
        recording = SPAN in self.ops
        first = self._mark() if recording else None
        mine = object()
        self._open[mine] = (threading.get_ident(), name)
        start = time.perf_counter()
        try:
            yield
        finally:
            del self._open[mine]
            if recording:
                event = Event(SPAN, name, start, time.perf_counter() - start)
                self.record(event, None if first is None else (first, self._mark()))

    def _label(self) -> str:
        """This thread's innermost span, or else the main thread's, on whose behalf it works."""
        spans = dict(self._open.copy().values())
        return spans.get(threading.get_ident(), spans.get(threading.main_thread().ident, ""))

    def _mark(self) -> Any:
        return self._device.mark(self._device.current_stream(), timing=True)

    def context(self) -> Context:
        """What has to be taken when a call is made, on the thread that makes it."""
        thread = threading.get_ident()
        is_own = thread == threading.main_thread().ident
        handed = None if is_own else self._handed.get(thread, math.nan)
        return self._label(), _caller() if self._callers else "", handed

    @contextmanager
    def handed_over(self, issued: float) -> Iterator[None]:
        """On another thread: the rank's own code asked for the block's calls at that moment."""
        self._handed[threading.get_ident()] = issued
        try:
            yield
        finally:
            del self._handed[threading.get_ident()]

    def note_wait(self, issued: float) -> None:
        """The rank's code can go no further without what it asked for at that moment."""
        if self.ops:
            self._waits.setdefault(issued, time.perf_counter())
            if len(self._waits) > (self._entries.maxlen or 0):
                self._waits.popitem(last=False)

    def record(self, event: Event, gpu_marks: Any = None, speaks: bool = False) -> None:
        """`event.start` is a perf_counter time; `gpu_marks` are CUDA events around the work."""
        self.dropped += len(self._entries) == self._entries.maxlen
        fields = (event.op, event.label, event.start + _CLOCK_OFFSET, *event[3:])
        entry = _OnGpu(Event._make(fields), gpu_marks) if gpu_marks else fields
        self._entries.append((event.start + (event.issued if event.issued < 0 else 0), entry))
        if self._verbose and speaks:
            print(_line(event, self._latency_if_known(event, gpu_marks)))

    def _latency_if_known(self, event: Event, gpu_marks: Any) -> float | None:
        on_host = event.seconds - event.queued
        if gpu_marks is None:
            return on_host
        if not self._device.is_reached(gpu_marks[1]):
            return None
        return max(on_host, self._device.seconds_between(*gpu_marks))

    def __repr__(self) -> str:
        dropped = f", {self.dropped} older ones dropped" if self.dropped else ""
        return f"<Log: {'on' if self.ops else 'off'}, {len(self._entries)} events{dropped}>"


def _caller() -> str:
    frame = source_lines.first_frame_outside(sys._getframe())
    while frame.f_code.co_name in _COMPREHENSIONS and frame.f_back:
        frame = frame.f_back
    name = frame.f_code.co_qualname
    return "<cell>" if name == "<module>" else name.rpartition("<locals>.")[2]


def _names(ops: str | Iterable[str] | None) -> frozenset[str]:
    if ops is None:
        return OPERATIONS
    names = set(ops) if isinstance(ops, Iterable) and not isinstance(ops, str) else {ops}
    if "sendrecv" in names:
        names = (names - {"sendrecv"}) | {"send", "recv"}
    if unknown := names - OPERATIONS:
        raise ValueError(
            f"cannot log {', '.join(sorted(map(repr, unknown)))}: "
            f"the operations are {', '.join(sorted(OPERATIONS))}"
        )
    return frozenset(names)


def as_on_gpu(event: Event, began: float, seconds: float) -> Event:
    """The event, given when the GPU reached its work and how long that took.

    The host runs ahead of the GPU. A span moves to where it really ran, and for a call the time
    by which the GPU lagged counts as queueing.
    """
    if event.op == SPAN:
        return event._replace(start=began, seconds=seconds)
    waited = 0.0 if math.isnan(event.waited) else event.waited
    queued = max(event.queued, began - event.start - waited)
    return event._replace(queued=queued, seconds=max(event.seconds, queued + waited + seconds))


def _line(event: Event, seconds: float | None) -> str:
    words = event.op
    if event.peer is not None:
        words += f" {'to' if event.op == 'send' else 'from'} rank {event.peer}"
    if event.group != "world":
        words += f" on group {event.group}"
    if event.mesh_axis not in ("", event.group):
        words += f" of {event.mesh_axis}"
    if event.caller:
        words += f" in {event.caller}"
    words += f": {format_bytes(event.bytes)}"
    if seconds is None:
        return f"{words}, queued on the GPU"
    words += f" in {format_seconds(seconds)}"
    if event.bytes:
        algbw = algorithm_bandwidth(event.bytes, seconds)
        busbw = bus_bandwidth(event.op, event.bytes, seconds, event.group_size)
        words += f", algbw {algbw:.3g} GB/s, busbw {busbw:.3g} GB/s"
    return f"{words} (emulated {event.link})" if event.link else words
