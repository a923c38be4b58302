"""When things happen, given what each rank does in turn and how long each call takes.

A blocking call is a `Start` and then a `Wait`. Whatever comes between the two overlaps the call.
"""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple


class Compute(NamedTuple):
    seconds: float


class Start(NamedTuple):
    call: Hashable  # the same on all ranks that take part
    queue: Hashable = None  # a rank's calls in one queue run one after the other
    prepare: float = 0.0  # seconds of another thread's work, once the call's turn has come


class Wait(NamedTuple):
    call: Hashable


Step = Compute | Start | Wait


class Transfer(NamedTuple):
    """A call ends `latency` after all its ports have carried it. Each takes one call at a time."""

    latency: float
    ports: Mapping[Hashable, float] = {}  # the seconds for which it holds each


class Played(NamedTuple):
    moments: dict[int, list[float]]  # when each rank reaches each of its steps, and then its end
    begun: dict[tuple[int, Hashable], float]  # when a rank's side of a call is ready
    matched: dict[Hashable, float]  # when all sides are
    ended: dict[Hashable, float]


# A rank, or its side of a call. It yields what it has to get through before it goes on.
_Process = Iterator[Compute | Wait]


def play(programs: Mapping[int, Sequence[Step]], transfers: Mapping[Hashable, Transfer]) -> Played:
    """Run each rank's steps from time 0. A call waits for the ranks whose programs start it."""
    played = Played({rank: [] for rank in programs}, {}, {}, {})
    absent = Counter(s.call for steps in programs.values() for s in steps if isinstance(s, Start))
    free_at: dict[Hashable, float] = defaultdict(float)
    waiting: dict[Hashable, list[_Process]] = defaultdict(list)
    agenda: list[tuple[float, int, _Process]] = []
    now, order = 0.0, itertools.count()

    def resume(process: _Process, moment: float) -> None:
        heapq.heappush(agenda, (max(moment, now), next(order), process))

    def run(rank: int) -> _Process:
        latest: dict[Hashable, Start] = {}
        for step in programs[rank]:
            played.moments[rank].append(now)
            if isinstance(step, Start):
                resume(join(rank, step, latest.get(step.queue)), now)
                latest[step.queue] = step
            else:
                yield step
        played.moments[rank].append(now)

    def join(rank: int, step: Start, ahead: Start | None) -> _Process:
        if ahead is not None:
            yield Wait(ahead.call)
        yield Compute(step.prepare)
        played.begun[rank, step.call] = now
        absent[step.call] -= 1
        if absent[step.call]:
            return
        latency, ports = transfers[step.call]
        for port, seconds in ports.items():
            free_at[port] = max(free_at[port], now) + seconds
        end = max((free_at[port] for port in ports), default=now) + latency
        played.matched[step.call], played.ended[step.call] = now, end
        for process in waiting.pop(step.call, ()):
            resume(process, end)

    for rank in programs:
        resume(run(rank), 0.0)
    while agenda:
        now, _, process = heapq.heappop(agenda)
        match next(process, None):
            case Compute(seconds):
                resume(process, now + seconds)
            case Wait(call) if call in played.ended:
                resume(process, played.ended[call])
            case Wait(call):
                waiting[call].append(process)
    if waiting:
        stuck = ", ".join(map(repr, itertools.islice(waiting, 4)))
        raise ValueError(f"the ranks wait for each other for ever, in the calls {stuck}")
    return played
