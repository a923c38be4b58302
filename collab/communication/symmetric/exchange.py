"""A collective through the workspace: write the own buffer, meet, and read everybody's."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from collab.communication import devices, transfers
from collab.communication.calls import MOVING, Call, Steps
from collab.communication.dtypes import Array, array_module, fold
from collab.communication.groups import Group, Route
from collab.communication.operations import Operation
from collab.communication.plans import Plan
from collab.communication.symmetric.regions import Region
from collab.communication.traffic import Traffic

_UFUNCS = {"sum": "add", "mean": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}
_CACHED_BYTES = 256 << 10  # a block of the result stays in the CPU's cache while all are added


def allgather(region: Region, host: Any, send: Array, recv: Array, call: Call) -> Steps[None]:
    rows = recv.reshape(host.size, send.size)

    def read(pieces: list[Array], part: slice) -> None:
        for step in range(host.size):
            rank = (host.rank - step) % host.size  # so that not all read the same rank at once
            rows[rank, part] = pieces[rank]

    return _publish(region, host, send, call, read)


def allreduce(region: Region, host: Any, send: Array, recv: Array, call: Call) -> Steps[None]:
    def read(pieces: list[Array], part: slice) -> None:
        _combine(pieces, recv[part], call.dtype, call.op)

    return _publish(region, host, send, call, read)


def _publish(
    region: Region, host: Any, send: Array, call: Call, read: Callable[[list[Array], slice], None]
) -> Steps[None]:
    capacity = region.buffers[0].size // send.itemsize
    for begin in range(0, send.size, capacity):
        # Nobody may still be reading what is overwritten. Agreeing on the call has shown that.
        if begin or not call.checked:
            yield from transfers.finish(host.barrier(call.may_block))
        part = slice(begin, begin + capacity)
        mine = send[part]
        pieces = [buffer[: mine.nbytes].view(mine.dtype) for buffer in region.buffers]
        pieces[host.rank][...] = mine
        yield from _settle(region, mine)
        yield from transfers.finish(host.barrier(call.may_block))
        region.fence()
        read(pieces, part)
        yield from _settle(region, mine)


def _settle(region: Region, like: Array) -> Steps[None]:
    """The barriers are the host's, so the GPU must have done what was queued before them."""
    if not isinstance(like, np.ndarray):
        mark = devices.mark()
        while not mark.done:
            yield MOVING
    region.fence()


def _combine(pieces: list[Array], out: Array, dtype: str, op: str) -> None:
    """In the order of the ranks, so that all of them round alike."""
    xp = array_module(out)
    combine = getattr(xp, _UFUNCS[op])
    step = _CACHED_BYTES // out.itemsize if xp is np else out.size
    with np.errstate(all="ignore"):
        for begin in range(0, out.size, step):
            block = slice(begin, begin + step)
            total = out[block]
            if len(pieces) == 1 or dtype in ("float16", "bfloat16"):
                total[...] = fold(xp.stack([piece[block] for piece in pieces]), dtype, op)
                continue
            combine(pieces[0][block], pieces[1][block], out=total)
            for piece in pieces[2:]:
                combine(total, piece[block], out=total)
            if op == "mean":
                total /= len(pieces)


class DirectOperation(Operation):
    """Checked, paced and logged like any call. The host's transport carries only its barriers."""

    def __init__(
        self,
        group: Group,
        name: str,
        plan: Plan,
        blocking: bool,
        op: str | None,
        details: Hashable,
        region: Region,
    ) -> None:
        super().__init__(group, name, plan, blocking, op=op, details=details)
        self._route = Route(group.host, "symmetric", region.label)
        self._capacity = region.buffers[0].size

    def _by_hand(self) -> bool:
        return True  # the bytes are counted, not modelled

    def _traffic(self) -> Traffic:
        """Every other rank reads all that this one wrote."""
        group, size = self._group, self._plan.send.nbytes
        sends = tuple((rank, size) for rank in range(group.size) if rank != group.rank and size)
        sent = len(sends) * size
        return Traffic(sends, sent, -(-size // self._capacity) if sends else 0, sent)
