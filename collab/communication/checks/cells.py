"""What a rank has heard from the others during one cell."""

import threading
from dataclasses import dataclass, field
from typing import Any

from collab.communication.calls import Call, Channel, Signature
from collab.errors import CollectiveError

# Calls made outside any cell, as under plain mpiexec, all belong to this one.
OUTSIDE = 0


@dataclass(slots=True)
class Meeting:
    """The peers' side of one call."""

    cell: "Cell"
    calls: dict[int, tuple[Signature, str, Any]]
    votes: dict[int, tuple[bool, float]]
    withdrawn: tuple[type[CollectiveError], str] | None = None
    deadlock: str | None = None
    voted: bool = False


@dataclass(slots=True)
class Cell:
    """Calls are counted afresh in every cell, so one never pairs with a call of an earlier one."""

    number: int
    ranks: frozenset[int] = frozenset()
    counts: dict[Channel, int] = field(default_factory=dict)
    meetings: dict[tuple[Channel, int], Meeting] = field(default_factory=dict)
    # Why each rank that has left did so, and how many calls it had made if some were unchecked.
    ended: dict[int, tuple[str, dict[Channel, int]]] = field(default_factory=dict)
    last_call: Call | None = None
    unchecked: bool = False
    notices: set[tuple[str, tuple[int, ...]]] = field(default_factory=set)
    older_threads: frozenset[threading.Thread] = frozenset()

    def has_made(self, channel: Channel, number: int) -> bool:
        return self.counts.get(channel, 0) > number

    def meeting(self, channel: Channel, number: int) -> Meeting | None:
        """The record of a call, or None if this rank has been through it already."""
        meeting = self.meetings.get((channel, number))
        if meeting is None and not self.has_made(channel, number):
            meeting = self.meetings[channel, number] = Meeting(self, {}, {})
        return meeting


def missing(call: Call) -> tuple[int, ...]:
    """The peers that have not been seen to make this call."""
    return tuple(rank for rank in call.peers if rank not in call.meeting.calls)
