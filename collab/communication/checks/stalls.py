"""Telling a deadlock from a slow rank, without a timeout.

A rank that has waited a moment sends a probe to those it waits for. One that is itself blocked,
and has not made the awaited call, passes it on. A probe that returns proves a cycle
(the edge-chasing method of Chandy, Misra and Haas). The last rank to block always finds it.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any

from collab.communication.call.calls import Call
from collab.communication.checks import wording
from collab.communication.checks.cells import Cell, missing
from collab.communication.checks.wording import Wait
from collab.costs.units import name_ranks

NOTICE_AFTER = 3.0
PROBE, DEADLOCK = "probe", "deadlock"
_OWN_THREADS = "collab-"  # such as the pools for kernels and for NCCL, which are not daemons


class StallWatch:
    def __init__(self, rank: int, send: Callable[[Any, int, Any, Iterable[int]], None]) -> None:
        self._rank = rank
        self._send = send
        self._blocked: Sequence[Call] = ()
        self._passed_on: set[Wait] = set()
        self._since = 0.0

    def stalled(self, calls: Sequence[Call]) -> None:
        if not calls:
            self._blocked, self._since = (), 0.0
            self._passed_on.clear()
            return
        cell: Cell = calls[0].meeting.cell
        self._since = self._since or perf_counter()
        if self._blocked:
            self._blocked = calls
        elif not _another_thread_may_call(cell):
            self._blocked = calls
            self._probe(cell, [])
        if perf_counter() - self._since > NOTICE_AFTER:
            for call in calls:
                self._say_who_is_late(cell, call)

    def _probe(self, cell: Cell, path: list[Wait]) -> None:
        for call in self._blocked:
            if not call.committed:
                wait = Wait(
                    self._rank, call.channel, call.number, call.name, call.describe(), call.where
                )
                self._tell(PROBE, cell, [*path, wait], missing(call))

    def _tell(self, kind: str, cell: Cell, path: list[Wait], ranks: Iterable[int]) -> None:
        self._send(kind, cell.number, [tuple(wait) for wait in path], ranks)

    def on_probe(self, cell: Cell, path: list[Wait]) -> None:
        if not self._blocked or self._blocked[0].meeting.cell is not cell:
            return
        origin, last = path[0], path[-1]
        if cell.has_made(last.channel, last.number):
            return
        if origin.rank != self._rank:
            if origin not in self._passed_on:
                self._passed_on.add(origin)
                self._probe(cell, path)
        elif any(
            (call.channel, call.number) == (origin.channel, origin.number) for call in self._blocked
        ):
            self._tell(DEADLOCK, cell, path, cell.ranks - {self._rank})
            self.on_deadlock(cell, path)

    def on_deadlock(self, cell: Cell, cycle: list[Wait]) -> None:
        in_cycle = any(wait.rank == self._rank for wait in cycle)
        for wait in cycle:
            if in_cycle and cell.counts.get(wait.channel, 0) == wait.number:
                # Skip the call this rank never made, so that code which catches the error can
                # go on in step with the others.
                cell.counts[wait.channel] = wait.number + 1
            elif (meeting := cell.meeting(wait.channel, wait.number)) and not meeting.deadlock:
                meeting.deadlock = wording.deadlock(cycle)

    def _say_who_is_late(self, cell: Cell, call: Call) -> None:
        late = missing(call)
        present = {self._rank, *call.meeting.calls}
        if not (call.checked and late) or self._rank != min(present):
            return
        if (call.where, call.channel) not in cell.notices:
            cell.notices.add((call.where, call.channel))
            print(
                f"Still waiting for {name_ranks(late)}: {name_ranks(present)} in "
                f"{call.describe()} at {call.where}",
                file=sys.stderr,
                flush=True,
            )


def _another_thread_may_call(cell: Cell) -> bool:
    """A thread that this cell started could still make the call that the others wait for."""
    main = threading.main_thread()
    waiting = {threading.current_thread(), *([main] if _on_autograds_thread() else [])}
    return any(
        thread not in waiting
        and not (thread.daemon or thread.name.startswith(_OWN_THREADS))
        and (thread not in cell.older_threads or thread is main)
        for thread in threading.enumerate()
    )


def _on_autograds_thread() -> bool:
    """Autograd runs a GPU's backward pass on a thread of its own, while the caller waits."""
    if "torch" not in sys.modules:
        return False
    from collab.torch_private import backward_id

    foreign = isinstance(threading.current_thread(), threading._DummyThread)
    return foreign and backward_id() != -1
