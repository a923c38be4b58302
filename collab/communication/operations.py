"""The life of one call: agree, move the data, wait for the link, and keep the books."""

from collections.abc import Hashable
from math import nan
from time import perf_counter
from typing import Any

from collab.communication import devices, places, traffic, transfers
from collab.communication.calls import MOVING, WAITING, Call, Steps, plain
from collab.communication.dtypes import Array, array_module
from collab.communication.groups import Group, Route
from collab.communication.interrupts import shield
from collab.communication.log import Event
from collab.communication.plans import LatePlan, Plan, ready_mark
from collab.communication.progress import progress

_REDUCTIONS = ("allreduce", "reduce", "reduce_scatter")


class Operation:
    """Made on the caller's thread, so that it sees the caller's line, stream and options."""

    def __init__(
        self,
        group: Group,
        name: str,
        plan: Plan | LatePlan,
        blocking: bool,
        op: str | None = None,
        root: int | None = None,
        peer: int | None = None,
        details: Hashable = None,
    ) -> None:
        family, like = group.family, plan.like
        options = family.options
        group.require_usable()
        self._group, self._other = group, root if peer is None else peer
        self._late = plan if isinstance(plan, LatePlan) else None
        self._plan: Plan = plan  # type: ignore[assignment]  # a late one is built before its use
        self._route: Route = group.route(like, options, peer is not None)
        self._pair: tuple[int, int] | None = None
        if peer is None:
            channel, peers = group.channel, group.peers
        else:
            self._pair = (group.rank, peer) if name == "send" else (peer, group.rank)
            channel = (*group.channel, *(group.members[rank] for rank in self._pair))
            peers = () if peer == group.rank else (group.members[peer],)

        shape: Any = like.shape if like else None
        dtype, path = like.dtype if like else None, self._route.kind
        if name == "scatter":
            shape, dtype, path = None, None, options.transport  # only the root knows them
        elif name == "allgatherv":
            shape = ("*", *shape[1:])
        op, details = op and str(op), None if details is None else plain(details)
        signature = (name if peer is None else "message", shape, dtype, op, root, path, details)
        checked = bool((options.check and not options.lockstep) or options.pacer or self._late)
        call = self.call = Call(
            name, signature, group.name, channel, peers, places.where(), options, blocking, checked,
            perf_counter(), self._late.offer if self._late else None,
        )  # fmt: skip
        if options.lockstep and not checked:
            call.committed, call.may_block = True, blocking

        self._context = family.log.context() if name in family.log.ops else None
        self._begun = call.started if blocking and not progress.outstanding else 0.0
        self._gpu_marks: Any = None
        self._stream: Any = None
        self._ready: list[Any] = []
        if like is not None and like.on_device:
            if blocking and peer is None and not self._late:
                self._stream = devices.current_stream(like.kind)
            if self._stream is None or options.pacer:
                self._ready.append(ready_mark(like))

    def steps(self) -> Steps[Any]:
        call, pacer = self.call, self.call.options.pacer
        if pacer and self._ready:
            # The link's time must not run out while the GPU is still computing the input.
            yield from _until_done(self._ready[0])
            self._begun = 0.0
        self._begun = self._begun or perf_counter()
        if call.checked:
            prepare = self._prepare if pacer or self._late else None
            yield from self._group.matcher.agree(call, prepare)
        plan = self._plan
        if plan.like is not None and plan.like.on_device:
            result = yield from self._on_gpu()
        elif call.committed:
            yield from plan.move(self._route.transport, plan.send, plan.recv, call)
            result = plan.finish(plan.recv)
        else:
            result = yield from self._guarded()
        if pacer:
            pacer.observe(call.arrival - call.matched, perf_counter() - call.matched, plan.size)
        while perf_counter() < call.arrival and call.give_up is None and not shield.pending:
            yield call.arrival
        self._account()
        return result

    def _prepare(self) -> float:
        call, group = self.call, self._group
        if self._late:
            self._plan = self._late.build([call.offers[rank] for rank in group.members])
            self._route = group.route(self._plan.like, call.options, False)
            if mark := ready_mark(self._plan.like):
                self._ready.append(mark)
        if call.options.pacer is None:
            return 0.0
        ranks = (group.family.rank, *call.peers)
        return call.options.pacer.book(call.name, ranks, self._traffic(), call.matched)

    def _guarded(self) -> Steps[Any]:
        """Move the data; unless all ranks are committed, so that it can be given up half-way."""
        call, plan = self.call, self._plan
        if call.committed:
            yield from self._move(plan.recv)
            return plan.finish(plan.recv)
        # An abandoned transfer can still write later, so it never gets the caller's memory.
        scratch = None if plan.recv is None else array_module(plan.recv).empty_like(plan.recv)
        steps = self._move(scratch)
        try:
            for _ in steps:
                self._group.matcher.check(call)
                yield WAITING
        except BaseException:
            self._group.abandon(steps)
            raise
        if scratch is not None:
            plan.recv[...] = scratch
        return plan.finish(plan.recv)

    def _move(self, recv: Array) -> Steps[None]:
        call, plan, (transport, _, _, staged) = self.call, self._plan, self._route
        if staged:
            yield from self._through_host(recv)
            return
        if call.peers or self._pair is None:
            yield from self._group.connect(transport, self._pair)
        yield from plan.move(transport, plan.send, recv, call)
        if self._stream is not None and not call.committed:
            yield from _until_done(devices.mark())

    def _through_host(self, recv: Array) -> Steps[None]:
        send = self._plan.send
        host_send = None if send is None else devices.pinned_like(send)
        host_recv = (
            host_send if recv is send else None if recv is None else devices.pinned_like(recv)
        )
        if send is not None and send.size:
            send.get(out=host_send, blocking=False)
            yield from _until_done(devices.mark())
        yield from self._plan.move(self._route.transport, host_send, host_recv, self.call)
        if recv is not None and recv.size:
            recv.set(host_recv)
            yield from _until_done(devices.mark())  # the pinned memory goes back to its pool

    def _on_gpu(self) -> Steps[Any]:
        """A blocking collective is queued on the caller's stream; the rest use one of their own."""
        own_stream = self._stream is None
        stream = self._stream = self._stream or self._group.stream(self.call.channel)
        gpu = self._group.gpu()
        with gpu:
            for mark in self._ready:
                stream.wait_event(mark)
            first = devices.mark(stream, timing=True) if self._context else None
        steps = self._guarded()
        while True:
            with gpu, devices.on_stream(stream):  # for each step, as any thread may take the next
                try:
                    hint = next(steps)
                except StopIteration as stop:
                    result = stop.value
                    last = devices.mark(stream, timing=True) if own_stream or first else None
                    break
            yield hint
        if first:
            self._gpu_marks = (first, last)
        if own_stream:
            yield from _until_done(last)
        return result

    def _by_hand(self) -> bool:
        call, transport = self.call, self._route.transport
        return call.name in _REDUCTIONS and not transfers.library_op(
            transport, call.name, call.dtype, call.op
        )

    def _traffic(self) -> traffic.Traffic:
        plan, group = self._plan, self._group
        pieces = plan.pieces
        if self._by_hand():
            pieces = (-(-plan.send.size // group.size) * plan.send.itemsize,)
        return traffic.of_call(
            self.call.name, group.rank, group.size, self._other, plan.size, pieces
        )

    def _account(self) -> None:
        call, group, moved = self.call, self._group, self._traffic()
        group.family.bytes_sent += moved.sent
        if self._context is None:
            return
        event = Event(
            op=call.name,
            label=self._context[0],
            start=call.started,
            seconds=perf_counter() - call.started,
            queued=self._begun - call.started,
            waited=call.matched - self._begun if call.checked else nan,
            bytes=self._plan.size,
            bytes_sent=moved.sent,
            sends=tuple((group.members[rank], count) for rank, count in moved.sends),
            modelled=self._pair is None and bool(self._plan.size) and not self._by_hand(),
            peer=None if self._pair is None or self._other is None else group.members[self._other],
            group=group.name,
            group_size=group.size,
            call=".".join(map(str, (call.cell, *call.channel, call.number))),
            transport=self._route.label,
            link=str(call.options.pacer.link) if call.options.pacer else "",
            caller=self._context[1],
        )
        group.family.log.record(event, self._gpu_marks, speaks=group.rank == 0 or bool(self._pair))


def _until_done(mark: Any) -> Steps[None]:
    while not mark.done:
        yield MOVING
