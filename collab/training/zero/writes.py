"""Writes to a gathered parameter, which have to reach the shards before that copy goes.

A write can take many routes, and `.data` or NumPy leave no trace in a version counter. So the
values themselves are watched, through a digest of each rank's row.
"""

import numpy as np
import torch
from torch import Tensor

from collab.communication import Communicator
from collab.training.alerts import warn
from collab.training.replicas import bits
from collab.training.zero.parameter import ShardedParameter

_ABSENT, _UNCHANGED, _CHANGED = range(3)


@torch.no_grad()
def merge(comm: Communicator, entry: ShardedParameter) -> bool:
    """Bring every rank's writes to the shards, element by element. All ranks call this.

    Ranks may have written to different places, as `Embedding(max_norm=...)` does with each one's
    batch. Returns whether two of them put different values in one place.
    """
    rows, changed = entry.edited()
    shard = entry.own_row()
    if rows is None:
        rows, states = shard.new_zeros(comm.size, entry.length), np.full(comm.size, _ABSENT)
    else:
        states = np.where(changed, _CHANGED, _UNCHANGED)
    copies = bits(comm.alltoall(rows, signature=f"the writes to {entry.name}"))
    states = comm._control.alltoall(states.astype(np.uint8))
    # The owner comes last, and so has the last word.
    writers = sorted(np.flatnonzero(states == _CHANGED), key=lambda r: (r == comm.rank, -r))
    before = _before(entry, copies, states)
    merged, clash = bits(shard).clone(), False
    taken = torch.zeros_like(merged, dtype=torch.bool)
    for values in (copies[rank] for rank in writers):
        written = torch.ones_like(taken) if before is None else values != before
        clash |= bool((written & taken & (values != merged)).any())
        merged, taken = torch.where(written, values, merged), taken | written
    entry.set_own_row(merged.view(shard.dtype))
    entry.unwatch()
    return bool(comm._control.allreduce(clash, "max"))


def _before(entry: ShardedParameter, copies: Tensor, states: np.ndarray) -> Tensor | None:
    """This rank's row as it was before the writes, if anybody still has that."""
    if entry.before is not None:
        return bits(entry.before)
    if _UNCHANGED in states:
        return copies[list(states).index(_UNCHANGED)]
    return None if entry.shares_memory else bits(entry.own_row())


def report(clashes: list[str]) -> None:
    if clashes:
        warn(
            f"the ranks wrote different values to the same elements of {', '.join(clashes)}. "
            "One rank's value is kept for each, so the model is the same everywhere. To have a "
            "say in that, write the same values on all ranks, or write on only one."
        )
