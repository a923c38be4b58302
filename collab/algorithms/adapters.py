"""Decorators that give an algorithm on flat arrays the arguments of the Communicator's method.

They check and flatten the arguments as the method does, and make the ranks agree on the call
before any message is sent. So an algorithm's body is only its pattern of messages.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import update_wrapper
from typing import Any

import numpy as np

from collab.communication import Communicator
from collab.communication.call.calls import Call
from collab.communication.call.plans import Plan
from collab.communication.dtypes import (
    UFUNCS,
    Array,
    array_module,
    divide,
    from_float32,
    to_float32,
)
from collab.costs import collectives as table

Body = Callable[..., Any]
Algorithm = Callable[..., Any]


class Combine:
    """`combine(a, b)` overwrites `a` with `a op b`; `combine(a, b, out=b)` overwrites `b`."""

    def __init__(self, plan: Plan, op: str, n: int) -> None:
        self._ufunc = getattr(plan.like.xp, UFUNCS[op])
        self._dtype = plan.like.dtype
        # A float16 mean can fit where the sum does not. Scaling by a power of two loses no bits.
        self._headroom = (
            1 << (n - 1).bit_length() if (op, self._dtype) == ("mean", "float16") else 1
        )
        self._divisor = n / self._headroom if op == "mean" else 1

    def __call__(self, a: Array, b: Array, out: Array = None) -> None:
        out = a if out is None else out
        if self._dtype == "bfloat16":
            wide = self._ufunc(to_float32(a, "bfloat16"), to_float32(b, "bfloat16"))
            out[...] = from_float32(wide, "bfloat16")
        else:
            self._ufunc(a, b, out=out)

    def before(self, values: Array) -> Array:
        return self._divide(values, self._headroom)

    def after(self, values: Array) -> Array:
        return self._divide(values, self._divisor)

    def _divide(self, values: Array, divisor: float) -> Array:
        if divisor != 1:
            divide(values, self._dtype, divisor)
        return values


def empty_like(array: Array) -> Array:
    """Room for a message, in the memory where `array` lives."""
    return array_module(array).empty_like(array)


def cut(flat: Array, count: int) -> list[Array]:
    """`count` views whose lengths differ by one at most."""
    return [flat[flat.size * i // count : flat.size * (i + 1) // count] for i in range(count)]


@contextmanager
def _agreed(
    comm: Communicator, body: Body, plan: Plan, details: str | None = None, op: str | None = None
) -> Iterator[None]:
    """Messages are checked in pairs, which would miss a different op, root or shape.

    So the ranks first make one empty call under the algorithm's name. Like every check it is
    neither logged nor paced, and `lockstep` skips it.
    """
    empty = Plan(table.Collective(body.__name__), comm.rank, comm.size, root=plan.root)
    empty.shape, empty.dtype = plan.shape, plan.dtype
    options = comm._options()._replace(pacer=None, check=True)
    if not options.lockstep:
        comm._submit(Call(comm._group, options, empty, True, op, details), False)
    with plan.like.on_stream(), np.errstate(all="ignore"):
        yield


def _named_as(body: Body, call: Algorithm) -> Algorithm:
    """`help` shows the caller's arguments, and `inspect.getsource` the body."""
    parameters = [*inspect.signature(call).parameters.values()]
    options = [p for p in inspect.signature(body).parameters.values() if p.kind is p.KEYWORD_ONLY]
    shown = [p for p in parameters if p.kind is not p.VAR_KEYWORD] + options
    update_wrapper(call, body)
    call.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    return call


def _words(options: dict[str, Any]) -> str | None:
    given = sorted((name, value) for name, value in options.items() if value is not None)
    return ", ".join(f"{name}={value}" for name, value in given) or None


def _rows(flat: Array, n: int) -> Array:
    return flat.reshape(n, flat.size // n)


def as_allreduce(body: Body) -> Algorithm:
    """`body(comm, x, combine)` leaves the result in `x` on every rank."""

    def call(
        comm: Communicator, x: Any, op: str = "sum", *, out: Any = None, **options: Any
    ) -> Any:
        plan = Plan(table.ALLREDUCE, comm.rank, comm.size, x, out, op)
        combine = Combine(plan, op, comm.size)
        with _agreed(comm, body, plan, _words(options), op=op):
            if plan.recv is not plan.send:
                plan.recv[...] = plan.send
            body(comm, combine.before(plan.recv), combine, **options)
            combine.after(plan.recv)
            return plan.result()

    return _named_as(body, call)


def as_reduce(body: Body) -> Algorithm:
    """`body(comm, x, root, combine)` leaves the result in the root's `x`, and may spoil others'."""

    def call(comm: Communicator, x: Any, root: int = 0, op: str = "sum", *, out: Any = None) -> Any:
        root = comm._rank_argument("root", root)
        plan = Plan(table.REDUCE, comm.rank, comm.size, x, out, op, root)
        combine = Combine(plan, op, comm.size)
        with _agreed(comm, body, plan, op=op):
            work = plan.recv if root == comm.rank else empty_like(plan.send)
            if work is not plan.send:
                work[...] = plan.send
            body(comm, combine.before(work), root, combine)
            if root == comm.rank:
                combine.after(work)
            return plan.result()

    return _named_as(body, call)


def as_broadcast(body: Body) -> Algorithm:
    """`body(comm, x, root)` fills every rank's `x` from the root's."""

    def call(comm: Communicator, x: Any, root: int = 0) -> Any:
        root = comm._rank_argument("root", root)
        plan = Plan(table.BROADCAST, comm.rank, comm.size, x, root=root)
        with _agreed(comm, body, plan):
            body(comm, plan.send if root == comm.rank else plan.recv, root)
            return plan.result()

    return _named_as(body, call)


def as_allgather(body: Body) -> Algorithm:
    """`body(comm, rows)` starts with `rows[comm.rank]`, and fills the other rows."""

    def call(comm: Communicator, x: Any, *, out: Any = None) -> Any:
        plan = Plan(table.ALLGATHER, comm.rank, comm.size, x, out)
        with _agreed(comm, body, plan):
            rows = _rows(plan.recv, comm.size)
            rows[comm.rank] = plan.send
            body(comm, rows)
            return plan.result()

    return _named_as(body, call)


def as_gather(body: Body) -> Algorithm:
    """`body(comm, x, rows, root)` fills the root's `rows`, which are None elsewhere."""

    def call(comm: Communicator, x: Any, root: int = 0) -> Any:
        root = comm._rank_argument("root", root)
        plan = Plan(table.GATHER, comm.rank, comm.size, x, root=root)
        with _agreed(comm, body, plan):
            body(comm, plan.send, _rows(plan.recv, comm.size) if root == comm.rank else None, root)
            return plan.result()

    return _named_as(body, call)


def as_reduce_scatter(body: Body) -> Algorithm:
    """`body(comm, rows, combine)` leaves the result in `rows[comm.rank]`. `rows` is a copy."""

    def call(comm: Communicator, x: Any, op: str = "sum", *, out: Any = None) -> Any:
        plan = Plan(table.REDUCE_SCATTER, comm.rank, comm.size, x, out, op)
        combine = Combine(plan, op, comm.size)
        with _agreed(comm, body, plan, op=op):
            rows = _rows(combine.before(plan.send.copy()), comm.size)
            body(comm, rows, combine)
            plan.recv[...] = rows[comm.rank]
            combine.after(plan.recv)
            return plan.result()

    return _named_as(body, call)


def as_alltoall(body: Body) -> Algorithm:
    """`body(comm, rows, received)` fills `received`."""

    def call(comm: Communicator, x: Any, *, out: Any = None) -> Any:
        plan = Plan(table.ALLTOALL, comm.rank, comm.size, x, out)
        with _agreed(comm, body, plan):
            body(comm, _rows(plan.send, comm.size), _rows(plan.recv, comm.size))
            return plan.result()

    return _named_as(body, call)
