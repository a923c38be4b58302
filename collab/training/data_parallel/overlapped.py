"""Data parallelism that reduces gradients in buckets while the backward pass is still running."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from collab.communication import Communicator
from collab.communication.device import device_of
from collab.costs.units import parse_bytes
from collab.training import owners
from collab.training.backward import AtEndOfBackward
from collab.training.data_parallel import buckets
from collab.training.data_parallel.lane import WAITING, Lane
from collab.training.data_parallel.reducers import BucketReducers, check_reducer
from collab.training.data_parallel.replica import OUTPUT, Averager, Replica
from collab.training.optimizers import checkpoint

_CPU_BUCKET, _GPU_BUCKET = 4 << 20, 25 << 20
_KIND = "DataParallel"


class DataParallel(Replica):
    """Wraps `module` so that every backward() leaves the mean gradient on all ranks.

    All ranks make it together, and take rank 0's parameters and buffers. `bucket_bytes` is a
    number or such as "1 MiB": by default 4 MiB, or 25 MiB on a GPU. `reducer` is a method's name,
    a compressor or a factory `comm -> Reducer`, and each bucket gets a reducer of its own.
    Dividing by the rank count "before" the sum avoids overflow, and "after" it underflow.
    """

    _averager: "_Overlapped"

    def __init__(
        self,
        module: nn.Module,
        comm: Communicator,
        *,
        bucket_bytes: int | str | None = None,
        reducer: Any = None,
        divide: Literal["before", "after"] = "after",
        seed: int = 0,
    ) -> None:
        if bucket_bytes is None:
            bucket_bytes = _CPU_BUCKET if getattr(comm, "device", "cpu") == "cpu" else _GPU_BUCKET
        capacity = _bucket_size(bucket_bytes)
        if divide not in ("before", "after"):
            raise ValueError(f"divide must be 'before' or 'after', not {divide!r}")
        module = owners.unwrapped(module, comm)
        super().__init__(module, _Overlapped(module, comm, capacity, reducer, divide, seed))

    @property
    def bucket_bytes(self) -> int:
        """All ranks may set this between steps. Compression errors move into the new buckets."""
        return self._averager.capacity

    @bucket_bytes.setter
    def bucket_bytes(self, size: int | str) -> None:
        self._averager.capacity = _bucket_size(size)
        self._averager.reorder(self._averager.order, known=False)

    @property
    def buckets(self) -> list[list[str]]:
        """The names of each bucket's parameters, in the order in which the buckets are sent."""
        averager = self._averager
        return [[averager.names[n] for n in members] for members in averager.layout(averager.order)]

    @property
    def codec_seconds(self) -> float:
        """All the time spent encoding and decoding so far."""
        return self._averager.reducers.codec_seconds

    def error_norms(self) -> tuple[float, float]:
        """The Euclidean norms of this rank's worker and server error, over all buckets."""
        return self._averager.reducers.error_norms()

    def residual(self, param: Tensor) -> Tensor:
        """This rank's errors for `param`. Their mean over the ranks has yet to reach its grad."""
        return self._averager.reducers.residual(param)

    def reducer_state_dict(self) -> dict[str, Any]:
        """This rank's errors and the order of the buckets. It loads with `weights_only=True`."""
        averager = self._averager
        own = {"order": list(averager.order), "order_is_known": averager.order_is_known}
        return averager.reducers.state_dict() | own

    def load_reducer_state_dict(self, state: Mapping[str, Any]) -> None:
        """All ranks call this. The run goes on bit for bit if each loads what it saved."""
        averager = self._averager
        checkpoint.check_header(state, _KIND)
        if len(state["order"]) != len(averager.params):
            raise ValueError(
                f"the checkpoint has {len(state['order'])} parameters and this model has "
                f"{len(averager.params)}: it is from another model"
            )
        averager.reducers.load_state_dict(state)
        averager.reorder(list(state["order"]), state["order_is_known"])


def _bucket_size(size: int | str) -> int:
    try:
        if (parsed := parse_bytes(size)) > 0:
            return parsed
    except (TypeError, ValueError) as error:
        raise type(error)(f"bucket_bytes: {error}") from None
    raise ValueError(f"bucket_bytes must be at least one byte, not {size!r}")


@dataclass(eq=False)
class _Pass:
    """How far one backward pass has come."""

    missing: list[int]  # how many gradients each bucket still waits for
    sent: int = 0
    seen: dict[int, None] = field(default_factory=dict)  # in the order of their appearance
    lacking: list[int] = field(default_factory=list)  # had no gradient on this rank


class _Overlapped(Averager):
    def __init__(
        self,
        module: nn.Module,
        comm: Communicator,
        capacity: int,
        spec: Any,
        divide: str,
        seed: int,
    ) -> None:
        check_reducer(comm, spec, seed, "second")
        super().__init__(module, comm, _KIND, (f"buckets of {capacity} B", f"divide {divide}"))
        self.capacity = capacity
        tables = buckets.sparse_tables(module)
        self._sparse = {n for n, param in enumerate(self.params) if param in tables}
        self._lane = Lane(comm)
        self.reducers = BucketReducers(
            self._lane.comm, spec, seed, _KIND, self.params, divide_first=divide == "before"
        )
        self._pass: _Pass | None = None
        # Until a pass has shown otherwise, the last layer's gradient is taken to come first.
        self.reorder(list(reversed(range(len(self.params)))), known=False)

    def layout(self, order: list[int]) -> list[list[int]]:
        trainable = [number for number in order if self.params[number].requires_grad]
        return buckets.assign(self.params, trainable, self._sparse, self.capacity)

    def reorder(self, order: list[int], known: bool) -> None:
        self.order, self.order_is_known = order, known
        self._made_for, self._layout = self._describe(), self.layout(order)
        self._buckets = buckets.build(self.params, self._layout, self._sparse)
        self._bucket_of = {n: at for at, members in enumerate(self._layout) for n in members}
        self._agreed = False

    def _describe(self) -> list[tuple[Any, ...]]:
        return [(p.requires_grad, p.dtype, p.device, p.stride()) for p in self.params]

    def on_gradient(self, number: int) -> None:
        with self.comm.uninterrupted():
            now = self._pass or self._begin()
            if number == OUTPUT or number not in self._bucket_of:
                return
            at = self._bucket_of[number]
            if at < now.sent:
                raise RuntimeError(
                    f"{self.names[number]} got a second gradient after its first had been sent. "
                    "Pass use_reentrant=False to torch.utils.checkpoint if the model uses it."
                )
            if number not in now.seen:
                now.seen[number] = None
                now.missing[at] -= 1
            # Strictly in order, so that all ranks send the same bucket at the same turn. A single
            # bucket has nothing to overlap with, and is spared the change of thread.
            while len(now.missing) > max(now.sent, 1) and not now.missing[now.sent]:
                self._send_next(now, self._lane.submit)

    def _begin(self) -> _Pass:
        if self._describe() != self._made_for:  # frozen, thawed or converted since
            self.reorder(self.order, known=False)
        now = self._pass = _Pass([len(members) for members in self._layout])
        AtEndOfBackward(partial(self._finish, now), self._abort)
        if not self._agreed:
            self._lane.submit(self._compare_layouts)
        return now

    def _compare_layouts(self) -> None:
        """Unlike buckets of one size would otherwise be added up without a word."""
        layout = [[(n, self._made_for[n]) for n in members] for members in self._layout]
        words = f"{len(self._bucket_of)} trainable, layout {zlib.crc32(repr(layout).encode()):x}"
        self._lane.comm._control.allgather(np.empty(0, np.int32), signature=words)

    @torch.no_grad()
    def _send_next(self, now: _Pass, run: Any) -> None:
        bucket, members = self._buckets[now.sent], self._layout[now.sent]
        now.lacking += [number for number in members if self.params[number].grad is None]
        bucket.collect()
        # If the link has fallen two buckets behind, the lane fills the buffer when it is free
        # again. Waiting for that here would hold up the backward pass for nothing.
        buffer = bucket.buffer
        packed = buffer is None or buffer.user is None or buffer.user.follow()
        if packed:
            bucket.pack()
        job = run(
            partial(_average, bucket, self.reducers, packed), device_of(self.params[members[0]])
        )
        if buffer is not None:
            buffer.user = job
        now.sent += 1

    def _finish(self, now: _Pass) -> None:
        news: list[list[int]] = []
        with self.comm.uninterrupted():
            try:
                with self.comm.log.span(WAITING):
                    while now.sent < len(self._buckets):  # held up by an unused parameter
                        self._send_next(now, self._lane.run_here)
                    self._lane.run_here(lambda: news.extend(self._exchange_news(now)))
            except BaseException:
                self._abort()
                raise
            self._pass = None
            try:
                self._lane.finish()
            except BaseException:
                self.reducers.take_back()
                raise
            self.reducers.commit()
            self._agreed = True
            self._apply(news)
            self.mend_drift(news)

    def _abort(self) -> None:
        with self.lock, self.comm.uninterrupted():
            self._pass = None
            self._lane.abort()
            self.reducers.take_back()

    def _exchange_news(self, now: _Pass) -> list[list[int]]:
        """What each rank lacked, how it was updated, and rank 0's better order: mostly nothing."""
        mine = now.lacking + self.news_of_updates()
        if self.comm.rank == 0 and not self.order_is_known:
            order = [*now.seen, *(number for number in self.order if number not in now.seen)]
            if list(map(set, self.layout(order))) != list(map(set, self._layout)):
                mine += [~number for number in order]  # negative, to tell them apart
        everyones = self._lane.comm._control.allgatherv(np.array(mine, np.int32))
        return [row.tolist() for row in everyones]

    def _apply(self, news: list[list[int]]) -> None:
        for number in set.intersection(*map(set, news)):
            if 0 <= number < len(self.params):  # as in one process: the optimizer leaves it alone
                self.params[number].grad = None
        self.order_is_known = True
        if order := [~number for number in news[0] if number < 0]:
            self.reorder(order, known=True)


def _average(bucket: buckets.Bucket, reducers: BucketReducers, packed: bool) -> None:
    if not packed:
        bucket.pack()
    bucket.average(reducers)
