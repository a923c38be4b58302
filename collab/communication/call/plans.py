"""From a call's arguments to the buffers that it moves. Every argument is checked here, locally."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from collab.communication import arrays
from collab.communication.arrays import Operand, Ragged, Scalar
from collab.communication.device import HOST, Device
from collab.communication.dtypes import Array, check_op
from collab.costs.collectives import NOTHING, ONE, RAGGED, ROWS, Collective


class Plan:
    """One rank's side of a collective, as its row in the table describes it.

    `send` and `recv` are flat, the same array for a call in place, and None where this rank
    gives or gets nothing. Where `recv` depends on the other ranks, this rank has an `offer` for
    them, and `complete` allocates it from theirs. A message can be made `late` in that way.
    """

    __slots__ = (
        *("_lengths", "_otherwise", "_target", "dtype", "like", "n", "offer", "rank", "recv"),
        *("is_late", "root", "row", "send", "shape", "size"),
    )
    send: Array
    recv: Array
    like: Any  # an Operand, which decides the route and the kind of the result
    shape: Any  # this and the dtype are what the ranks must agree on
    dtype: Any
    size: int  # the bytes of the larger buffer, as nccl-tests counts them
    offer: Any
    _target: Operand | None
    _otherwise: Any  # the result, on a rank that gets nothing

    def __init__(
        self,
        row: Collective,
        rank: int,
        n: int,
        x: Any = None,
        out: Any = None,
        op: Any = None,
        root: int | None = None,
        name: str = "x",
        late: bool = False,
    ) -> None:
        self.row = row
        self.is_late = late or row.is_late
        self.rank = rank
        self.n = n
        self.root = root
        self.recv = self.offer = self._target = self._otherwise = None
        gives = gets = True
        if row.is_message:
            gives, gets = row.to_root, row.from_root
        elif root is not None:
            gives, gets = rank == root or row.to_root, rank == root or row.from_root
            gets &= not (row.in_place and row.from_root and gives)  # a broadcast's root has it
        overwrites = row.in_place and gets and out is None

        if row.gives is ONE and (gives or not late):
            like = arrays.readable(x, op, overwrites, name)
        elif row.gives is not NOTHING and gives:
            like = _for_each_rank(row, x, n)
        else:
            self.like = self.send = self.shape = self.dtype = None
            self.size, self.offer = 0, () if self.is_late else None
            return
        if row.reduces:
            check_op(op, like.dtype)
        self.like = like
        self.shape = like.shape
        self.dtype = like.dtype
        flat = like.flat()
        self.send = flat if gives else None
        self.size = flat.nbytes

        if overwrites:
            self._target = like
            self.recv = flat
        elif row.is_ragged:
            self.offer, self.shape = _lengths_of(row, like), ("*", *self._row_shape())
        elif self.is_late:  # only one rank knows the array, so that is offered and not compared
            part = like.shape if row.is_message else like.shape[1:]
            self.offer = (part, like.dtype, like.kind, like.on_device)
            self.shape = self.dtype = None
        else:
            self.size *= n if row.gives is ONE and row.gets is ROWS else 1
            if gets:
                self._receive_into(self._output(out))
            elif row.in_place and not row.is_message:
                self._otherwise = x

    def _output(self, out: Any) -> Operand:
        row, like = self.row, self.like
        part = like.shape[1:] if row.gives == ROWS else like.shape
        shape = (self.n, *part) if row.gets == ROWS else part
        if out is None:
            return arrays.empty(shape, like.dtype, like.kind, like.device)
        target = (arrays.rows if row.gets == ROWS else Operand)(out, True, "out")
        arrays.require_like(target, "out", shape, like)
        return target

    def _receive_into(self, target: Operand) -> None:
        self._target, self.recv = target, target.flat()
        self.keep_apart_from(target, self.recv)

    def keep_apart_from(self, target: Operand, recv: Array) -> None:
        """The libraries forbid overlapping buffers, so an input that overlaps `recv` is copied."""
        like = self.like
        if like.device is not target.device or isinstance(like, Scalar):
            return
        if like.device.overlap(self.send, recv):
            with like.on_stream():
                self.send = self.send.copy()

    def complete(self, offers: Sequence[Any], gpu: Device) -> None:
        """Allocate the result, given every rank's offer."""
        if self.row.is_ragged:
            self._lengths, like = offers, self.like
            length = sum(self._length(sender, self.rank) for sender in range(self.n))
            row_shape = self._row_shape()
            target = arrays.empty((length, *row_shape), like.dtype, like.kind, like.device)
            if self.row.gives == RAGGED:  # the largest on any rank, so that all count alike
                length = max(*map(sum, offers), *map(sum, zip(*offers, strict=True)))
            self.size = length * math.prod(row_shape) * self.send.itemsize
            if self.row.to_root and self.rank != self.root:
                return
        elif self.row.to_root:  # a message's sender
            return
        else:
            shape, dtype, kind, on_device, *_ = offers[self.root or 0]
            if on_device and not gpu.is_gpu:
                raise ValueError("the root's array is on a GPU, and this rank has none")
            self.like = target = arrays.empty(shape, dtype, kind, gpu if on_device else HOST)
            self.size = target.array.nbytes * (1 if self.row.is_message else self.n)
        self._target, self.recv = target, target.flat()

    def is_on_gpu(self) -> bool:
        return self.like is not None and self.like.on_device

    def _row_shape(self) -> tuple[int, ...]:
        return self.like.shape[2:] if self.row.gives == RAGGED else self.like.shape[1:]

    def _length(self, sender: int, receiver: int) -> int:
        lengths = self._lengths[sender]
        return lengths[receiver] if self.row.gives == RAGGED else lengths

    def outgoing(self) -> dict[int, Array]:
        """The part of `send` for each rank that gets one."""
        if self.send is None:
            return {}
        receivers = [self.root or 0] if self.row.to_root else range(self.n)
        parts = self.parts_of(self.send, self.rank)
        return {receiver: parts[receiver] for receiver in receivers}

    def parts_of(self, send: Array, sender: int) -> list[Array]:
        """Any rank's `send`, cut up by receiver."""
        if self.row.gives == ONE:
            return [send] * self.n
        return _cut(send, self._lengths[sender] if self.row.gives == RAGGED else [1] * self.n)

    def incoming(self) -> dict[int, Array]:
        """The part of `recv` that each sender fills; in a reduction, all of them fill all of it."""
        if self.recv is None:
            return {}
        senders = [self.root or 0] if self.row.from_root else range(self.n)
        if self.row.gets == ONE:
            return dict.fromkeys(senders, self.recv)
        ragged = self.row.is_ragged
        lengths = [self._length(sender, self.rank) if ragged else 1 for sender in senders]
        return dict(enumerate(_cut(self.recv, lengths)))

    def result(self) -> Any:
        """What the caller gets, once `recv` has been filled."""
        if self._target is None:
            return self._otherwise
        if not self.row.is_ragged:
            return self._target.store(self.recv)
        ends = accumulate((self._length(sender, self.rank) for sender in range(self.n)), initial=0)
        return [self._target.original[begin:end] for begin, end in pairwise(ends)]


def _cut(flat: Array, shares: Sequence[int]) -> list[Array]:
    """Views of `flat` whose lengths are in proportion to `shares`."""
    unit = flat.size // max(sum(shares), 1)
    return [flat[a * unit : b * unit] for a, b in pairwise(accumulate(shares, initial=0))]


def _for_each_rank(row: Collective, x: Any, n: int) -> Operand:
    is_list = isinstance(x, list | tuple)
    if row.gives == RAGGED and not is_list:
        raise TypeError(f"parts must be a list of one array for each rank, not {type(x).__name__}")
    name, operand = ("parts", Ragged(x, name="parts")) if row.is_ragged else ("x", arrays.rows(x))
    if operand.shape[:1] != (n,):
        found = f"is a list of {len(x)}" if is_list else f"has shape {operand.shape}"
        what = "array" if row.is_ragged else "row"
        raise ValueError(f"{name} needs one {what} for each of the {n} ranks, but it {found}")
    return operand


def _lengths_of(row: Collective, like: Operand) -> Any:
    parts = like.parts if isinstance(like, Ragged) else [like]
    if not all(part.shape for part in parts):
        raise ValueError(
            f"{row.name} needs arrays with a first axis, not a 0-d one: use {row.name[:-1]}"
        )
    lengths = tuple(part.shape[0] for part in parts)
    return lengths if row.gives == RAGGED else lengths[0]
