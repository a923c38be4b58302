"""The words of the messages that explain a failed call."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from collab.communication.call.calls import FIELDS, Call, Channel, Signature, T
from collab.errors import CollectiveError, DeadlockError, MismatchError


class Wait(NamedTuple):
    """One link in a chain of ranks that wait for each other."""

    rank: int
    channel: Channel
    number: int
    name: str
    description: str
    where: str


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Items with equal keys together, in the order of their first appearance."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def mismatch(call: Call, calls: dict[int, tuple[Signature, str]]) -> MismatchError:
    """The same table on every rank, from each rank's signature and line."""
    columns = list(zip(*(signature for signature, _ in calls.values()), strict=True))
    differing = [index for index, column in enumerate(columns) if _varies(column)]
    if 0 in differing:
        differing = [0]  # different collectives differ in everything else too
    shown = [
        index
        for index, column in enumerate(columns)
        if index in differing or (index < 5 and any(value is not None for value in column))
    ]
    rows: list[list[object]] = [["rank", *(FIELDS[index] for index in shown), "where"]]
    for rank, (signature, where) in sorted(calls.items()):
        values = [signature[index] for index in shown]
        if len(call.channel) > 1:
            values[0] = "send" if rank == call.channel[1] else "recv"
        rows.append([rank, *values, where])
    subject = " and ".join("collective" if index == 0 else FIELDS[index] for index in differing)
    group = "" if call.group.name == "world" else f" on group {call.group.name}"
    kind = "message" if len(call.channel) > 1 else "call"
    return MismatchError(
        f"the ranks disagree on the {subject} of {kind} {call.number + 1}{group}, "
        f"so nothing was sent:\n{table(rows)}"
    )


def _varies(values: Sequence[object]) -> bool:
    return any(value != values[0] for value in values)


def deadlock(cycle: Sequence[Wait]) -> str:
    first = min(range(len(cycle)), key=lambda index: cycle[index].rank)
    waits = [*cycle[first:], *cycle[:first]]
    rows: list[Sequence[object]] = [("rank", "is in", "waits for", "where")]
    for wait, awaited in zip(waits, [*waits[1:], waits[0]], strict=True):
        rows.append((wait.rank, wait.description, f"rank {awaited.rank}", wait.where))
    names = {wait.name for wait in waits}
    if names == {"send"}:
        advice = (
            "A send ends only when it is received. Use sendrecv, or let one rank receive first."
        )
    elif names == {"recv"}:
        advice = "Nobody sends. Use sendrecv, or let one rank send first."
    elif names.isdisjoint({"send", "recv"}):
        advice = "They disagree on the group. All must call the same groups in the same order."
    else:
        advice = "Reorder the calls so that both sides of each come at the same point."
    arrows = " -> ".join(str(wait.rank) for wait in [*waits, waits[0]])
    return f"the ranks wait for each other in a cycle, {arrows}:\n{table(rows)}\n{advice}"


def why_leaving(rank: int, error: BaseException, where: str = "") -> str:
    """What the peers of a rank are told when it stops because of `error`."""
    if isinstance(error, KeyboardInterrupt):
        return f"rank {rank} was interrupted"
    if reason := getattr(error, "root_cause", None):
        return str(reason)
    summary = str(error).strip().partition("\n")[0][:300]
    return f"rank {rank} raised {type(error).__name__}: {summary}" + (
        f" ({where})" if where else ""
    )


def failure(call: Call, kind: type[CollectiveError], reason: str) -> CollectiveError:
    """The error of a call that cannot go on because of what happened elsewhere."""
    if kind in (DeadlockError, MismatchError):
        return kind(reason)
    waiting = f"{call.describe()} at {call.where}"
    error = kind(f"{reason}\n  This rank was in {waiting}")
    error.root_cause, error.waiting = reason, waiting
    return error
