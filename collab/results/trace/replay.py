"""A recorded trace on another network: the same compute, order and waits, with new call times."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd

from collab.costs import Link
from collab.costs.collectives import COLLECTIVES
from collab.costs.network import PRESETS, Network, preset
from collab.results.provenance import count
from collab.results.trace import ports
from collab.results.trace.events import MESSAGES, SPAN, parse_sends
from collab.results.trace.playing import Compute, Played, Start, Step, Transfer, Wait, play

# The largest errors in four runs of benchmarks/replay.py.
ACCURACY = (
    "In validation on CPUs, replays came within 7% of runs on an emulated link ten times slower, "
    "and within 15% on one ten times faster"
)
_ROUNDING = 1e-6  # of the log's times, in seconds

Side = Any  # a row of the trace: one rank's part in a call


def as_network(machine: Network | Link | str) -> Network | Link:
    if isinstance(machine, Network | Link):
        return machine
    wanted = f'a link such as "10 Gbit/s", a Machine, or one of {", ".join(PRESETS)}'
    if not isinstance(machine, str):
        raise TypeError(f"a trace is replayed for {wanted}, not for {machine!r:.60}")
    try:
        return preset(machine) if machine in PRESETS else Link.parse(machine)
    except ValueError as error:
        raise ValueError(f"{error}. Give {wanted}") from None


def replay(
    table: pd.DataFrame, network: Network | Link, speedup: float, on_gpu: bool
) -> tuple[pd.DataFrame, list[str]]:
    """The events of `table` at their predicted times, and what had to be assumed for that."""
    table = table.sort_values("start", kind="stable")
    calls = table[table["op"] != SPAN]
    _require_replayable(calls)
    assumed = {
        "Other threads made {}, and the rank is taken to have stood still for them": "issued",
        "No wait is on record for {}, so each is taken to be needed when it ended": "awaited",
    }
    notes = [
        words.format(count(number, "call"))
        for words, column in assumed.items()
        if (number := calls["call"][calls[column].isna()].nunique())
    ]
    calls = calls.fillna({"issued": 0.0, "awaited": calls["seconds"]})
    if on_gpu:  # a blocking call is only queued by the host, and holds the GPU up once it is there
        calls["issued"] = calls["issued"].mask(calls["awaited"] == 0, calls["queued"])

    sides: dict[int, list[Side]] = defaultdict(list)
    side: Side
    for side in calls.itertuples():
        sides[side.call].append(side)
    programs, recorded = {}, {}
    ends = table.groupby("rank")["end"].max()
    for rank, end in zip(map(int, ends.index), ends, strict=True):
        own = calls[calls["rank"] == rank]
        programs[rank], recorded[rank] = _program(own, sides, end, speedup)
    played = play(programs, {call: _transfer(each, network) for call, each in sides.items()})
    parts = [
        _retimed(table[table["rank"] == rank], rank, steps, recorded[rank], played)
        for rank, steps in programs.items()
    ]
    return pd.concat(parts).sort_values(["start", "rank"]).assign(link="", transport=""), notes


def _require_replayable(calls: pd.DataFrame) -> None:
    if calls.empty:
        raise ValueError("the trace has no calls, so no network would change it")
    if calls[["issued", "awaited"]].isna().all(axis=None):
        raise ValueError(
            "this trace does not say when each rank waited for a call: an earlier collab saved "
            "it, or it comes from another tool. Without that a replay cannot tell what overlaps, "
            "so record the run again with comm.log.start()"
        )
    if unknown := sorted(set(calls["op"]) - set(COLLECTIVES)):
        raise ValueError(f"there is no cost formula for the trace's {unknown[0]!r}")
    ends = 1 + (calls["peer"] != calls["rank"]).fillna(True).astype(int)
    expected = calls["group_size"].mask(calls["op"].isin(MESSAGES), ends)
    partial = calls[calls.groupby("call")["rank"].transform("size") < expected]
    if not partial.empty:
        raise ValueError(
            f"some rank is missing from {count(partial['call'].nunique(), 'call')}, the first a "
            f"{partial['op'].iloc[0]} on rank {partial['rank'].iloc[0]}. A replay needs the whole "
            "trace: start the log on all ranks at the same point, with capacity for all its events"
        )


def _program(
    calls: pd.DataFrame, sides: dict[int, list[Side]], end: float, speedup: float
) -> tuple[list[Step], list[float]]:
    """A rank's steps, and when it reached each as recorded. What is no wait counts as compute."""
    points: list[tuple[float, float, Step]] = []  # from when, until when
    latest: dict[Hashable, tuple[float, float]] = {}  # when a queue's last call was issued and over
    own: Side
    for own in calls.itertuples():
        ranks = frozenset(side.rank for side in sides[own.call])
        queue: Hashable = own.group, ranks, own.op if own.op in MESSAGES else ""
        earliest, free = latest.get(queue, (0.0, 0.0))
        if own.begun < free - _ROUNDING:  # it ran beside that one, as a message with a tag can
            queue, earliest, free = own.call, 0.0, 0.0
        issued = max(own.start + own.issued, earliest)
        awaited = max(own.start + own.awaited, issued)
        prepare = max(own.start - max(issued, free), 0.0)  # on the thread that it was handed to
        points.append((issued, issued, Start(own.call, queue, prepare / speedup)))
        points.append((awaited, max(awaited, own.end), Wait(own.call)))
        latest[queue] = issued, own.end
    steps: list[Step] = []
    moments, now = [0.0], 0.0
    for begins, ends, step in [*sorted(points, key=itemgetter(0)), (end, end, Compute(0.0))]:
        steps += [Compute(max(begins - now, 0.0) / speedup), step]
        moments += [max(begins, now), now := max(ends, now)]
    return steps, moments


def _transfer(sides: list[Side], network: Network | Link) -> Transfer:
    """How long a call takes, and which ports it holds meanwhile."""
    row, ranks = COLLECTIVES[sides[0].op], sorted(side.rank for side in sides)
    if len(ranks) == 1:
        return Transfer(0.0)
    size = max(side.bytes for side in sides)
    if row.is_ragged:  # as long as an even exchange in which every rank is like the busiest
        size = _busiest(sides) * len(ranks) / (len(ranks) - 1)
    names = [(side.rank, side.op) for side in sides]
    if not isinstance(network, Link):
        return ports.on_network(network, row.name, size, ranks, names)
    link, cost = network.between(ranks[0], ranks[-1]), row.usual_cost(len(ranks), size)
    held = ports.of_ranks(names, link is network, cost.bytes / link.bandwidth)
    for side in sides:
        for port, seconds in network.node_ports(side.rank, parse_sends(side.sends)).items():
            held[port] = held.get(port, 0.0) + seconds
    return Transfer(cost.rounds * link.latency, held)


def _busiest(sides: list[Side]) -> int:
    """The most bytes that any rank sends, or receives."""
    received: Counter[int] = Counter()
    for side in sides:
        received.update(dict(parse_sends(side.sends)))
    return int(max([*received.values(), *(side.bytes_sent for side in sides)]))


def _retimed(
    events: pd.DataFrame, rank: int, steps: list[Step], recorded: list[float], played: Played
) -> pd.DataFrame:
    """One rank's events at the times that were played."""
    moments, is_span = played.moments[rank], events["op"] == SPAN
    spans, calls = events[is_span], events[~is_span]
    begins, ends = (np.interp(spans[edge], recorded, moments) for edge in ("start", "end"))
    reached = list(zip(steps, moments, strict=False))
    issued = calls["call"].map({s.call: at for s, at in reached if isinstance(s, Start)})
    awaited = calls["call"].map({s.call: at for s, at in reached if isinstance(s, Wait)})
    begun = calls["call"].map(lambda call: played.begun[rank, call])
    start = issued.mask(calls["issued"] < 0, begun)
    calls = calls.assign(
        start=start,
        seconds=calls["call"].map(played.ended) - start,
        queued=begun - start,
        waited=calls["call"].map(played.matched) - begun,
        issued=issued - start,
        awaited=awaited - start,
    )
    return pd.concat([spans.assign(start=begins, seconds=ends - begins), calls])
