"""The four ways in which a call's data moves, over any backend.

1. A small payload travels with the vote, and each rank works out its own result.
2. The library has this collective, and is asked for it.
3. Each part goes straight to its receiver, in one exchange.
4. A reduction that the library lacks is done by hand: an exchange, a sum, and an exchange back.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from typing import Any

import numpy as np

from collab.communication.call.calls import MOVING, Call, Request, Steps
from collab.communication.call.plans import Plan
from collab.communication.device import device_of
from collab.communication.dtypes import STORAGE, Array, combine, divide
from collab.costs import traffic
from collab.costs.collectives import Collective
from collab.costs.traffic import Traffic

CHUNK_BYTES = 1 << 30  # MPI and Gloo count in 32-bit integers
# A longer message could need its sender's help to arrive, and the sender may have gone on.
CARGO_BYTES = 2048
# A late message is sent by a rank that goes on computing. Up to here, the copies cost less than
# waiting for that rank's background thread to vote.
LATE_CARGO_BYTES = 1 << 20


def most_cargo(plan: Plan) -> int:
    return LATE_CARGO_BYTES if plan.is_late and plan.row.is_message else CARGO_BYTES


def finish(request: Request | None) -> Steps[None]:
    while request is not None and not request.Test():
        yield MOVING


@dataclass(frozen=True, slots=True)
class Way:
    move: Callable[[Call], Steps[None]] | None
    traffic: Traffic
    # Inside a blocking call, a rank would not hear of a peer that had failed on its way there.
    may_block: bool = False
    with_the_vote: bool = False


def prepare(call: Call) -> None:
    """Choose the way, and allocate what it needs. All ranks choose alike."""
    plan, route = call.plan, call.route
    if route.move and route.traffic:
        way = Way(route.move, route.traffic(call), may_block=not call.gpu)
    else:
        _, _, dtype, op, _, _, _ = call.signature
        backend: Any = type(route.backend)
        way = _choose(
            backend, call.checked, plan.row, plan.rank, plan.n, plan.root, plan.size,
            dtype, op, most_cargo(plan),
        )  # fmt: skip
    call.traffic = _ragged_traffic(plan) if plan.row.is_ragged else way.traffic
    if way.with_the_vote:
        call.cargo = b"" if plan.send is None else plan.send.tobytes()
        return
    call.move, call.may_block = way.move, way.may_block and call.blocking
    if way.move is _reduce_by_hand:
        call.scratch = device_of(plan.send).xp.empty((plan.n + 1, _window(plan)), plan.send.dtype)


@lru_cache(maxsize=1024)
def _choose(
    backend: Any, is_voted_on: bool, row: Collective, rank: int, n: int, root: int | None,
    size: int, dtype: str, op: str, cargo_bytes: int,
) -> Way:  # fmt: skip
    # Only a call in place can simply be repeated on the next chunk.
    fits = row.in_place or size <= CHUNK_BYTES or not backend.counts_in_32_bits
    by_hand = row.reduces and not (fits and backend.reduces(row.name, dtype, op))
    if by_hand:
        sent = traffic_by_hand(row, rank, n, root, size, STORAGE[dtype].itemsize)
    else:
        sent = traffic.of_library(row, rank, n, root, size)
    if row.is_message and root == rank:
        return Way(_to_itself, sent)
    if size <= cargo_bytes and is_voted_on and backend.votes_carry_payloads:
        return Way(None, sent._replace(modelled=bool(size) and not row.is_message), False, True)
    if not size and (is_voted_on or row.algorithms):  # only a barrier still has to meet
        return Way(None, sent)
    if by_hand:
        return Way(_reduce_by_hand, sent)
    if fits and hasattr(backend, row.name):
        return Way(_by_library, sent, may_block=True)
    return Way(_by_exchange, sent)


def _fits(call: Call) -> bool:
    return call.plan.size <= CHUNK_BYTES or not call.route.backend.counts_in_32_bits


# 1. With the vote


def unload(call: Call) -> None:
    plan, cargo, members = call.plan, call.cargo, call.group.members
    if not plan.size or (recv := plan.recv) is None:
        return
    if plan.row.reduces:
        parts = [*map(np.frombuffer, map(cargo.get, members), repeat(recv.dtype))]
        if not plan.row.in_place:
            parts = [part.reshape(plan.n, -1)[plan.rank] for part in parts]
        combine(np, parts, recv, plan.dtype, call.op)
        return
    for sender, part in plan.incoming().items():
        whole = np.frombuffer(cargo[members[sender]], recv.dtype)
        part[...] = plan.parts_of(whole, sender)[plan.rank]


# 2. By the library


def _by_library(call: Call) -> Steps[None]:
    plan, start = call.plan, getattr(call.route.backend, call.name)
    for send, recv in [(plan.send, plan.recv)] if _fits(call) else _chunks(plan):
        if request := start(send, recv, call):
            yield from finish(request)
    if call.op == "mean" and plan.recv is not None:
        divide(plan.recv, call.dtype, plan.n)  # after the sum, so that small values survive


def _chunks(plan: Plan) -> Iterator[tuple[Array, Array]]:
    whole = plan.recv if plan.send is None else plan.send
    step = max(CHUNK_BYTES // whole.itemsize, 1)
    for begin in range(0, whole.size, step):
        send, recv = (None if b is None else b[begin:][:step] for b in (plan.send, plan.recv))
        yield send, send if plan.recv is plan.send else recv


def _to_itself(call: Call) -> Steps[None]:
    call.plan.recv[...] = call.plan.send
    yield from ()


# 3. By an exchange


def _by_exchange(call: Call) -> Steps[None]:
    plan = call.plan
    sends, receives = plan.outgoing(), plan.incoming()
    if _fits(call):
        yield from _exchange(call, sends, receives)
        return
    itemsize = plan.like.array.itemsize
    step = max(CHUNK_BYTES // itemsize, 1)
    for begin in range(0, plan.size // itemsize, step):
        window = slice(begin, begin + step)
        yield from _exchange(call, _windows(sends, window), _windows(receives, window))


def _windows(parts: dict[int, Array], window: slice) -> dict[int, Array]:
    return {rank: part[window] for rank, part in parts.items()}


def _exchange(call: Call, sends: dict[int, Array], receives: dict[int, Array]) -> Steps[None]:
    rank = call.plan.rank
    to_peers, from_peers = (
        {peer: part for peer, part in parts.items() if peer != rank and part.size}
        for parts in (sends, receives)
    )
    request = call.route.backend.exchange(to_peers, from_peers, call)
    if rank in sends and rank in receives:
        receives[rank][...] = sends[rank]
    yield from finish(request)


def _ragged_traffic(plan: Plan) -> Traffic:
    out, into = (
        {rank: part.nbytes for rank, part in parts.items() if rank != plan.rank}
        for parts in (plan.outgoing(), plan.incoming())
    )
    rounds = plan.row.usual_cost(plan.n, plan.size).rounds if plan.n > 1 else 0
    return traffic.counted(plan.rank, out, rounds, max(sum(out.values()), sum(into.values())))


# 4. By hand


def _shares(flat: Array, n: int) -> dict[int, Array]:
    """The part that each rank reduces."""
    width = -(-flat.size // n)
    return {rank: flat[rank * width :][:width] for rank in range(n)}


def _window(plan: Plan) -> int:
    """The elements of each share that are reduced at a time, which bounds the memory taken."""
    most = min(device_of(plan.send).window_bytes, CHUNK_BYTES) // plan.send.itemsize
    return int(max(min(most, -(-plan.send.size // plan.n)), 1))


def _receivers(row: Collective, rank: int, n: int, root: int | None) -> list[int]:
    """Of a rank's reduced share."""
    return [rank] if not row.in_place else [root or 0] if row.to_root else list(range(n))


def _reduce_by_hand(call: Call) -> Steps[None]:
    plan, step = call.plan, call.scratch.shape[1]
    receivers = _receivers(plan.row, plan.rank, plan.n, plan.root)
    inputs, outputs = _shares(plan.send, plan.n), {}
    if plan.recv is not None:
        outputs = _shares(plan.recv, plan.n) if plan.row.in_place else {plan.rank: plan.recv}
    for begin in range(0, inputs[0].size, step):
        window = slice(begin, begin + step)
        *parts, total = call.scratch[:, : inputs[plan.rank][window].size]
        yield from _exchange(call, _windows(inputs, window), dict(enumerate(parts)))
        combine(device_of(total).xp, parts, total, call.dtype, call.op)
        yield from _exchange(call, dict.fromkeys(receivers, total), _windows(outputs, window))


def traffic_by_hand(
    row: Collective, rank: int, n: int, root: int | None, size: int, itemsize: int
) -> Traffic:
    width, receivers = -(-size // itemsize // n) * itemsize, set(_receivers(row, rank, n, root))
    shares = [min(max(size - each * width, 0), width) for each in range(n)]
    sends = {peer: share + shares[rank] * (peer in receivers) for peer, share in enumerate(shares)}
    rounds, path = n - 1, (n - 1) * width
    if row.in_place:
        rounds, path = rounds + min(len(receivers), n - 1), 2 * path
    return traffic.counted(rank, sends, rounds, path)
