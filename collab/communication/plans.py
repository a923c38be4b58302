"""From a call's arguments to the buffers it moves. Every argument is checked here, locally."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from collab.communication import arrays, devices, transfers
from collab.communication.arrays import Operand, Scalar
from collab.communication.calls import Call, Steps
from collab.communication.dtypes import Array, check_op


@dataclass(slots=True)
class Plan:
    move: Callable[[Any, Array, Array, Call], Steps[None]]
    like: Operand | None  # decides the transport and the stream, and describes the call
    send: Array
    recv: Array
    finish: Callable[[Array], Any]  # given `recv`, returns the call's result
    size: int  # bytes, as nccl-tests counts them
    pieces: tuple[int, ...] | None = None


@dataclass(slots=True)
class LatePlan:
    """For calls whose buffers depend on what the other ranks offer."""

    like: Operand | None
    offer: Any
    build: Callable[[list[Any]], Plan]


def nothing(_: Array) -> None:
    return None


def reduction(name: str, x: Any, op: str, out: Any, receives: bool) -> Plan:
    source = arrays.readable(x, op, writable=receives and out is None)
    check_op(op, source.dtype)
    move, send = getattr(transfers, name), source.flat()
    if not receives:
        return Plan(move, source, send, None, lambda _: x, send.nbytes)
    if out is None:
        return Plan(move, source, send, send, source.store, send.nbytes)
    return _into(move, source, send, _output(out, source.shape, source), send.nbytes)


def broadcast(x: Any, is_root: bool) -> Plan:
    operand = arrays.readable(x, writable=not is_root)
    flat = operand.flat()
    if is_root:
        return Plan(transfers.broadcast, operand, flat, None, lambda _: x, flat.nbytes)
    return Plan(transfers.broadcast, operand, None, flat, operand.store, flat.nbytes)


def gathering(name: str, x: Any, out: Any, n: int, receives: bool) -> Plan:
    source = arrays.readable(x)
    move, send = getattr(transfers, name), source.flat()
    if not receives:
        return Plan(move, source, send, None, nothing, n * send.nbytes)
    target = _output(out, (n, *source.shape), source, may_be_list=True)
    return _into(move, source, send, target, n * send.nbytes)


def reduce_scatter(x: Any, op: str, out: Any, n: int) -> Plan:
    source = _one_row_per_rank(x, n)
    check_op(op, source.dtype)
    send, target = source.flat(), _output(out, source.shape[1:], source)
    return _into(transfers.reduce_scatter, source, send, target, send.nbytes)


def alltoall(x: Any, out: Any, n: int) -> Plan:
    source = _one_row_per_rank(x, n)
    send, target = source.flat(), _output(out, source.shape, source, may_be_list=True)
    return _into(transfers.alltoall, source, send, target, send.nbytes)


def scatter(x: Any, root: int, is_root: bool, n: int) -> LatePlan:
    source = _one_row_per_rank(x, n) if is_root else None
    send = source.flat() if source else None

    def build(offers: list[Any]) -> Plan:
        target = arrays.empty(*offers[root])
        recv = target.flat()
        return Plan(transfers.scatter, target, send, recv, target.store, n * recv.nbytes)

    offer = source and (source.shape[1:], source.dtype, source.kind, source.on_device)
    return LatePlan(source, offer, build)


def allgatherv(x: Any) -> LatePlan:
    source = Operand(x)
    if not source.shape:
        raise ValueError("allgatherv needs arrays with a first axis, but x is 0-d: use allgather")
    send, row = source.flat(), source.shape[1:]

    def build(lengths: list[int]) -> Plan:
        target = arrays.empty((sum(lengths), *row), source.dtype, source.kind, source.on_device)
        pieces = tuple(length * math.prod(row) * send.itemsize for length in lengths)
        begins = [sum(lengths[:rank]) for rank in range(len(lengths))]

        def cut(_: Array) -> list[Any]:
            whole = target.original
            return [whole[at : at + length] for at, length in zip(begins, lengths, strict=True)]

        move = partial(transfers.allgatherv, pieces)
        return Plan(move, source, send, target.flat(), cut, sum(pieces), pieces)

    return LatePlan(source, source.shape[0], build)


def send(x: Any, dest: int) -> Plan:
    source = arrays.readable(x)
    flat = source.flat()
    return Plan(partial(transfers.message, dest), source, flat, None, nothing, flat.nbytes)


def recv(x: Any, source: int, name: str = "x") -> Plan:
    target = arrays.readable(x, writable=True, name=name)
    flat = target.flat()
    return Plan(partial(transfers.message, source), target, None, flat, target.store, flat.nbytes)


def sendrecv(x: Any, dest: int, out: Any, source: int, rank: int) -> tuple[Plan | None, Plan]:
    """The two halves; a rank that sends to itself only copies."""
    if (dest == rank) != (source == rank):
        raise ValueError(
            f"rank {rank} can exchange with itself only if dest and source are both {rank}, "
            f"not {dest} and {source}"
        )
    sending, receiving = send(x, dest), recv(out, source, "out")
    assert sending.like and receiving.like
    if sending.like.on_device == receiving.like.on_device:
        sending.send = _apart(sending.like, sending.send, receiving.recv)
    if dest != rank:
        return sending, receiving
    arrays.require_like(receiving.like, "out", sending.like.shape, sending.like)
    receiving.send = sending.send
    return None, receiving


def _one_row_per_rank(x: Any, n: int) -> Operand:
    operand = arrays.rows(x)
    if operand.shape[:1] != (n,):
        found = (
            f"is a list of {len(x)}"
            if isinstance(x, list | tuple)
            else f"has shape {operand.shape}"
        )
        raise ValueError(f"x needs one row for each of the {n} ranks, but it {found}")
    return operand


def _output(out: Any, shape: tuple[int, ...], like: Operand, may_be_list: bool = False) -> Operand:
    if out is None:
        return arrays.empty(shape, like.dtype, like.kind, like.on_device)
    target = (arrays.rows if may_be_list else Operand)(out, True, "out")
    arrays.require_like(target, "out", shape, like)
    return target


def _into(move: Any, source: Operand, send: Array, target: Operand, size: int) -> Plan:
    recv = target.flat()
    return Plan(move, source, _apart(source, send, recv), recv, target.store, size)


def _apart(source: Operand, send: Array, recv: Array) -> Array:
    """The libraries forbid overlapping buffers, so an input that overlaps the output is copied."""
    if isinstance(source, Scalar) or not _overlap(send, recv):
        return send
    with source.on_stream():
        return send.copy()


def _overlap(a: Array, b: Array) -> bool:
    if isinstance(a, np.ndarray):
        return np.may_share_memory(a, b)
    # CuPy's own function takes two views of one torch tensor for separate allocations.
    return bool(a.data.ptr < b.data.ptr + b.nbytes and b.data.ptr < a.data.ptr + a.nbytes)


def ready_mark(like: Operand | None) -> Any:
    """A CUDA event after the work that the caller has queued so far, if its array is on a GPU."""
    return devices.mark(devices.current_stream(like.kind)) if like and like.on_device else None
