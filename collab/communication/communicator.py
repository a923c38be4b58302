"""The calls that ranks make together."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from numbers import Real
from os import PathLike
from threading import get_ident
from typing import Any
from weakref import WeakValueDictionary

from collab.arguments import integer
from collab.communication import arrays
from collab.communication.call.calls import Call, Steps
from collab.communication.call.options import MAIN_THREAD, Options
from collab.communication.call.plans import Plan
from collab.communication.call.progress import Handle, outcome, progress
from collab.communication.groups import Group, number_from
from collab.communication.interrupts import shield
from collab.communication.link.pacing import Pacer
from collab.communication.log import Log
from collab.communication.mesh import Mesh
from collab.communication.repeats import Repeats
from collab.communication.traces import collect_trace
from collab.communication.unseen import warn_of_unseen_traffic
from collab.costs import collectives as table, traffic
from collab.costs.collectives import Collective
from collab.costs.links import Link

_TRANSPORTS = ("auto", "mpi", "nccl")
_TAGS = 100_000  # some MPI builds have only 19 bits for a tag, and collab needs two of them
_KEEP: Any = type("Keep", (), {"__repr__": lambda _: "<unchanged>"})()

# A torch operator takes only tensors, numbers and text, so a graph names its group by a key.
by_key: "WeakValueDictionary[str, Communicator]" = WeakValueDictionary()
_numbers = itertools.count()


class Communicator:
    """A group of ranks. Get one from `collab.world()`, `collab.from_torch()` or `subgroup`.

    Arrays are NumPy, CuPy or torch, and results are of the kind passed in. `op` is `sum`, `mean`,
    `prod`, `min` or `max`. With `async_op=True` a call returns a `Handle` at once. `signature` is
    any small value that the checks compare between ranks along with the shape and dtype.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._shared = group.shared
        self._key = f"{group.name}#{next(_numbers)}"
        by_key[self._key] = self
        self._repeats = Repeats(group)

    @property
    def rank(self) -> int:
        return self._group.rank

    @property
    def size(self) -> int:
        return self._group.size

    @property
    def device(self) -> str:
        """`cpu` or such as `cuda:0`, as torch accepts it."""
        return self._shared.device.name

    @property
    def xp(self) -> Any:
        """NumPy, or CuPy on a GPU."""
        return self._shared.device.xp

    @property
    def mpi(self) -> Any:
        """An mpi4py communicator of the same ranks. Its calls are neither checked nor logged."""
        return self._group.mpi

    @property
    def bytes_sent(self) -> int:
        """Payload that this rank has sent to others, in subgroups too."""
        return self._shared.bytes_sent

    @property
    def log(self) -> Log:
        return self._shared.log

    def allreduce(
        self,
        x: Any,
        op: str = "sum",
        *,
        out: Any = None,
        async_op: bool = False,
        signature: Hashable = None,
    ) -> Any:
        """Combine all ranks' `x` on every rank, in place unless `out` is given."""
        if out is None and not async_op and get_ident() == MAIN_THREAD:
            return self._repeats.allreduce(x, op, signature, self._options())
        return self._call(table.ALLREDUCE, async_op, x, out, op, None, signature)

    def reduce(
        self, x: Any, root: int = 0, op: str = "sum", *, out: Any = None, async_op: bool = False
    ) -> Any:
        """As `allreduce`, but only on `root`. The other ranks get their `x` back unchanged."""
        return self._call(table.REDUCE, async_op, x, out, op, self._rank_argument("root", root))

    def broadcast(self, x: Any, root: int = 0, *, async_op: bool = False) -> Any:
        """Overwrite every rank's `x` with that of `root`."""
        return self._call(table.BROADCAST, async_op, x, root=self._rank_argument("root", root))

    def allgather(
        self, x: Any, *, out: Any = None, async_op: bool = False, signature: Hashable = None
    ) -> Any:
        """All ranks' `x`, with shape `(size, *x.shape)`. `out` may be a list of arrays."""
        return self._call(table.ALLGATHER, async_op, x, out, details=signature)

    def gather(self, x: Any, root: int = 0, *, async_op: bool = False) -> Any:
        """As `allgather`, but only on `root`. The other ranks get None."""
        return self._call(table.GATHER, async_op, x, root=self._rank_argument("root", root))

    def allgatherv(self, x: Any, *, async_op: bool = False) -> Any:
        """A list of all ranks' `x`, which may differ in the length of their first axis."""
        return self._call(table.ALLGATHERV, async_op, x)

    def reduce_scatter(
        self,
        x: Any,
        op: str = "sum",
        *,
        out: Any = None,
        async_op: bool = False,
        signature: Hashable = None,
    ) -> Any:
        """Rank r gets all ranks' `x[r]` combined."""
        return self._call(table.REDUCE_SCATTER, async_op, x, out, op, details=signature)

    def alltoall(
        self, x: Any, *, out: Any = None, async_op: bool = False, signature: Hashable = None
    ) -> Any:
        """Send `x[r]` to rank r. Row r of the result is what rank r sent here."""
        return self._call(table.ALLTOALL, async_op, x, out, details=signature)

    def alltoallv(self, parts: Any, *, async_op: bool = False, signature: Hashable = None) -> Any:
        """Send `parts[r]`, of any first axis, to rank r. Returns the list of those sent here."""
        return self._call(table.ALLTOALLV, async_op, parts, details=signature)

    def scatter(self, x: Any, root: int = 0, *, async_op: bool = False) -> Any:
        """Rank r gets the root's `x[r]`. The other ranks pass None."""
        return self._call(table.SCATTER, async_op, x, root=self._rank_argument("root", root))

    def send(self, x: Any, dest: int, *, tag: int = 0, async_op: bool = False) -> Any:
        """Send `x`. This ends only once `dest` receives it, however small it is."""
        dest, tag = self._peer_argument("dest", dest), _tag_argument(tag)
        return self._call(table.SEND, async_op, x, root=dest, tag=tag)

    def recv(self, x: Any, source: int, *, tag: int = 0, async_op: bool = False) -> Any:
        """Overwrite `x` with the next message from `source` that has this `tag`."""
        source, tag = self._peer_argument("source", source), _tag_argument(tag)
        return self._call(table.RECV, async_op, x, root=source, tag=tag)

    def _send_with(self, x: Any, dest: int, note: Any) -> Handle:
        """An async send whose description tells `_recv_any` the array's shape, and a `note`."""
        plan = Plan(table.SEND, self.rank, self.size, x, root=dest, late=True)
        plan.offer += (note,)
        return self._submit(Call(self._group, self._options(), plan, False), True)

    def _recv_any(self, source: int) -> tuple[Any, Any]:
        """A new array with what `_send_with` sent, and its note."""
        plan = Plan(table.RECV, self.rank, self.size, root=source, late=True)
        call = Call(self._group, self._options(), plan, True)
        return self._submit(call, False), call.offers[self._group.members[source]][-1]

    def _next_sender(self, tag: int) -> int:
        """Wait until some rank is sending to this one with `tag`, and say which."""
        group = self._group
        with shield:
            while (sender := group.matcher.sender_waiting(group, tag)) is None:
                progress.idle()
        return group.members.index(sender)

    def sendrecv(self, x: Any, dest: int, *, out: Any, source: int, async_op: bool = False) -> Any:
        """Send `x` and receive into `out` at the same time, so that a ring cannot deadlock."""
        dest, source = self._rank_argument("dest", dest), self._rank_argument("source", source)
        rank, n = self.rank, self.size
        if (dest == rank) != (source == rank):
            raise ValueError(
                f"rank {rank} can exchange with itself only if dest and source are both {rank}, "
                f"not {dest} and {source}"
            )
        sending = Plan(table.SEND, rank, n, x, root=dest)
        receiving = Plan(table.RECV, rank, n, out, root=source, name="out")
        sending.keep_apart_from(receiving.like, receiving.recv)
        plans = [sending, receiving]
        if dest == rank:  # it only copies
            arrays.require_like(receiving.like, "out", sending.like.shape, sending.like)
            receiving.send, plans = sending.send, [receiving]
        halves = [Call(self._group, self._options(), plan, False) for plan in plans]
        for half, other in zip(halves, reversed(halves), strict=True):
            half.offer = True  # so that its peer knows of the other half
            half.other_half = None if other is half else other
        with shield:
            with progress.lock:
                tasks = [progress.submit(half, False) for half in halves]
            if async_op:
                return Handle(tasks)
            progress.wait(tasks)
            return outcome(tasks)

    def barrier(self, *, async_op: bool = False) -> Any:
        """Wait until every rank has called this."""
        return self._call(table.BARRIER, async_op)

    def _barrier_with(self, note: Any, signature: Hashable) -> list[Any]:
        """A barrier that returns every rank's `note`, which is small and of built-in types."""
        group, plan = self._group, Plan(table.BARRIER, self.rank, self.size)
        call = Call(group, self._control._options(), plan, True, None, signature)
        call.offer = (note,)
        call.offers = dict.fromkeys(group.members, call.offer)  # if all say the very same words
        self._submit(call, False)
        return [call.offers[rank][0] for rank in group.members]

    def subgroup(self, ranks: Iterable[int], name: str | None = None) -> "Communicator | None":
        """A communicator of `ranks`, in that order; None on the others. All ranks call this."""
        chosen = tuple(self._rank_argument("each of ranks", rank) for rank in ranks)
        if not chosen or len(set(chosen)) < len(chosen):
            raise ValueError(f"ranks must name at least one rank, and none twice, not {chosen}")
        if name is not None and not (isinstance(name, str) and name):
            raise ValueError(f"name must be a non-empty string or None, not {name!r}")
        return self._part(chosen, name, ("subgroup", chosen, name))

    def _part(self, ranks: Sequence[int], name: str | None, details: Hashable) -> Any:
        """All ranks call this, each with the group that it belongs to, if any."""
        color, key = (ranks[0], ranks.index(self.rank)) if self.rank in ranks else (None, 0)
        return self._split(color, key, name, details)

    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """One communicator for each `color`, ordered by `key` and then rank; None for None."""
        color = None if color is None else integer("color", color)
        return self._split(color, integer("key", key), None)

    def mesh(self, **axes: int) -> Mesh:
        """The ranks as a grid, as in `dp=2, tp=2`. The last axis varies fastest; one may be -1."""
        return Mesh(self, axes)

    def _split(
        self, color: int | None, key: int, name: str | None, details: Hashable = None
    ) -> Any:
        parent, made = self._group, []

        def spawn(call: Call) -> Steps[None]:
            if color is not None:
                alike = [rank for rank in parent.members if call.offers[rank][0] == color]
                members = tuple(sorted(alike, key=lambda rank: call.offers[rank][1]))
                number = number_from(parent.channel, call.cell, call.number, members)
                made.append(Communicator(parent.spawn(number, name or str(list(members)), members)))
                made[0]._group.axis = parent.axis
            yield from ()

        call = self._making_groups(spawn, details)
        call.offer = color, key
        self._submit(call, False)
        return made.pop() if made else None

    def _among(self, ranks: Sequence[int]) -> "Communicator":
        """A subgroup that only its members make, as torch.distributed has it."""
        parent, made = self._group, []
        members = tuple(parent.members[rank] for rank in ranks)

        def spawn(call: Call) -> Steps[None]:
            number = number_from(call.channel, call.cell, call.number)
            made.append(Communicator(parent.spawn(number, str(list(members)), members)))
            yield from ()

        call = self._unrecorded._making_groups(spawn, ("ranks", members))
        call.channel = (number_from(parent.channel, sorted(members)),)
        call.peers = tuple(rank for rank in members if rank != self._shared.rank)
        self._submit(call, False)
        return made.pop()

    def _making_groups(self, spawn: Callable[[Call], Steps[None]], details: Hashable) -> Call:
        """A call in which the ranks agree first, since making a group cannot be given up."""
        plan = Plan(table.SPLIT, self.rank, self.size)
        options = self._options()._replace(lockstep=False)
        call = Call(self._group, options, plan, True, None, details)
        rounds = traffic.of_library(table.SPLIT, self.rank, self.size, None, 0)
        call.route = replace(call.route, move=spawn, traffic=lambda _: rounds)
        return call

    def save_trace(self, path: str | PathLike[str]) -> None:
        """Collect all ranks' logs into a file for `collab.load`. All call this; rank 0 writes."""
        if (trace := collect_trace(self)) is not None:
            trace.save(path)

    def close(self) -> None:
        """Release this group's connections. All its ranks call this. The MPI world stays open."""
        group = self._group
        if group.closed or group.channel == (0,):
            return
        if progress.is_busy(group.channel[0]):
            raise ValueError(f"group {group.name} has unfinished async calls: wait for them first")
        if not self._shared.broken:
            with shield, self._changed(lockstep=False):
                self._call(table.CLOSE, False)
        group.close()

    def using(
        self,
        transport: str = _KEEP,
        cuda_aware: bool = _KEEP,
        check: bool = _KEEP,
        timeout: float | None = _KEEP,
    ) -> AbstractContextManager["Communicator"]:
        """Change how calls are made inside a `with` block, for subgroups too.

        The defaults are `transport="auto", cuda_aware=False, check=True, timeout=None`, and what
        is left out stays as it is. `timeout` bounds the wait for the other ranks, in seconds.
        """
        given = {
            "transport": transport,
            "cuda_aware": cuda_aware,
            "check": check,
            "timeout": timeout,
        }
        changes: dict[str, Any] = {key: value for key, value in given.items() if value is not _KEEP}
        options = self._options()._replace(**changes)
        if options.transport not in _TRANSPORTS:
            raise ValueError(f"transport must be one of {_TRANSPORTS}, not {transport!r}")
        if options.transport == "nccl" and self.device == "cpu":
            raise ValueError("transport='nccl' needs a GPU, and this rank runs on the CPU")
        if not (
            options.timeout is None or (isinstance(options.timeout, Real) and options.timeout > 0)
        ):
            raise ValueError(
                f"timeout must be a positive number of seconds or None, not {timeout!r}"
            )
        self._group.check_options(options)
        return self._changed(**changes)

    @contextmanager
    def link(
        self,
        link: Link | str | None,
        latency: str | float | None = None,
        *,
        within_node: Link | str | None = None,
        ranks_per_node: int | None = None,
        warn: bool = True,
    ) -> Iterator[Pacer | None]:
        """Pace the transfers inside a `with` block to a link, such as "1 Gbit/s"; None for none.

        If the machine is slower than the link, there is a warning at the end of the block, and
        the object that `as` binds has `kept_up` False.
        """
        pacer = None
        if link is not None:
            link = Link.parse(link, latency, within_node=within_node, ranks_per_node=ranks_per_node)
            pacer = Pacer(link, self._shared.job)
            warn_of_unseen_traffic()
        try:
            with self._changed(pacer=pacer):
                yield pacer
        finally:
            if pacer:
                pacer.leave()
        if pacer and warn:
            warn_of_unseen_traffic()  # torch may have been set up inside the block
            pacer.warn_if_behind()

    def uninterrupted(self) -> AbstractContextManager[None]:
        """Let an interrupt strike only as a failed call, or at the end of the `with` block."""
        return shield

    @contextmanager
    def lockstep(self) -> Iterator[None]:
        """For timing: after one barrier, calls skip the agreement and go to the library.

        A mistake inside the block cannot be rescued, so run the same calls outside it first.
        """
        with shield:
            self.barrier()
            with self._changed(lockstep=True):
                yield

    @contextmanager
    def _changed(self, **changes: Any) -> Iterator["Communicator"]:
        with self._shared.blocks.changed(self._options(), **changes):
            yield self

    @property
    def _control(self) -> "Communicator":
        """For the small calls by which ranks keep in step: checked, whatever `using` says."""
        return _Variant(self, transport="auto", cuda_aware=False, check=True, lockstep=False)

    @property
    def _unrecorded(self) -> "Communicator":
        """For calls that are no part of what is being measured: nor paced, logged or counted."""
        return _Variant(self._control, pacer=None, recorded=False)

    def _options(self) -> Options:
        blocks = self._shared.blocks.by_thread
        return blocks.get(get_ident()) or blocks[MAIN_THREAD]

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
        group = self._group
        plan = Plan(row, group.rank, group.size, x, out, op, root)
        call = Call(group, self._options(), plan, not async_op, op, details, None, tag)
        return self._submit(call, async_op)

    def _submit(self, call: Call, async_op: bool) -> Any:
        return Handle([progress.submit(call, False)]) if async_op else progress.submit(call, True)

    def _rank_argument(self, name: str, value: Any) -> int:
        rank = integer(name, value)
        if not 0 <= rank < self.size:
            raise ValueError(f"{name} must be a rank from 0 to {self.size - 1}, not {rank}")
        return rank

    def _peer_argument(self, name: str, value: Any) -> int:
        peer = self._rank_argument(name, value)
        if peer == self.rank:
            raise ValueError(f"{name} is {peer}, which is this rank: a message needs another one")
        return peer

    def __repr__(self) -> str:
        return (
            f"<Communicator {self._group.name}: rank {self.rank} of {self.size} on {self.device}>"
        )

    def __reduce__(self) -> Any:
        raise TypeError("a Communicator belongs to its rank, and cannot be pickled")

    def __deepcopy__(self, memo: Any) -> "Communicator":
        return self  # so that a model or a reducer that holds one can be copied


def _tag_argument(value: Any) -> int:
    if not 0 <= (tag := integer("tag", value)) < _TAGS:
        raise ValueError(f"tag must be from 0 to {_TAGS - 1}, not {tag}")
    return tag


class _Variant(Communicator):
    """The same ranks, with some options fixed."""

    def __init__(self, comm: Communicator, **fixed: Any) -> None:
        self._group, self._shared, self._repeats = comm._group, comm._shared, comm._repeats
        self._comm, self._fixed = comm, fixed

    def _options(self) -> Options:
        return self._comm._options()._replace(**self._fixed)

    def _submit(self, call: Call, async_op: bool) -> Any:
        return self._comm._submit(call, async_op)
