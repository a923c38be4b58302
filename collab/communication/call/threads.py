"""Calls pair up by their order, and threads that share a group have none."""

import threading
import warnings

from collab.communication.call.calls import Call
from collab.errors import CollectiveError

_REMEDY = (
    "Calls pair up by their order, which may differ from rank to rank, so results can be mixed "
    "up. Give each thread a group of its own, from comm.subgroup(range(comm.size))."
)


def overlap(call: Call) -> CollectiveError:
    return CollectiveError(
        f"{call.describe()} at {call.where} was called while another thread was in a call with "
        f"the same ranks. {_REMEDY}"
    )


def note_worker(call: Call) -> None:
    """Threads that have not overlapped may be kept in order by the user, so it only warns."""
    current, workers = threading.current_thread(), call.group.workers
    other, workers[call.channel] = workers.get(call.channel, current), current
    if other is not current and other.is_alive():
        words = f"two threads take turns at calls on group {call.group.name}. {_REMEDY}"
        warnings.warn(words, RuntimeWarning, stacklevel=1)
