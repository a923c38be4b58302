"""A collective through the workspace: write the own buffer, meet, and read everybody's."""

from collections.abc import Callable

from collab.communication.call.calls import Call, Steps
from collab.communication.call.streams import until_reached
from collab.communication.call.transfers import finish
from collab.communication.dtypes import Array, combine
from collab.communication.symmetric.regions import Region
from collab.costs import traffic


def allgather(region: Region, call: Call) -> Steps[None]:
    plan = call.plan
    rows = plan.recv.reshape(plan.n, plan.send.size)

    def read(pieces: list[Array], part: slice) -> None:
        for step in range(plan.n):
            rank = (plan.rank - step) % plan.n  # so that not all read the same rank at once
            rows[rank, part] = pieces[rank]

    return _publish(region, call, read)


def allreduce(region: Region, call: Call) -> Steps[None]:
    device = call.plan.like.device

    def read(pieces: list[Array], part: slice) -> None:
        out = call.plan.recv[part]
        step = device.window_bytes // out.itemsize
        for window in (slice(begin, begin + step) for begin in range(0, out.size, step)):
            combine(
                device.xp, [piece[window] for piece in pieces], out[window], call.dtype, call.op
            )

    return _publish(region, call, read)


def _publish(region: Region, call: Call, read: Callable[[list[Array], slice], None]) -> Steps[None]:
    send, host = call.plan.send, call.group.host
    capacity = region.buffers[0].size // send.itemsize
    for begin in range(0, send.size, capacity):
        # Nobody may still be reading what is overwritten. Agreeing on the call has shown that.
        if begin or not call.checked:
            yield from finish(host.barrier(None, None, call))
        part = slice(begin, begin + capacity)
        mine = send[part]
        pieces = [buffer[: mine.nbytes].view(mine.dtype) for buffer in region.buffers]
        pieces[call.plan.rank][...] = mine
        yield from _settle(region, call)
        yield from finish(host.barrier(None, None, call))
        region.fence()
        read(pieces, part)
        yield from _settle(region, call)


def _settle(region: Region, call: Call) -> Steps[None]:
    """The barriers are the host's, so a GPU must have done what was queued before them."""
    if call.gpu:
        device = call.plan.like.device
        yield from until_reached(device, device.mark(call.gpu.stream))
    region.fence()


def traffic_of(region: Region, call: Call) -> traffic.Traffic:
    """Every other rank reads all that this one wrote."""
    plan, size = call.plan, call.plan.send.nbytes
    rounds = -(-size // region.buffers[0].size) if plan.n > 1 else 0
    return traffic.counted(
        plan.rank, dict.fromkeys(range(plan.n), size), rounds, (plan.n - 1) * size
    )
