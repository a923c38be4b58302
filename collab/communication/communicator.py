"""The calls that ranks make together."""

import itertools
import operator
from collections.abc import Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from collab.communication import devices, plans, transfers
from collab.communication.calls import Call, Options, Steps
from collab.communication.groups import Group, number_from
from collab.communication.interrupts import shield
from collab.communication.log import Log
from collab.communication.operations import Operation
from collab.communication.pacing import Pacer
from collab.communication.progress import Handle, Task, outcome, progress
from collab.costs.links import Link

_TRANSPORTS = ("auto", "mpi", "nccl")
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
        self._family = group.family
        self._key = f"{group.name}#{next(_numbers)}"
        by_key[self._key] = self

    @property
    def rank(self) -> int:
        return self._group.rank

    @property
    def size(self) -> int:
        return self._group.size

    @property
    def device(self) -> str:
        """`cpu` or such as `cuda:0`, as torch accepts it."""
        return self._family.device

    @property
    def xp(self) -> Any:
        """NumPy, or CuPy on a GPU."""
        return np if self.device == "cpu" else devices.cupy()

    @property
    def mpi(self) -> Any:
        """An mpi4py communicator of the same ranks. Its calls are neither checked nor logged."""
        return self._group.mpi

    @property
    def bytes_sent(self) -> int:
        """Payload that this rank has sent to others, in subgroups too."""
        return self._family.bytes_sent

    @property
    def log(self) -> Log:
        return self._family.log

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
        plan = plans.reduction("allreduce", x, op, out, receives=True)
        return self._call("allreduce", plan, async_op, op=op, details=signature)

    def reduce(
        self, x: Any, root: int = 0, op: str = "sum", *, out: Any = None, async_op: bool = False
    ) -> Any:
        """As `allreduce`, but only on `root`. The other ranks get their `x` back unchanged."""
        root = self._rank_argument("root", root)
        plan = plans.reduction("reduce", x, op, out, receives=root == self.rank)
        return self._call("reduce", plan, async_op, op=op, root=root)

    def broadcast(self, x: Any, root: int = 0, *, async_op: bool = False) -> Any:
        """Overwrite every rank's `x` with that of `root`."""
        root = self._rank_argument("root", root)
        return self._call("broadcast", plans.broadcast(x, root == self.rank), async_op, root=root)

    def allgather(
        self, x: Any, *, out: Any = None, async_op: bool = False, signature: Hashable = None
    ) -> Any:
        """All ranks' `x`, with shape `(size, *x.shape)`. `out` may be a list of arrays."""
        plan = plans.gathering("allgather", x, out, self.size, receives=True)
        return self._call("allgather", plan, async_op, details=signature)

    def gather(self, x: Any, root: int = 0, *, async_op: bool = False) -> Any:
        """As `allgather`, but only on `root`. The other ranks get None."""
        root = self._rank_argument("root", root)
        plan = plans.gathering("gather", x, None, self.size, receives=root == self.rank)
        return self._call("gather", plan, async_op, root=root)

    def allgatherv(self, x: Any, *, async_op: bool = False) -> Any:
        """A list of all ranks' `x`, which may differ in the length of their first axis."""
        return self._call("allgatherv", plans.allgatherv(x), async_op)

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
        plan = plans.reduce_scatter(x, op, out, self.size)
        return self._call("reduce_scatter", plan, async_op, op=op, details=signature)

    def alltoall(
        self, x: Any, *, out: Any = None, async_op: bool = False, signature: Hashable = None
    ) -> Any:
        """Send `x[r]` to rank r. Row r of the result is what rank r sent here."""
        return self._call(
            "alltoall", plans.alltoall(x, out, self.size), async_op, details=signature
        )

    def scatter(self, x: Any, root: int = 0, *, async_op: bool = False) -> Any:
        """Rank r gets the root's `x[r]`. The other ranks pass None."""
        root = self._rank_argument("root", root)
        plan = plans.scatter(x, root, root == self.rank, self.size)
        return self._call("scatter", plan, async_op, root=root)

    def send(self, x: Any, dest: int, *, async_op: bool = False) -> Any:
        """Send `x`. This ends only once `dest` receives it, however small it is."""
        dest = self._peer_argument("dest", dest)
        return self._call("send", plans.send(x, dest), async_op, peer=dest)

    def recv(self, x: Any, source: int, *, async_op: bool = False) -> Any:
        """Overwrite `x` with the next message from `source`."""
        source = self._peer_argument("source", source)
        return self._call("recv", plans.recv(x, source), async_op, peer=source)

    def sendrecv(self, x: Any, dest: int, *, out: Any, source: int, async_op: bool = False) -> Any:
        """Send `x` and receive into `out` at the same time, so that a ring cannot deadlock."""
        dest, source = self._rank_argument("dest", dest), self._rank_argument("source", source)
        sending, receiving = plans.sendrecv(x, dest, out, source, self.rank)
        halves = [Operation(self._group, "send", sending, False, peer=dest)] if sending else []
        halves.append(Operation(self._group, "recv", receiving, False, peer=source))
        return self._start(halves, async_op)

    def barrier(self, *, async_op: bool = False) -> Any:
        """Wait until every rank has called this."""
        plan = plans.Plan(transfers.barrier, None, None, None, plans.nothing, 0)
        return self._call("barrier", plan, async_op)

    def subgroup(self, ranks: Iterable[int], name: str | None = None) -> "Communicator | None":
        """A communicator of `ranks`, in that order; None on the others. All ranks call this."""
        chosen = tuple(self._rank_argument("each of ranks", rank) for rank in ranks)
        if not chosen or len(set(chosen)) < len(chosen):
            raise ValueError(f"ranks must name at least one rank, and none twice, not {chosen}")
        if name is not None and not (isinstance(name, str) and name):
            raise ValueError(f"name must be a non-empty string or None, not {name!r}")
        color, key = (0, chosen.index(self.rank)) if self.rank in chosen else (None, 0)
        return self._split(color, key, name, details=("subgroup", chosen, name))

    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """One communicator for each `color`, ordered by `key` and then rank; None for None."""
        color = None if color is None else _integer("color", color)
        return self._split(color, _integer("key", key), None)

    def _split(
        self, color: int | None, key: int, name: str | None, details: Hashable = None
    ) -> Any:
        parent, made = self._group, []

        def spawn(transport: Any, send: Any, recv: Any, call: Call) -> Steps[None]:
            if color is not None:
                alike = [rank for rank in parent.members if call.offers[rank][0] == color]
                members = tuple(sorted(alike, key=lambda rank: call.offers[rank][1]))
                number = number_from(parent.channel, call.cell, call.number, members)
                made.append(Communicator(parent.spawn(number, name or str(list(members)), members)))
            yield from ()

        plan = plans.Plan(spawn, None, None, None, lambda _: made[0] if made else None, 0)
        late = plans.LatePlan(None, (color, key), lambda _: plan)
        return self._call("split", late, False, details=details)

    def close(self) -> None:
        """Release this group's transports. All its ranks call this. The MPI world stays open."""
        group = self._group
        if group.closed or group.channel == (0,):
            return
        if progress.is_busy(group.channel[0]):
            raise ValueError(f"group {group.name} has unfinished async calls: wait for them first")
        if not self._family.broken:
            plan = plans.Plan(transfers.barrier, None, None, None, plans.nothing, 0)
            self._call("close", plan, False)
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
        options = replace(self._family.options, **changes)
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
            pacer = Pacer(
                Link.parse(link, latency, within_node=within_node, ranks_per_node=ranks_per_node)
            )
        with self._changed(pacer=pacer):
            yield pacer
        if pacer and warn:
            pacer.warn_if_behind()

    def uninterrupted(self) -> AbstractContextManager[None]:
        """Let an interrupt strike only as a failed call, or at the end of the `with` block."""
        return shield

    @contextmanager
    def lockstep(self) -> Iterator[None]:
        """For timing: after one barrier, calls go straight to the library with no checks.

        A mistake inside the block cannot be rescued, so run the same calls outside it first.
        """
        with shield:
            self.barrier()
            with self._changed(lockstep=True):
                yield

    @contextmanager
    def _changed(self, **changes: Any) -> Iterator["Communicator"]:
        before: Options = self._family.options
        try:
            self._family.options = replace(before, **changes)
            yield self
        finally:
            self._family.options = before

    def _call(
        self, name: str, plan: plans.Plan | plans.LatePlan, async_op: bool, **what: Any
    ) -> Any:
        operation = Operation(self._group, name, plan, not async_op, **what)
        if async_op:
            return self._start([operation], async_op)
        with shield:
            return progress.run(operation.call, operation.steps(), self._group.matcher)

    def _start(self, operations: list[Operation], async_op: bool) -> Any:
        tasks = [Task(each.call, each.steps(), self._group.matcher) for each in operations]
        with shield:
            for task in tasks:
                progress.submit(task)
            if async_op:
                return Handle(tasks)
            progress.wait(tasks)
            return outcome(tasks)

    def _rank_argument(self, name: str, value: Any) -> int:
        rank = _integer(name, value)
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


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
