"""A torch process group whose every method is a call of a `Communicator`.

The methods have torch's names and arguments: lists of tensors, and an object of options.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from collab.communication.communicator import Communicator
from collab.communication.torch_backend.work import Part, ReceiveFromAny, Work

NAME = "collab"
_OPS = {"SUM": "sum", "AVG": "mean", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
Tensors = Sequence[Tensor]
_TorchsGroup: Any = dist.ProcessGroup  # its stubs have overloads that torch never calls on us


class ProcessGroup(_TorchsGroup):
    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm.rank, comm.size)
        self.comm = comm
        self._name = self._description = ""
        self._coalescing: list[Part] | None = None

    # Reductions

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._work(tensors, *(self._allreduce(tensor, opts) for tensor in tensors))

    allreduce_coalesced = allreduce

    def _allreduce(self, tensor: Tensor, opts: Any) -> Part:
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, opts)
        x = _plain(tensor).squeeze()
        if bitwise := _BITWISE.get(_name_of_op(opts)):
            started = self.comm.allgather(x, async_op=_is_async(opts), signature=bitwise.__name__)
            return started, lambda rows: x.copy_(functools.reduce(bitwise, rows))
        return self.comm.allreduce(x, _op(opts), async_op=_is_async(opts)), None

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> Part:
        if _op(opts) != "sum":
            raise ValueError("sparse tensors can only be summed")
        mine = tensor.detach().coalesce()
        indices = torch.cat(self.comm.allgatherv(mine.indices().T)).T
        values = torch.cat(self.comm.allgatherv(mine.values()))
        total = torch.sparse_coo_tensor(indices, values, mine.shape, check_invariants=True)
        with torch.no_grad():
            return tensor.copy_(total.coalesce()), None

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        x = _only(tensors).squeeze()
        started = self.comm.reduce(x, opts.rootRank, _op(opts), async_op=_is_async(opts))
        return self._work(tensors, (started, None))

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        out, (rows,) = _only(outputs), inputs
        rows = self._one_for_each_rank(rows)
        if len({row.numel() for row in rows}) == 1:
            return self._work(outputs, self._reduce_scatter(out, torch.stack(rows), opts))
        parts: list[Part] = []
        for root, row in enumerate(rows):  # of unequal sizes, each row is a reduction of its own
            started = self.comm.reduce(row.clone(), root, _op(opts), async_op=_is_async(opts))
            parts.append((started, _into(out) if root == self.comm.rank else None))
        return self._work(outputs, *parts)

    def reduce_scatter_single(self, output: Tensor, x: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [x], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        pairs = zip(map(_plain, outputs), map(_plain, inputs), strict=True)
        return self._work(outputs, *(self._reduce_scatter(out, x, opts) for out, x in pairs))

    def _reduce_scatter(self, out: Tensor, x: Tensor, opts: Any) -> Part:
        rows = self._rows(x, "input", out, "output")
        flat, store = _flat(out)
        return self.comm.reduce_scatter(rows, _op(opts), out=flat, async_op=_is_async(opts)), store

    # Gathering and scattering

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        flat, store = _flat(_only(tensors))
        started = self.comm.broadcast(flat, opts.rootRank, async_op=_is_async(opts))
        return self._work(tensors, (started, store))

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        x, (rows,) = _only(inputs).reshape(-1), outputs
        targets = self._one_for_each_rank(rows)
        is_even = all(target.numel() == x.numel() for target in targets)
        gather = self.comm.allgather if is_even else self.comm.allgatherv
        return self._work(rows, (gather(x, async_op=_is_async(opts)), _into_each(targets)))

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        pairs = zip(zip(*outputs, strict=True), inputs, strict=True)
        works = [self.allgather([rows], [x], opts) for rows, x in pairs]
        return Work(outputs, *(part for work in works for part in work.parts))

    def all_gather_single(self, output: Tensor, x: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [x], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        parts: list[Part] = []
        for out, x in zip(map(_plain, outputs), map(_plain, inputs), strict=True):
            flat, store = _flat(out)
            rows = self._rows(flat, "output", x, "input")
            started = self.comm.allgather(x.reshape(-1), out=rows, async_op=_is_async(opts))
            parts.append((started, store))
        return self._work(outputs, *parts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        rows = outputs[0] if self.comm.rank == opts.rootRank else None
        store = None if rows is None else _into_each(self._one_for_each_rank(rows))
        x = _only(inputs).reshape(-1)
        started = self.comm.gather(x, opts.rootRank, async_op=_is_async(opts))
        return self._work(rows or [], (started, store))

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        rows = self._one_for_each_rank(inputs[0]) if self.comm.rank == opts.rootRank else None
        started = self.comm.scatter(rows, opts.rootRank, async_op=_is_async(opts))
        return self._work(outputs, (started, _into(_only(outputs))))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        store = _into_each(self._one_for_each_rank(outputs))
        parts = [part.reshape(-1) for part in self._one_for_each_rank(inputs)]
        return self._work(outputs, (self.comm.alltoallv(parts, async_op=_is_async(opts)), store))

    def all_to_all_single(
        self, output: Tensor, x: Tensor, gets: list[int], gives: list[int], opts: Any = None
    ) -> Work:
        out, x = _plain(output), _plain(x)
        sent, received = self._split(x, gives, "input"), self._split(out, gets, "output")
        if gives or gets:
            work = self.alltoall(received, sent, opts)
            work.tensors = [output]
            return work
        flat, store = _flat(out)
        rows, into = (t.reshape(len(sent), t.numel() // len(sent)) for t in (x, flat))
        started = self.comm.alltoall(rows, out=into, async_op=_is_async(opts))
        return self._work([output], (started, store))

    def barrier(self, opts: Any = None) -> Work:
        self.comm._shared.device.synchronize()  # as torch's barrier over NCCL does
        return self._work([], (self.comm.barrier(async_op=_is_async(opts)), None))

    # The names of these before torch 2.13.
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # Messages

    def send(self, tensors: Tensors, dest: int, tag: int = 0) -> Work:
        started = self.comm.send(_only(tensors).reshape(-1), dest, tag=tag, async_op=True)
        return self._work(tensors, (started, None))

    def recv(self, tensors: Tensors, source: int, tag: int = 0) -> Work:
        flat, store = _flat(_only(tensors))
        return self._work(tensors, (self.comm.recv(flat, source, tag=tag, async_op=True), store))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> ReceiveFromAny:
        def receive() -> int:
            source = self.comm._next_sender(tag)
            self.recv(tensors, source, tag).wait()
            return source

        return ReceiveFromAny(receive)

    # What torch asks of any group

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        """The log calls a group by this, so an axis of a device mesh goes by its name."""
        self._description = description
        if self.comm._group.name != "world" and description != "undefined":
            self.comm._group.name = description.removeprefix("mesh_")
            self.comm._group.axis = self.comm._group.name * description.startswith("mesh_")

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind in {"cpu", torch.device(self.comm.device).type}]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalescing = []

    def _end_coalescing(self, device: torch.device) -> Work:
        parts, self._coalescing = self._coalescing or [], None
        return Work([], *parts)

    # Helpers

    def _work(self, tensors: Tensors, *parts: Part) -> Work:
        if self._coalescing is not None:
            self._coalescing += parts
        return Work(list(tensors), *parts)

    def _one_for_each_rank(self, tensors: Tensors) -> list[Tensor]:
        if len(tensors) != self.comm.size:
            raise ValueError(
                f"the list needs a tensor for each of the {self.comm.size} ranks, "
                f"but it has {len(tensors)}"
            )
        return [_plain(tensor) for tensor in tensors]

    def _rows(self, whole: Tensor, whole_is: str, part: Tensor, part_is: str) -> Tensor:
        n = self.comm.size
        if whole.numel() != n * part.numel():
            raise ValueError(
                f"the {whole_is} must be {n} times the {part_is} of {part.numel()} elements, "
                f"one for each rank, but it has {whole.numel()}"
            )
        return whole.reshape(n, part.numel())

    def _split(self, tensor: Tensor, sizes: list[int], name: str) -> Tensors:
        n, length = self.comm.size, math.prod(tensor.shape[:1])
        sizes = sizes or [length // n] * n
        if len(sizes) != n or sum(sizes) != length:
            raise ValueError(
                f"the {length} rows of the {name} cannot be split among {n} ranks as {sizes}"
            )
        return torch.atleast_1d(tensor).split(sizes)


def _plain(tensor: Tensor) -> Tensor:
    """The same memory. Writes to it go unnoticed by autograd, which FSDP relies on."""
    if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
        tensor = tensor.trigger_wait()
    return tensor.data


def _only(tensors: Tensors) -> Tensor:
    (tensor,) = tensors
    return _plain(tensor)


def _flat(target: Tensor) -> Part:
    """A flat tensor to receive into, and how to get its values to `target` if it is a copy."""
    return target.reshape(-1), None if target.is_contiguous() else _into(target)


def _into(target: Tensor, sender: int | None = None) -> Any:
    def store(received: Tensor) -> None:
        if (received.numel(), received.dtype) != (target.numel(), target.dtype):
            source = "" if sender is None else f" from rank {sender}"
            raise ValueError(
                f"{received.numel()} elements of {received.dtype} have arrived{source}, but the "
                f"output for them has {target.numel()} of {target.dtype}"
            )
        target.copy_(received.reshape(target.shape))

    return store


def _into_each(targets: Tensors) -> Any:
    stores = [_into(target, sender) for sender, target in enumerate(targets)]
    return lambda rows: [store(row) for store, row in zip(stores, rows, strict=True)]


def _name_of_op(opts: Any) -> str:
    op = getattr(opts, "reduceOp", opts)
    return "SUM" if op is None else getattr(op, "op", op).name


def _op(opts: Any) -> str:
    if (name := _name_of_op(opts)) not in _OPS:
        raise ValueError(f"this collective reduces by {', '.join(_OPS)}, and not by {name}")
    return _OPS[name]


def _is_async(opts: Any) -> bool:
    return bool(getattr(opts, "asyncOp", True))
