"""What only a call on a GPU's arrays has: a stream, and perhaps a detour through the host."""

from collections.abc import Callable
from typing import Any

from collab.communication.call import transfers
from collab.communication.call.calls import MOVING, Call, Steps, T
from collab.communication.device import Cuda, Device
from collab.communication.device.host import Mark, Stream


def until_reached(device: Device, mark: Mark) -> Steps[None]:
    while not device.is_reached(mark):
        yield MOVING


class OnGpu:
    """A blocking collective is queued on the caller's stream, and returns once it is queued.

    Any other call has a stream of collab's, which follows the caller's and is waited for.
    """

    def __init__(self, call: Call) -> None:
        self._call, plan = call, call.plan
        self._device: Cuda = plan.like.device
        self._library: str = plan.like.kind
        self._own_stream = not call.blocking or plan.row.is_message or plan.row.is_late
        self.stream: Stream = (
            call.group.stream(call.channel)
            if self._own_stream
            else self._device.current_stream(self._library)
        )
        self.marks: Any = None  # around the work, for the log
        self._ready: list[Mark] = []
        self.follow_caller()

    def follow_caller(self) -> None:
        self._ready.append(self._device.mark(self._device.current_stream(self._library)))

    def input_ready(self) -> Steps[None]:
        return until_reached(self._device, self._ready[0])

    def prepare(self) -> Steps[None]:
        return self._on_stream(self._prepare())

    def _prepare(self) -> Steps[None]:
        call, device = self._call, self._device
        for mark in self._ready:
            device.is_reached(mark)  # a GPU that has failed raises here, before the vote
            device.follow(mark, self.stream)
        if call.route.staged:
            yield from self._download()
        elif call.context is not None:
            self.marks = (device.mark(self.stream, timing=True),)
        transfers.prepare(call)
        if call.route.kind == "nccl" and call.move and call.checked:
            call.route.backend.order.join(call)

    def _download(self) -> Steps[None]:
        """Put pinned host memory in the place of the plan's buffers."""
        plan, device = self._call.plan, self._device
        send, recv = self._on_device = plan.send, plan.recv
        plan.send = None if send is None else device.pinned_like(send)
        plan.recv = (
            plan.send if recv is send else None if recv is None else device.pinned_like(recv)
        )
        if send is not None and send.size:
            device.start_download(send, plan.send)
            yield from until_reached(device, device.mark(self.stream))

    def in_order(self, move: Callable[[Call], Steps[None]]) -> Steps[None]:
        call = self._call
        if call.route.kind == "nccl":
            return self._on_stream(call.route.backend.in_order(call, move))
        return self._on_stream(move(call))

    def result(self) -> Steps[Any]:
        return self._on_stream(self._result())

    def _result(self) -> Steps[Any]:
        plan, device, staged = self._call.plan, self._device, self._call.route.staged
        if staged:
            pinned, (plan.send, plan.recv) = plan.recv, self._on_device
            if pinned is not None and pinned.size:
                device.start_upload(pinned, plan.recv)
        result = plan.result()
        last = device.mark(self.stream, timing=True)
        self.marks = self.marks and (*self.marks, last)
        if self._own_stream or staged:  # pinned memory must be idle when it goes back to its pool
            yield from until_reached(device, last)
        return result

    def leave(self) -> None:
        if self._call.route.kind == "nccl":
            self._call.route.backend.order.leave(self._call)

    def _on_stream(self, steps: Steps[T]) -> Steps[T]:
        while True:
            with self._device.on_stream(self.stream):  # each step, as any thread may take the next
                try:
                    wanted = next(steps)
                except StopIteration as stop:
                    return stop.value
            yield wanted
