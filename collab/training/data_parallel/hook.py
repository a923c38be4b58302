"""Any reducer as a communication hook of PyTorch's DistributedDataParallel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from collab.communication import Communicator
from collab.communication.device import Device, device_of
from collab.torch_private import after_backward
from collab.training.backward import (
    AtEndOfBackward,
    in_backward,
    keep_backward_on_this_thread,
)
from collab.training.data_parallel.lane import WAITING, Lane
from collab.training.data_parallel.reducers import BucketReducers, Layout, check_reducer

_Pending = list[tuple["torch.futures.Future[Tensor]", Tensor]]


def ddp_hook(
    comm: Communicator, reducer: Any, *, seed: int = 0
) -> tuple["HookState", Callable[..., Any]]:
    """The arguments for `DistributedDataParallel.register_comm_hook`. All ranks call this.

    `reducer` is a method's name, a compressor or a factory `comm -> Reducer`, and each bucket
    gets a reducer of its own. `comm` must have the ranks of DDP's process group.
    """
    return HookState(comm, reducer, seed), _reduce_bucket


class HookState(BucketReducers):
    """The reducers of one model's buckets, which run beside the backward pass."""

    def __init__(self, comm: Communicator, spec: Any, seed: int) -> None:
        check_reducer(comm, spec, seed, "first")
        keep_backward_on_this_thread()
        self._lane = Lane(comm)
        super().__init__(self._lane.comm, spec, seed, "ddp_hook")
        self._pending: _Pending | None = None

    def _send(self, bucket: dist.GradBucket) -> "torch.futures.Future[Tensor]":
        flat = bucket.buffer()
        done = _future_for(flat)
        if bucket.index() == 0:
            self._abort(self._pending)
        if self._pending is None:
            self._pending = []
            if in_backward():  # not so for a rank that has run out of data inside DDP's `join`
                # A nested backward pass may end first, so only the last bucket means success.
                AtEndOfBackward(lambda: None, partial(self._abort, self._pending))
        self._pending.append((done, flat))
        work = partial(self._reduce_dense, flat, bucket.parameters())
        if bucket.is_last():
            self._finish(work, device_of(flat))
        else:
            self._lane.submit(work, device_of(flat))
        return done

    def _finish(self, last: Callable[[], None], device: Device) -> None:
        pending, self._pending = self._pending or [], None
        try:
            with self.comm.log.span(WAITING):
                self._lane.run_here(last, device)
            self._lane.finish()
        except BaseException:
            self.take_back()
            raise
        else:
            self.commit()
        finally:
            for done, flat in pending:
                done.set_result(flat)

    def _abort(self, pending: _Pending | None) -> None:
        if pending is not None and pending is self._pending:
            with self.comm.uninterrupted():
                self._pending = None
                self._lane.abort()
                self.take_back()

    def _reduce_dense(self, flat: Tensor, params: list[Tensor]) -> None:
        if flat.layout != torch.strided:
            raise TypeError("ddp_hook needs dense gradients: build embeddings with sparse=False")
        self.reduce(flat, params)

    def _reduce_layout(self, flat: Tensor, layout: Layout) -> None:
        """A new DDP starts with one large bucket, and only then finds the saved ones again."""
        parts = [] if layout in self._buckets else self._overlapping(layout)
        covered = sorted(key for part in parts for key in part) == sorted(layout)
        if not (covered and all(self._buckets[part].restored for part in parts)):
            return super()._reduce_layout(flat, layout)
        pieces = self._cut(flat, layout)
        for part in parts:
            joined = torch.cat([pieces[key] for key in part])
            self._call(self._buckets[part], joined)
            for key, mean in self._cut(joined, part).items():
                pieces[key].copy_(mean)


# DDP insists on this name for the bucket, and on these annotations.
def _reduce_bucket(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    done = None
    try:
        with state.comm.uninterrupted():
            done = state._send(bucket)
    except BaseException as fault:
        if not in_backward():
            raise
        _raise_after_backward(fault)
    if done is None:
        flat = bucket.buffer()
        done = _future_for(flat)
        done.set_result(flat)
    return done


def _future_for(flat: Tensor) -> "torch.futures.Future[Tensor]":
    return torch.futures.Future(devices=None if flat.is_cpu else [flat.device])


def _raise_after_backward(fault: BaseException) -> None:
    """An exception from a hook would leave DDP half-way through its buckets, and unusable."""

    def throw() -> None:
        raise fault

    # DDP has yet to queue its own last callback. Queueing twice puts this one behind it.
    after_backward(lambda: after_backward(throw))
