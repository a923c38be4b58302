"""A communicator that takes its calls down and sends nothing."""

import copy
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from collab.communication import Communicator, Handle
from collab.communication.arrays import readable
from collab.communication.backends import host_library_reduces
from collab.communication.call.transfers import traffic_by_hand
from collab.communication.device import HOST
from collab.communication.dtypes import STORAGE, check_op
from collab.communication.log import Event
from collab.communication.shared import SharedState
from collab.costs import collectives as table, traffic
from collab.costs.collectives import NOTHING, ONE, RAGGED, Collective
from collab.results.trace.playing import Wait
from collab.simulation.dry.recording import Recording
from collab.simulation.dry.turns import Turns
from collab.simulation.dry.values import nbytes, outcome, stored, unknown_outcome, values_of


@dataclass
class _Group:
    shared: SharedState
    name: str
    members: tuple[int, ...]
    key: str  # the same on all its ranks
    axis: str = ""
    counts: Counter[Hashable] = field(default_factory=Counter)
    matcher = None  # no calls are compared

    def __post_init__(self) -> None:
        self.rank, self.size = self.members.index(self.shared.rank), len(self.members)

    def next_on(self, channel: Hashable) -> int:
        self.counts[channel] += 1
        return self.counts[channel]

    def check_options(self, options: Any) -> None:
        """The machine decides how data moves."""


class _Handle(Handle):
    """`wait` holds up the stream that calls it. `finish` gives the result."""

    _tasks = ()

    def __init__(self, recording: Recording, keys: list[str], finish: Callable[[], Any]) -> None:
        self._recording, self._keys = recording, keys
        self._finish: Callable[[], Any] | None = finish

    def done(self) -> bool:
        return self._finish is None

    def add_done_callback(self, callback: Callable[[Handle], None]) -> None:
        if self.done():
            callback(self)

    def _outcome(self) -> Any:
        if self._finish is not None:
            with self._recording.pause():
                self._result, self._finish = self._finish(), None
        return self._result

    def wait(self, timeout: float | None = None) -> Any:
        self._recording.stream.steps += map(Wait, self._keys)
        return self._outcome()

    def __str__(self) -> str:
        return "a call of a dry run"


class DryCommunicator(Communicator):
    """A rank that is not followed is taken to give what the group's first followed one does."""

    _group: Any

    def __init__(self, group: Any, recording: Recording, turns: Turns) -> None:
        super().__init__(group)
        self.recording, self._turns, self._is_recorded = recording, turns, True

    @classmethod
    def of_world(cls, recording: Recording, ranks: int, turns: Turns) -> "DryCommunicator":
        shared = SharedState(recording.rank, HOST, shared_gpu=False, remedy="")
        shared.log.span = recording.span  # type: ignore[method-assign]
        return cls(_Group(shared, "world", tuple(range(ranks)), "world"), recording, turns)

    def follow_all(self) -> None:
        self._turns.follow(self._group.members)

    @property
    def mpi(self) -> Any:
        raise AttributeError("a dry run has no MPI: use the communicator's own calls")

    @property
    def _control(self) -> Communicator:
        return self

    @property
    def _unrecorded(self) -> Communicator:
        twin = copy.copy(self)
        twin._is_recorded = False
        return twin

    def __copy__(self) -> "DryCommunicator":
        return DryCommunicator(self._group, self.recording, self._turns)

    def split(self, color: int | None, key: int = 0) -> Communicator:
        raise ValueError(
            "a dry run does not know the other ranks' colours: use comm.mesh or comm.subgroup"
        )

    def _part(self, ranks: Sequence[int], name: str | None, details: Hashable) -> Any:
        self._call(table.SPLIT, False)
        return self._among(ranks, name) if self.rank in ranks else None

    def _among(self, ranks: Sequence[int], name: str | None = None) -> Communicator:
        parent = self._group
        members = tuple(parent.members[rank] for rank in ranks)
        key = f"{parent.key}/{hash(members)}.{parent.next_on(members)}"
        group = _Group(self._shared, name or str(list(members)), members, key, parent.axis)
        return DryCommunicator(group, self.recording, self._turns)

    def close(self) -> None:
        if self._group.key != "world":
            self._call(table.CLOSE, False)

    def _next_sender(self, tag: int) -> int:
        raise ValueError("a dry run cannot tell who sends first: name the sender of each message")

    def allreduce(self, x: Any, op: str = "sum", *, out: Any = None, **options: Any) -> Any:
        return self._call(table.ALLREDUCE, options.get("async_op", False), x, out, op)

    def sendrecv(self, x: Any, dest: int, *, out: Any, source: int, async_op: bool = False) -> Any:
        """The ranks of a ring are alike, or else, as in causal attention, the last does most."""
        dest, source = self._rank_argument("dest", dest), self._rank_argument("source", source)
        if self._shared.rank == 0:
            self._turns.follow(self._group.members[-1:])
        keys = [
            self._start(table.SEND, nbytes(x), dest),
            self._start(table.RECV, nbytes(x), source),
        ]
        self._turns.post((keys[0], self._shared.rank), values_of(x))
        finish = partial(self._received, keys[1], source, out, x)
        handle = _Handle(self.recording, keys * self._is_recorded, finish)
        return handle if async_op else handle.wait()

    def _send_with(self, x: Any, dest: int, note: Any) -> Handle:
        self._tell(dest, (x.shape, x.dtype, x.device, note))
        return self.send(x, dest, async_op=True)

    def _recv_any(self, source: int) -> tuple[Any, Any]:
        shape, dtype, device, note = self._told_by(source)
        return self.recv(torch.empty(shape, dtype=dtype, device=device), source), note

    def _barrier_with(self, note: Any, signature: Hashable) -> list[Any]:
        for rank in range(self.size):
            self._tell(rank, note)
        self.barrier()
        return [self._told_by(rank) for rank in range(self.size)]

    def _tell(self, dest: int, note: Any) -> None:
        group = self._group
        self._turns.post((group.key, self.rank, dest, group.next_on(("to", dest))), note)

    def _told_by(self, source: int) -> Any:
        group = self._group
        self.follow_all()
        key = group.key, source, self.rank, group.next_on(("from", source))
        return self._turns.take(key, self._shared.rank, group.members[source])

    def _call(
        self,
        row: Collective,
        async_op: bool,
        x: Any = None,
        out: Any = None,
        op: str | None = None,
        root: int | None = None,
        details: Hashable = None,
        tag: int = 0,
    ) -> Any:
        if row.is_late and x is None:
            raise ValueError(f"a dry run cannot tell what rank {root} scatters: use root 0")
        if row.is_message:  # as in a pipeline, whose stages are a fixed number of ranks apart
            apart = abs((root or 0) - self.rank)
            self._turns.follow(self._group.members[self.rank % apart :: apart])
        elif row.gives not in (ONE, NOTHING) and len(x) != self.size:
            raise ValueError(
                f"x needs a row for each of the {self.size} ranks, but it has {len(x)}"
            )
        size = nbytes(x) * (self.size if row.gives is ONE and row.gets is not ONE else 1)
        key = self._start(row, size, root, tag, x, op)
        if row is table.RECV:  # only its wait may block, since this rank may have to send first
            finish = partial(self._received, key, root or 0, x, x)
        else:
            copies = self.size if row.gives is ONE and not row.is_message else 1
            own = None if x is None else values_of(x, copies)
            self._turns.post((key, self._shared.rank), own)
            finish = partial(self._result, row, key, x, own, out, op, root)
        handle = _Handle(self.recording, [key] * self._is_recorded, finish)
        if row is not table.RECV:
            handle._outcome()
        return handle if async_op else handle.wait()

    def _start(
        self,
        row: Collective,
        size: int,
        root: int | None,
        tag: int = 0,
        x: Any = None,
        op: Any = None,
    ) -> str:
        """Returns the call's name, which is the same on all its ranks."""
        group, me = self._group, self._shared.rank
        members, peer, channel = group.members, None, group.key
        if row.is_message:
            peer = members[root or 0]
            members = (me, peer) if row.to_root else (peer, me)
            channel = f"{channel} {members} {tag}"
        key = f"{channel} {group.next_on(channel)}"
        if self._is_recorded:
            sent = self._traffic(row, size, root, x, op)
            event = Event(row.name, "", 0.0, 0.0, bytes=size, bytes_sent=sent.sent, peer=peer)
            event = event._replace(
                sends=tuple((group.members[rank], count) for rank, count in sent.sends),
                modelled=sent.modelled,
                group=group.name,
                group_size=group.size,
                call=key,
                mesh_axis=group.axis,
            )
            self.recording.start(event, members, channel)
            self._shared.bytes_sent += sent.sent
        return key

    def _traffic(self, row: Collective, size: int, root: Any, x: Any, op: Any) -> traffic.Traffic:
        """As a real run's log would count it."""
        rank, n = self.rank, self.size
        if row.is_ragged:
            sizes = map(nbytes, x) if row.gives is RAGGED else [size // n] * n
            return traffic.counted(rank, dict(enumerate(sizes)), 0, 0)
        if row.reduces:
            check_op(op, dtype := _dtype(x, op))
            if not host_library_reduces(dtype, op):
                return traffic_by_hand(row, rank, n, root, size, STORAGE[dtype].itemsize)
        return traffic.of_library(row, rank, n, root, size)

    def _given_by(self, rank: int, key: str) -> Any:
        sender = self._group.members[rank]
        return self._turns.take((key, sender), self._shared.rank, sender)

    def _received(self, key: str, source: int, out: Any, like: Any) -> Any:
        is_data = isinstance(out, Tensor) and out.is_floating_point()
        if self._group.members[source] in self._turns.followed and not is_data:
            values = self._given_by(source, key)
        else:
            values = values_of(like)
        values = unknown_outcome(table.RECV, like, 1, 0) if values is None else values
        return stored(values, out, out)

    def _result(
        self, row: Collective, key: str, x: Any, own: Any, out: Any, op: Any, root: int | None
    ) -> Any:
        if row.gives is NOTHING or (row.to_root and root != self.rank):
            return x if row.in_place and not row.is_message else None
        given = {}
        if own is not None:
            members, followed = self._group.members, self._turns.followed
            senders = [rank for rank, member in enumerate(members) if member in followed]
            senders = [root or 0] if row.from_root and root in senders else senders
            given = {rank: self._given_by(rank, key) for rank in senders}
        if own is None or any(values is None for values in given.values()):
            values = unknown_outcome(row, x, self.size, self.rank)
        else:
            everyones = [given.get(rank, given[senders[0]]) for rank in range(self.size)]
            values = outcome(row, everyones, self.rank, op, root)
        return stored(values, x if out is None and row.in_place else out, x)


def _dtype(x: Any, op: str) -> str:
    x = x[0] if isinstance(x, list | tuple) else x
    return str(x.dtype).removeprefix("torch.") if isinstance(x, Tensor) else readable(x, op).dtype
