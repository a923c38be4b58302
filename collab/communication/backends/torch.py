"""torch.distributed: Gloo for host memory and its own NCCL backend for GPUs."""

import threading
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from collab.communication.arrays import as_kind
from collab.communication.backends import host_library_reduces, nccl_reduces
from collab.communication.call.calls import Call, Request
from collab.communication.dtypes import Array
from collab.errors import PeerError

_OPS = {"sum": "SUM", "mean": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}
MESSAGE_TAG, FORWARD_TAG, BACKWARD_TAG, EXCHANGE_TAG = range(4)


def _wait(work: Any) -> None:
    try:
        work.wait()
    except RuntimeError as error:
        raise PeerError(f"torch.distributed lost a rank or timed out: {error}") from error


class _Polled:
    def __init__(self, work: Any) -> None:
        self._work = work

    def Test(self) -> bool:
        if not self._work.is_completed():
            return False
        _wait(self._work)
        return True


class _Awaited:
    """Gloo's sends and receives complete only inside `wait`, so a thread has to sit there."""

    def __init__(self, works: list[Any]) -> None:
        self._error: PeerError | None = None
        self._thread = threading.Thread(target=self._wait, args=(works,), daemon=True)
        self._thread.start()

    def _wait(self, works: list[Any]) -> None:
        try:
            for work in works:
                _wait(work)
        except PeerError as error:
            self._error = error

    def Test(self) -> bool:
        self._thread.join(20e-6)  # that thread needs the GIL to end
        finished = not self._thread.is_alive()
        if finished and self._error is not None:
            raise self._error
        return finished


def _tensor(array: Array, dtype: str | None = None) -> torch.Tensor:
    """Of `dtype`, or else of bytes."""
    if not getattr(array.flags, "writeable", True):
        array = array.copy()  # torch has no read-only tensors
    return as_kind(array if dtype else array.view(np.uint8), "torch", dtype or "uint8")


def _options(kind: Any, call: Call) -> Any:
    options = kind()
    if call.op is not None:
        options.reduceOp = getattr(dist.ReduceOp, _OPS[call.op])
    if call.root is not None:
        options.rootRank = call.root
    return options


class _TorchBackend:
    """Each has a process group of its own, so its calls never pair with the user's or DDP's."""

    votes_carry_payloads = False  # most calls over torch have no vote

    def __init__(self, group: Any) -> None:
        self._group = group
        self._size: int = group.size()

    def _start(self, method: str, call: Call, *args: Any) -> Request | None:
        work = getattr(self._group, method)(*args)
        if not call.may_block:
            return _Polled(work)
        _wait(work)
        return None

    def _rows(self, buffer: Array, dtype: str | None = None) -> list[list[torch.Tensor]]:
        return [] if buffer is None else [list(_tensor(buffer, dtype).view(self._size, -1))]

    def allreduce(self, send: Array, recv: Array, call: Call) -> Request | None:
        if recv is not send:
            recv[...] = send
        options = _options(dist.AllreduceOptions, call)
        return self._start("allreduce", call, [_tensor(recv, call.dtype)], options)

    def reduce(self, send: Array, recv: Array, call: Call) -> Request | None:
        if recv is None:
            recv = send.copy()  # Gloo uses every rank's buffer for partial sums
        elif recv is not send:
            recv[...] = send
        options = _options(dist.ReduceOptions, call)
        return self._start("reduce", call, [_tensor(recv, call.dtype)], options)

    def reduce_scatter(self, send: Array, recv: Array, call: Call) -> Request | None:
        options, pieces = _options(dist.ReduceScatterOptions, call), self._rows(send, call.dtype)
        return self._start("reduce_scatter", call, [_tensor(recv, call.dtype)], pieces, options)

    def broadcast(self, send: Array, recv: Array, call: Call) -> Request | None:
        buffer = _tensor(recv if send is None else send)
        return self._start("broadcast", call, [buffer], _options(dist.BroadcastOptions, call))

    def allgather(self, send: Array, recv: Array, call: Call) -> Request | None:
        return self._start("allgather", call, self._rows(recv), [_tensor(send)])

    def gather(self, send: Array, recv: Array, call: Call) -> Request | None:
        options = _options(dist.GatherOptions, call)
        return self._start("gather", call, self._rows(recv), [_tensor(send)], options)

    def scatter(self, send: Array, recv: Array, call: Call) -> Request | None:
        options = _options(dist.ScatterOptions, call)
        return self._start("scatter", call, [_tensor(recv)], self._rows(send), options)

    def alltoall(self, send: Array, recv: Array, call: Call) -> Request | None:
        options = dist.AllToAllOptions()
        return self._start("alltoall_base", call, _tensor(recv), _tensor(send), [], [], options)


class GlooBackend(_TorchBackend):
    name = "gloo"
    counts_in_32_bits = True

    def __init__(self, store: Any, rank: int, size: int) -> None:
        store = dist.PrefixStore("gloo", store)
        super().__init__(dist.ProcessGroupGloo(store, rank, size, dist.default_pg_timeout))

    @staticmethod
    def reduces(collective: str, dtype: str, op: str) -> bool:
        # Gloo's reduce-scatter is a whole allreduce, and cannot be polled.
        return collective != "reduce_scatter" and host_library_reduces(dtype, op)

    def send(self, send: Array, recv: Array, call: Call) -> Request | None:
        return self.exchange({call.root or 0: send}, {}, call, MESSAGE_TAG)

    def recv(self, send: Array, recv: Array, call: Call) -> Request | None:
        return self.exchange({}, {call.root or 0: recv}, call, MESSAGE_TAG)

    def barrier(self, send: Array, recv: Array, call: Call) -> Request | None:
        return self._start("barrier", call)

    def exchange(
        self,
        sends: dict[int, Array],
        receives: dict[int, Array],
        call: Call,
        tag: int = EXCHANGE_TAG,
    ) -> Request | None:
        tag += 4 * call.tag
        works = [self._group.recv([_tensor(part)], peer, tag) for peer, part in receives.items()]
        works += [self._group.send([_tensor(part)], peer, tag) for peer, part in sends.items()]
        if works and not call.may_block:
            return _Awaited(works)
        for work in works:
            _wait(work)
        return None

    def close(self, abort: bool = False) -> None:
        if not abort:  # destroying it would wait for the unfinished work
            self._group = None


class TorchNcclBackend(_TorchBackend):
    """Collectives only: torch queues both directions between two ranks on one stream."""

    name = "torch-nccl"
    counts_in_32_bits = False

    def __init__(self, store: Any, rank: int, size: int) -> None:
        store, options = dist.PrefixStore("nccl", store), dist.ProcessGroupNCCL.Options()
        super().__init__(dist.ProcessGroupNCCL(store, rank, size, options))

    @staticmethod
    def reduces(collective: str, dtype: str, op: str) -> bool:
        return nccl_reduces(dtype, op) and dtype not in ("uint32", "uint64")

    def exchange(self, sends: dict[int, Array], receives: dict[int, Array], call: Call) -> None:
        nothing = call.plan.like.xp.empty(0, np.uint8)
        inputs, outputs = (
            [_tensor(parts.get(rank, nothing)) for rank in range(self._size)]
            for parts in (sends, receives)
        )
        self._start("alltoall", call, outputs, inputs, dist.AllToAllOptions())

    def _start(self, method: str, call: Call, *args: Any) -> None:
        with call.plan.like.device.on_stream(call.gpu.stream, torch_too=True):
            _wait(getattr(self._group, method)(*args))  # which only orders the streams

    def close(self, abort: bool = False) -> None:
        if self._group is not None:
            (self._group.abort if abort else self._group.shutdown)()
        self._group = None
