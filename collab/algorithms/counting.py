"""The rounds and bytes of a function that communicates, counted from the ranks' logs."""

import heapq
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from collab.communication import Communicator, Handle
from collab.communication.log import SPAN, Event, Log
from collab.costs.collectives import COLLECTIVES

_NO_PAYLOAD = (SPAN, "split", "close", "barrier")
_tickets = itertools.count()
# One rank's halves of messages, its bytes sent and its library calls, as plain data.
Digest = tuple[list[Any], int, list[str]]


@dataclass(frozen=True)
class Count:
    """`rounds` and `bytes` are those of `collab.costs.cost`, and cover messages only."""

    rounds: int  # the longest chain of messages that had to wait for one another
    bytes: int  # along the slowest chain, if a rank sends and receives one message at a time
    sent: tuple[int, ...]  # by each rank
    library_calls: tuple[str, ...]  # collectives, whose messages cannot be seen


class Half(NamedTuple):
    """One rank's side of a message, or of a collective."""

    message: str
    op: str
    bytes: int
    began: float
    ended: float  # when the rank's code knew that it was through
    rounds: int = 1


def count(comm: Communicator, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Count:
    """Call `function(comm, *args, **kwargs)` once and count what it sends. All ranks call this.

    The communicator's own log is left as it was.
    """
    with own_log(comm) as log:
        log.start()
        function(Watched(comm), *args, **kwargs)
    return tally(comm, log.events)


class _HostLog(Log):
    """Keeps host times on a GPU too, since it is the order of the rank's code that counts."""

    def record(self, event: Event, gpu_marks: Any = None, speaks: bool = False) -> None:
        super().record(event)


@contextmanager
def own_log(comm: Communicator) -> Iterator[Log]:
    """Put an empty log, switched off, in the place of the user's."""
    users = comm.log
    try:
        comm._shared.log = _HostLog("cpu", capacity=10**6)
        yield comm.log
    finally:
        comm._shared.log = users


class Watched:
    """A communicator that also logs when an async message is waited for.

    The log says when such a message arrived, which is a matter of luck. What a later message
    depends on is the wait.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Communicator  # so that `isinstance` takes it for one

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._comm, name)
        if name not in ("send", "recv", "sendrecv", "subgroup", "split", "_split"):
            return attribute

        def watched(*args: Any, **kwargs: Any) -> Any:
            ticket = f"message {next(_tickets)}"
            if kwargs.get("async_op"):
                with self._comm.log.span(ticket):
                    return _WatchedHandle(attribute(*args, **kwargs), self._comm.log, ticket)
            result = attribute(*args, **kwargs)
            return type(self)(result) if isinstance(result, Communicator) else result

        return watched

    def mesh(self, **axes: int) -> Any:
        return Communicator.mesh(self, **axes)  # type: ignore[arg-type]  # its axes are watched too

    def __repr__(self) -> str:
        return repr(self._comm)


class _WatchedHandle:
    def __init__(self, handle: Handle, log: Log, ticket: str) -> None:
        self._handle, self._log, self._label = handle, log, f"{ticket} is through"

    def done(self) -> bool:
        if finished := self._handle.done():
            self._note()
        return finished

    def wait(self, timeout: float | None = None) -> Any:
        result = self._handle.wait(timeout)
        self._note()
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)

    def _note(self) -> None:
        with self._log.span(self._label):
            pass


def tally(comm: Communicator, events: Sequence[Event]) -> Count:
    """Combine every rank's events. All ranks call this, and all get the same count."""
    mine = json.dumps(digest(events)).encode()
    texts = comm._unrecorded.allgatherv(np.frombuffer(mine, np.uint8))
    return from_digests([json.loads(text.tobytes()) for text in texts])


def digest(events: Sequence[Event]) -> Digest:
    waits = {event.label: event.start for event in reversed(events) if event.op == SPAN}
    calls = [event for event in events if event.op not in _NO_PAYLOAD]
    halves = [
        (e.call, e.op, e.bytes, e.start, waits.get(f"{e.label} is through", e.start + e.seconds))
        for e in calls
        if e.peer is not None
    ]
    library_calls = [event.op for event in calls if event.peer is None]
    return halves, sum(event.bytes_sent for event in calls), library_calls


def with_collectives(events: Sequence[Event]) -> list[Half]:
    """A rank's messages, and its collectives at the cost of their usual algorithms.

    A rank's collectives run in turn, so each holds up whatever follows it, even if it is async.
    """
    halves = [Half(*half) for half in digest(events)[0]]
    for e in events:
        if e.peer is None and e.op not in _NO_PAYLOAD and e.group_size > 1:
            row = COLLECTIVES[e.op]
            cost = row.usual_cost(e.group_size, e.bytes)
            nbytes = e.bytes_sent if row.is_ragged else round(cost.bytes)
            halves.append(Half(e.call, e.op, nbytes, e.start, e.start, cost.rounds))
    return halves


def from_digests(digests: Sequence[Digest]) -> Count:
    by_rank, sent, used = zip(*digests, strict=True)
    ranks = [[Half(*half) for half in theirs] for theirs in by_rank]
    return Count(*longest_chain(ranks), sent, tuple(sorted(set().union(*used))))


def longest_chain(ranks: list[list[Half]]) -> tuple[int, int]:
    """Rounds and bytes, by a replay on a link that takes one unit of time for each byte."""
    ports: dict[str, list[tuple[int, str]]] = defaultdict(list)
    sizes: dict[str, int] = defaultdict(int)
    rounds: dict[str, int] = {}
    before: dict[str, set[str]] = defaultdict(set)
    after: dict[str, set[str]] = defaultdict(set)
    for rank, halves in enumerate(ranks):
        for half in halves:
            directions = [half.op] if half.op in ("send", "recv") else ["send", "recv"]
            ports[half.message] += [(rank, direction) for direction in directions]
            sizes[half.message] = max(sizes[half.message], half.bytes)
            rounds[half.message] = half.rounds
        for earlier, later in _dependencies(halves):
            before[later].add(earlier)
            after[earlier].add(later)

    # A rank that exchanges with itself only copies, and logs one half.
    crosses = {message: len(ends) > 1 for message, ends in ports.items()}
    unmet = {message: len(before[message]) for message in ports}
    ready = sorted((0, message) for message in ports if not unmet[message])
    depth: dict[str, int] = {}
    arrival: dict[str, int] = {}
    free_at: dict[tuple[int, str], int] = defaultdict(int)
    while ready:
        time, message = heapq.heappop(ready)
        deepest = max(map(depth.__getitem__, before[message]), default=0)
        depth[message] = deepest + rounds[message] * crosses[message]
        start = max(time, *(free_at[port] for port in ports[message]))
        arrival[message] = start + sizes[message] * crosses[message]
        free_at.update(dict.fromkeys(ports[message], arrival[message]))
        for later in after[message]:
            unmet[later] -= 1
            if not unmet[later]:
                heapq.heappush(ready, (max(map(arrival.__getitem__, before[later])), later))
    # Ranks may start async collectives in orders that no replay satisfies. Those go one by one.
    rest = ports.keys() - depth.keys()
    return (
        max(depth.values(), default=0) + sum(rounds[message] for message in rest),
        max(arrival.values(), default=0) + sum(sizes[message] for message in rest),
    )


def _dependencies(halves: list[Half]) -> Iterator[tuple[str, str]]:
    """Pairs of one rank's messages of which the first was through before the second began.

    Pairs that follow from others are left out, or their number would grow as the square.
    """
    moments = [(half.began, False, half) for half in halves]
    moments += [(half.ended, True, half) for half in halves]
    latest: list[Half] = []
    for _, is_end, half in sorted(moments):
        if is_end:
            latest = [other for other in latest if other.ended >= half.began] + [half]
        else:
            yield from ((other.message, half.message) for other in latest)
