"""Calls from a thread that shares its core with the backward pass.

A blocking call spins and yields. Beside a busy thread every yield gives away a whole time slice,
and a transfer of one millisecond takes twenty. A thread that sleeps is woken promptly instead.
"""

import threading
from time import perf_counter, sleep
from typing import Any

from collab.communication import source_lines
from collab.communication.call.calls import MOVING, WAITING, Call
from collab.communication.call.options import Options
from collab.communication.call.progress import Task, give_up, outcome, progress
from collab.communication.communicator import Communicator
from collab.communication.interrupts import shield

_SHORTEST_NAP, _LONGEST_NAP, _PACING_NAP = 100e-6, 300e-6, 10e-3


class PoliteCommunicator(Communicator):
    """The blocking calls of `thread` are polled between naps, unless `core_is_free`."""

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm._group)
        self.thread: threading.Thread | None = None
        self.core_is_free = False
        self.where = ""  # for messages, since that thread has no line of the user's
        self._leader = threading.get_ident()

    def work_for_this_thread(self) -> None:
        """From now on, `thread` makes its calls with this one's line and options."""
        self.where, self._leader = source_lines.where(), threading.get_ident()

    def _options(self) -> Options:
        blocks, thread = self._shared.blocks, threading.get_ident()
        return blocks.by_thread.get(thread) or blocks.of(self._leader)

    def _submit(self, call: Call, async_op: bool) -> Any:
        if async_op or threading.current_thread() is not self.thread:
            return super()._submit(call, async_op)
        # On a GPU, a blocking call is only queued on the stream. On the host it is avoided even
        # when the core is free: it adds in another order, and bits must not depend on timing.
        on_device = call.plan.is_on_gpu()
        call.where, call.blocking = self.where, on_device
        task = progress.submit(call, wait=False)
        while not (on_device or self.core_is_free or shield.pending):
            wanted = progress.step()
            if task.finished:
                return outcome([task])
            sleep(_nap(wanted, call.started))
        progress.wait([task])
        return outcome([task])

    def calls(self) -> list[Task]:
        """Those that are under way."""
        return progress.tasks_of(self._group.channel)

    def withdraw(self, reason: BaseException) -> None:
        """Give up the calls that the other ranks have not joined."""
        give_up(self.calls(), reason)


def _nap(wanted: float, started: float) -> float:
    now = perf_counter()
    if wanted in (MOVING, WAITING):
        return min(max((now - started) / 2, _SHORTEST_NAP), _LONGEST_NAP)
    return min(max(wanted - now, 0.0), _PACING_NAP)
