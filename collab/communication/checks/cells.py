"""What a rank has heard from the others during one cell."""

import threading
from dataclasses import dataclass, field

from collab.communication.call.calls import Call, Channel
from collab.communication.checks.compare import Description
from collab.errors import CollectiveError

# Calls made outside any cell, as under plain mpiexec, all belong to this one.
OUTSIDE = 0


class Meeting:
    """The peers' side of one call."""

    __slots__ = ("calls", "cargo", "cell", "deadlock", "terms", "voted", "withdrawn")

    def __init__(self, cell: "Cell") -> None:
        self.cell = cell
        self.calls: dict[int, Description] = {}
        self.cargo: dict[int, bytes | None] = {}  # of each rank that has voted
        self.terms: tuple[tuple[bool, float, int], ...] = ()  # may_block, delay and turn of each
        self.voted = False  # so that this rank can no longer withdraw
        self.withdrawn: tuple[type[CollectiveError], str] | None = None
        self.deadlock: str | None = None


@dataclass(slots=True)
class Cell:
    """Calls are counted afresh in every cell, so one never pairs with a call of an earlier one."""

    number: int
    ranks: frozenset[int] = frozenset()
    counts: dict[Channel, int] = field(default_factory=dict)
    meetings: dict[tuple[Channel, int], Meeting] = field(default_factory=dict)
    ended: dict[int, str] = field(default_factory=dict)  # why each rank that has left did so
    last_call: Call | None = None
    notices: set[tuple[str, tuple[int, ...]]] = field(default_factory=set)
    older_threads: frozenset[threading.Thread] = frozenset()

    def has_made(self, channel: Channel, number: int) -> bool:
        return self.counts.get(channel, 0) > number

    def meeting(self, channel: Channel, number: int) -> Meeting | None:
        """The record of a call, or None if this rank has been through it already."""
        meeting = self.meetings.get((channel, number))
        if meeting is None and not self.has_made(channel, number):
            meeting = self.meetings[channel, number] = Meeting(self)
        return meeting


def missing(call: Call) -> tuple[int, ...]:
    """The peers that have not been seen to make this call."""
    return tuple(rank for rank in call.peers if rank not in call.meeting.calls)
