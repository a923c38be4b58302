"""The stop button: one press interrupts each rank once, and then waits for its clean-up.

The notebook sends each engine's control thread these steps:

    expect   an interrupt is coming, so a peer that leaves a call is not at fault
    stop     raise KeyboardInterrupt at the next call on `comm`, or anywhere if none comes soon
    force    raise it now, wherever the rank is (a second press)
    report   say at which call the rank stopped, or where it is if it takes no signals
"""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from typing import Any

from collab.cluster.notebook.engines.base import Engines
from collab.cluster.notebook.interrupts import caught_interrupts
from collab.costs.units import name_ranks

_TICK = 0.05
_TIME_TO_ANSWER = 1.5
_ASK_EVERY = 0.5
# On a busy machine, a rank that does not answer or stop may only be slow.
_PATIENCE = 6.0
_NOTE_AFTER = 3.0


class Stop:
    """Stopping one cell. `ids` and `futures` are each rank's engine and reply."""

    def __init__(
        self, engines: Engines, cell: int, ids: Mapping[int, int], futures: Mapping[int, Any]
    ) -> None:
        self._engines, self._cell, self._ids, self._futures = engines, cell, ids, futures
        self._asked: dict[int, tuple[float, Any]] = {}
        self._answers: dict[int, dict[str, Any]] = {}
        self.in_step = False  # whether all the ranks stopped at the same call

    def run(self, show: Callable[[str], None]) -> None:
        """Returns when the ranks have stopped, take no signals, or ignore a second press too."""
        with caught_interrupts() as presses:
            self._tell("expect")
            self._tell("stop")
            began, give_up_at = time.monotonic(), None
            while (running := self._running()) and not self._engines.death():
                if presses:
                    presses.clear()
                    self._tell("force")
                    give_up_at = give_up_at or time.monotonic() + _PATIENCE
                unresponsive = [rank for rank in running if self._is_unresponsive(rank)]
                if unresponsive == running or (give_up_at and time.monotonic() > give_up_at):
                    return
                if time.monotonic() - began < _NOTE_AFTER or give_up_at:
                    show("")
                else:
                    show(
                        f"Interrupted. Waiting for {name_ranks(running)} to clean up; "
                        "interrupt again to cut that short."
                    )
                wait(self._futures.values(), _TICK)
            calls = {answer.get("stopped_at") for answer in self._tell("report")}
            self.in_step = len(self._ids) == 1 or (len(calls) == 1 and None not in calls)

    def place(self, rank: int) -> str:
        """Where a rank is that has not stopped."""
        answer = self._answers.get(rank)
        if answer and not answer["unresponsive"]:
            return "it goes on regardless"
        return (answer and answer["place"]) or "place unknown"

    def _running(self) -> list[int]:
        return [rank for rank, future in self._futures.items() if not future.done()]

    def _send(self, rank: int, step: str) -> Any:
        return self._engines.client.interrupt(self._cell, self._ids[rank], step)

    def _tell(self, step: str) -> list[dict[str, Any]]:
        """Send a step to all ranks. Returns their answers, empty where none came in time."""
        if self._engines.death():
            return []
        replies = [self._send(rank, step) for rank in self._ids]
        wait(replies, _TIME_TO_ANSWER)
        return [reply.result()["content"] if reply.done() else {} for reply in replies]

    def _is_unresponsive(self, rank: int) -> bool:
        """Whether it is in compiled code, which takes no signal and may hold the GIL."""
        when, reply = self._asked.get(rank, (0.0, None))
        if reply is not None and not reply.done():
            if silent := time.monotonic() - when > _PATIENCE:
                self._answers.pop(rank, None)
            return silent
        if reply is not None:
            self._answers[rank] = reply.result()["content"]
        if time.monotonic() - when > _ASK_EVERY:
            self._asked[rank] = time.monotonic(), self._send(rank, "report")
        return bool(self._answers.get(rank, {}).get("unresponsive"))
