"""Joining the ranks' recordings of one stretch of time: calls are matched, and spans placed."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from collab.costs import traffic
from collab.costs.collectives import COLLECTIVES
from collab.results.logs.profiler import gloo, nccl
from collab.results.logs.profiler.groups import Groups
from collab.results.logs.profiler.recording import Call, Recording, Slice
from collab.results.trace import TraceResult
from collab.results.trace.collect import from_logs
from collab.results.trace.events import MESSAGES, SPAN

_CLOCK_ERROR = 2e-3  # seconds, after the hosts' clocks have been aligned
# No rank finishes one of these before the last has begun.
_ALL_WAIT = ("allreduce", "allgather", "reduce_scatter", "alltoall", "barrier")


class _Row(NamedTuple):
    op: str
    label: str
    start: float
    seconds: float
    queued: float = 0.0
    waited: float = np.nan
    bytes: int = 0
    bytes_sent: int = 0
    sends: tuple[tuple[int, int], ...] = ()
    modelled: bool = False
    peer: int | None = None
    group: str = ""
    group_size: int = 0
    call: int = -1
    transport: str = ""
    link: str = ""
    caller: str = ""


class _Part(NamedTuple):
    rank: int
    call: Call
    label: str


def join(
    recordings: dict[int, Recording], world_size: int, environment: dict[str, Any]
) -> tuple[TraceResult, list[str]]:
    """The trace, and what is wrong with it."""
    alike: dict[Hashable, list[_Part]] = defaultdict(list)
    for rank, recording in recordings.items():
        groups = Groups(recording, world_size)
        calls = [*gloo.calls(recording, groups), *nccl.calls(recording, groups)]
        for call, around in _with_annotations(calls, recording.annotations):
            step = next((name for name in around if name.startswith("ProfilerStep#")), "")
            alike[_key(rank, call, step)].append(_Part(rank, call, around[-1] if around else ""))

    # From the earliest base time, as seconds since 1970 would not keep fractions of a microsecond.
    origin = min(recording.base for recording in recordings.values())
    shift = {rank: recording.base - origin for rank, recording in recordings.items()}
    rows: list[list[_Row]] = [[] for _ in range(world_size)]
    matched = [call for parts in alike.values() for call in _matched(parts)]
    for number, parts in enumerate(matched):
        for part in parts:
            rows[part.rank].append(_row(part, parts, number, shift[part.rank]))
    for rank, recording in recordings.items():
        for span in _where_they_ran(recording):
            rows[rank].append(
                _Row(SPAN, span.name, span.start + shift[rank], span.end - span.start)
            )

    # Older traces do not name their host, so each of those may have a clock of its own.
    hosts = {rank: r.header.get("host_name") or f"rank {rank}" for rank, r in recordings.items()}
    by_rank = [hosts.get(rank, hosts[min(hosts)]) for rank in range(world_size)]
    trace = from_logs([(events, 0) for events in rows], _Row._fields, by_rank, environment)
    trace.meta["started"] = origin + (trace.meta["started"] or 0)
    problems = [problem for recording in recordings.values() for problem in recording.problems]
    alone = sum(len(parts) < len(recordings.keys() & _partners(parts[0])) for parts in matched)
    if _infer_waits(trace.table) or alone:
        problems.append(
            "Some calls have no counterpart on a rank that should have one, so their waits are "
            "unknown: profile the same steps of one run on all ranks"
        )
    if any(not any(p.call.bytes for p in ps) and ps[0].call.op != "barrier" for ps in matched):
        problems.append(
            "Some calls have no size, and count as 0 bytes: profile with record_shapes=True"
        )
    if any(parts[0].call.other is None and _is_rooted(parts[0].call) for parts in matched):
        problems.append("Some calls do not name their root or peer, and are missing from traffic()")
    return trace, problems


def _with_annotations(calls: list[Call], spans: list[Slice]) -> Iterator[tuple[Call, list[str]]]:
    """The calls in order, each with the annotations in which it was made, the innermost last."""
    ahead = sorted(spans, key=lambda span: (-span.start, span.end))
    around: list[Slice] = []
    for call in sorted(calls, key=lambda call: call.issued):
        while ahead and ahead[-1].start <= call.issued:
            around.append(ahead.pop())
        around = [span for span in around if span.end >= call.issued]
        yield call, [span.name for span in around]


def _key(rank: int, call: Call, step: str) -> Hashable:
    """Calls with one key are made in the same order on all their ranks."""
    if call.op in MESSAGES:
        ends = (rank, call.other) if call.op == "send" else (call.other, rank)
        return call.group, ends, step
    if call.sequence is not None:
        return call.group, call.op, call.sequence
    # Gloo's two threads may start neighbouring buckets in either order.
    return call.group, call.op, step, call.bytes if call.op == "allreduce" else None


def _partners(part: _Part) -> set[int | None]:
    call = part.call
    return {part.rank, call.other} if call.op in MESSAGES else set(call.group.members)


def _matched(parts: list[_Part]) -> Iterator[tuple[_Part, ...]]:
    """First with first, and so on. Of a rank with a call too few, nobody knows which it lacks."""
    by_rank: dict[Hashable, list[_Part]] = defaultdict(list)
    for part in parts:
        by_rank[part.rank].append(part)
    for count in sorted(set(map(len, by_rank.values()))):
        yield from zip(*(own for own in by_rank.values() if len(own) == count), strict=True)


def _is_rooted(call: Call) -> bool:
    row = COLLECTIVES.get(call.op)
    return row is not None and (row.from_root or row.to_root)


def _row(part: _Part, parts: tuple[_Part, ...], number: int, shift: float) -> _Row:
    call, members = part.call, part.call.group.members
    size = call.bytes or max(other.call.bytes for other in parts)  # only a scatter's root knows it
    sent, is_rooted = traffic.Traffic((), 0, 0, 0), _is_rooted(call)
    if part.rank in members and call.op in COLLECTIVES and (call.other in members or not is_rooted):
        position = members.index(part.rank)
        if call.shares:
            sent = traffic.counted(position, dict(enumerate(call.shares)), 0, 0)
        else:
            root = members.index(call.other) if is_rooted else None
            sent = traffic.of_library(COLLECTIVES[call.op], position, len(members), root, size)
    return _Row(
        call.op,
        part.label,
        call.start + shift,
        call.end - call.start,
        bytes=size,
        bytes_sent=sent.sent,
        sends=tuple((members[position], count) for position, count in sent.sends),
        modelled=sent.modelled,
        peer=call.other if call.op in MESSAGES else None,
        group=call.group.name,
        group_size=len(members),
        call=number,
        transport=call.transport,
    )


def _where_they_ran(recording: Recording) -> Iterator[Slice]:
    """The host runs ahead of a GPU, so a span moves to the kernels that were launched in it."""
    numbers, starts, ends = np.array(recording.kernels).reshape(-1, 3).T
    launched = np.array([recording.launches.get(int(number), np.inf) for number in numbers])
    order = np.argsort(launched)
    launched = launched[order]
    for span in recording.annotations:
        inside = order[slice(*np.searchsorted(launched, [span.start, span.end]))]
        if len(inside):
            span = span._replace(start=float(starts[inside].min()), end=float(ends[inside].max()))
        yield span


def _infer_waits(table: pd.DataFrame) -> bool:
    """A rank waits until the last has begun. Returns whether a match proved impossible."""
    calls = table[table["op"] != SPAN]
    ends, by_call = calls["start"] + calls["seconds"], calls.groupby("call")["start"]
    last = by_call.transform("max")
    gap = last - ends.groupby(calls["call"]).transform("min")
    impossible = calls["op"].isin(_ALL_WAIT) & (gap > _CLOCK_ERROR)
    whole = by_call.transform("size") == calls["group_size"].where(~calls["op"].isin(MESSAGES), 2)
    waits = (last - calls["start"]).clip(upper=calls["seconds"])
    table.loc[calls.index, "waited"] = waits.where(whole & ~impossible)
    table.loc[calls.index[impossible], "call"] = len(table) + np.arange(impossible.sum())
    return bool(impossible.any())
