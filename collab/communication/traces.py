"""Bringing the ranks' logs together without a notebook."""

import json
from typing import TYPE_CHECKING

import numpy as np

from collab.communication import environment
from collab.communication.log import Event

if TYPE_CHECKING:
    from collab.communication.communicator import Communicator
    from collab.results.trace import TraceResult


def collect_trace(comm: "Communicator") -> "TraceResult | None":
    """All ranks call this, and rank 0 gets the trace."""
    mine = comm.log.events, comm.log.dropped, environment.of_rank(comm.device)
    text = np.frombuffer(json.dumps(mine).encode(), np.uint8)
    texts = comm._unrecorded.alltoallv([text, *[text[:0]] * (comm.size - 1)])
    if comm.rank != 0:
        return None
    from collab.results.trace.collect import from_logs

    heard = dict(zip(comm._group.members, (json.loads(t.tobytes()) for t in texts), strict=True))
    absent: tuple = [], 0, heard[comm._shared.rank][2]  # events are numbered as in the world
    ranks = [heard.get(rank, absent) for rank in range(max(heard) + 1)]
    logs = [([_as_tuples(event) for event in events], dropped) for events, dropped, _ in ranks]
    about = environment.of_ranks([rank for _, _, rank in heard.values()])
    return from_logs(logs, Event._fields, [rank["host"] for _, _, rank in ranks], about)


def _as_tuples(items: list) -> tuple:
    return tuple(_as_tuples(item) if isinstance(item, list) else item for item in items)
