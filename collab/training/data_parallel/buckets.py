"""Which gradients travel together, and how they get into a flat buffer and out again."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from collab.torch_private import foreach
from collab.training.data_parallel.sparse import sparse_allreduce


def assign(
    params: Sequence[Tensor], order: Sequence[int], alone: Collection[int], capacity: int
) -> list[list[int]]:
    """Cut the parameters' numbers into buckets, in the order in which those will be full."""
    buckets: list[list[int]] = []
    filling: dict[Any, tuple[list[int], int]] = {}  # for each dtype: its members, and the room left
    for number in order:
        param = params[number]
        if number in alone or param.nbytes >= capacity:
            buckets.append([number])
            continue
        members, room = filling.get(_kind(param), ([], 0))
        if param.nbytes > room:
            members, room = [], capacity
            buckets.append(members)
        members.append(number)
        filling[_kind(param)] = members, room - param.nbytes
    place = {number: at for at, number in enumerate(order)}
    return sorted(buckets, key=lambda members: place[members[-1]])


def sparse_tables(module: nn.Module) -> set[Tensor]:
    """The weights that only embeddings with `sparse=True` use. One dense use makes a sum dense."""
    sparse: set[Tensor] = set()
    dense: set[Tensor] = set()
    for part in module.modules():
        is_sparse = isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse
        (sparse if is_sparse else dense).update(part.parameters(recurse=False))
    return sparse - dense


@dataclass(eq=False)
class Buffer:
    """Flat memory that buckets take turns in."""

    memory: Tensor
    user: Any = None  # the job of the last bucket that was in it


class Bucket:
    """Dense gradients of one dtype. One that is alone needs no buffer, and is reduced in place."""

    def __init__(self, params: list[Tensor], buffer: Buffer | None = None) -> None:
        self.params, self.buffer, self.device = params, buffer, params[0].device
        # Each gradient lies in the order of its parameter's memory, which makes the copies plain.
        self._strides = [torch.empty_like(param, device="meta").stride() for param in params]
        if buffer is not None:
            sizes = [param.numel() for param in params]
            self._flat = buffer.memory[: sum(sizes)]
            pieces = zip(self._flat.split(sizes), params, self._strides, strict=True)
            self._views = [piece.as_strided(param.shape, steps) for piece, param, steps in pieces]
        self._gradients: list[Tensor] = []

    def collect(self) -> None:
        """Take hold of the gradients. One that this rank lacks counts as zero."""
        self._gradients = list(map(_dense_gradient, self.params, self._strides))

    def pack(self) -> None:
        if self.buffer is not None:
            foreach.copy_(self._views, self._gradients)

    def average(self, reducers: Any) -> None:
        gradients, self._gradients = self._gradients, []
        if self.buffer is None:
            reducers.reduce(gradients[0].as_strided((gradients[0].numel(),), (1,)), self.params)
        else:
            reducers.reduce(self._flat, self.params)
            foreach.copy_(gradients, self._views)


class SparseBucket(Bucket):
    """One embedding table, of which only the rows in use are sent, and those exactly."""

    def collect(self) -> None:
        (param,) = self.params
        if param.grad is None:
            rows = torch.empty(0, dtype=torch.int64, device=param.device)
            param.grad = _table(rows, param.new_empty(0, *param.shape[1:]), param)

    def average(self, reducers: Any) -> None:
        (param,) = self.params
        own: Any = param.grad
        rows = own if own.is_sparse else own.to_sparse(1)
        indices, values = sparse_allreduce(
            rows._indices()[0], rows._values(), reducers.comm, "mean"
        )
        mean = _table(indices, values, param)
        param.grad = mean if own.is_sparse else mean.to_dense()


def build(
    params: Sequence[Tensor], layout: list[list[int]], sparse: Collection[int]
) -> list[Bucket]:
    """The buckets of each dtype alternate between two buffers: one fills while one is reduced."""
    shared: dict[Any, list[int]] = {}
    for at, members in enumerate(layout):
        if len(members) > 1:
            shared.setdefault(_kind(params[members[0]]), []).append(at)
    buffers: dict[int, Buffer] = {}
    for (dtype, device), places in shared.items():
        for users in filter(None, (places[0::2], places[1::2])):
            size = max(sum(params[number].numel() for number in layout[at]) for at in users)
            buffers |= dict.fromkeys(users, Buffer(torch.empty(size, dtype=dtype, device=device)))
    return [
        (SparseBucket if members[0] in sparse else Bucket)(
            [params[number] for number in members], buffers.get(at)
        )
        for at, members in enumerate(layout)
    ]


def _kind(param: Tensor) -> tuple[torch.dtype, torch.device]:
    return param.dtype, param.device


def _dense_gradient(param: Tensor, strides: tuple[int, ...]) -> Tensor:
    own = param.grad
    if own is not None and not own.is_sparse:
        steps = zip(own.stride(), strides, param.shape, strict=True)
        if own.stride() == strides or all(a == b or length == 1 for a, b, length in steps):
            return own
    param.grad = torch.zeros_like(param)
    return param.grad if own is None else param.grad.add_(own)


def _table(rows: Tensor, values: Tensor, like: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(
        rows[None], values, like.shape, is_coalesced=True, check_invariants=False
    )
