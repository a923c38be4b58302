"""Sending a cell or a function to the engines, and following it until it ends."""

import signal
import time
from collections.abc import Callable
from typing import Any

from collab.cluster import shipping
from collab.cluster.engine.reports import Report
from collab.cluster.notebook import failures
from collab.cluster.notebook.engines.base import RESTART_HINT, Engines
from collab.cluster.notebook.interrupts import caught_interrupts
from collab.cluster.notebook.outputs import Outputs
from collab.cluster.notebook.stopping import Stop
from collab.costs.units import name_ranks
from collab.errors import RankError

Listener = Callable[[int, Any], None]
_TICK = 0.05
_NOTE_AFTER = 1.5
_IN_STEP = "The engines and their variables are intact."
_APART = (
    "The engines are intact and keep their variables, but the ranks did not stop at the same "
    "call, so they may be a step apart. collab's wrappers and optimizers mend that at their next "
    "step. In a loop of your own, broadcast from rank 0 whatever must be alike before you go on."
)


class Request:
    """Calls `send`, which returns ipyparallel's AsyncResult. `on_post` gets what ranks post."""

    def __init__(self, engines: Engines, send: Callable[[], Any], on_post: Listener) -> None:
        engines.require_ready()
        self._engines, self._on_post, client = engines, on_post, engines.client
        self._stuck_at: dict[int, str] = {}
        self._last_seen_well = time.monotonic()
        with caught_interrupts() as presses:  # a cell must reach all its ranks or none
            self.pending = send()
            self._cell, futures = client.cell, client.futures_of(self.pending)
            self._ids = dict(sorted((client.rank_of[engine], engine) for engine in futures))
            self._futures = {rank: futures[engine] for rank, engine in self._ids.items()}
        if presses:
            raise self.interrupt()

    def follow(
        self,
        live: bool = True,
        groupby: str = "type",
        progress_after: float = -1,
        interrupt_with: int | str = "SIGINT",
        meanwhile: Callable[[], None] | None = None,
    ) -> list[Any]:
        """The ranks' results, with their output shown. Raises one error for all that failed.

        `meanwhile` is work for the notebook itself; an interrupt in it stops the ranks too.
        """
        messages = {rank: future.output_messages for rank, future in self._futures.items()}
        outputs, began = Outputs(messages, live, groupby), time.monotonic()
        try:
            if meanwhile is not None:
                meanwhile()
            while not self.pending.wait(_TICK):
                self._engines.require_alive()
                self._deliver_posts()
                outputs.update(self._note(0 <= progress_after <= time.monotonic() - began))
            self.pending.wait_for_output(1)
            self._deliver_posts()
        except KeyboardInterrupt:
            if interrupt_with not in ("SIGINT", signal.SIGINT):
                self._engines.client.send_signal(interrupt_with, [*self._ids.values()], block=False)
                raise
            raise self.interrupt(outputs.update) from None
        except BaseException:
            if not self._engines.death():  # the fault is here: do not leave the ranks running
                self.interrupt(outputs.update)
            raise
        finally:
            outputs.finish()
        if reports := self._reports():
            raise failures.explain(reports, shipping.namespace())
        return [future.result() for future in self._futures.values()]

    def _running(self) -> list[int]:
        return [rank for rank, future in self._futures.items() if not future.done()]

    def _reports(self) -> list[Report]:
        """The reports of the ranks that have failed so far."""
        found = []
        for rank, future in self._futures.items():
            result = future.result() if future.done() else None
            if isinstance(result, Exception) and "collab" in getattr(result, "engine_info", {}):
                found.append(vars(result)["engine_info"]["collab"])
            elif isinstance(result, Exception):
                self._engines.require_alive()  # the client answers for an engine it has lost
                raise RankError(f"rank {rank} did not run this: {result}", (rank,), result)
        return found

    def _note(self, with_progress: bool) -> str:
        """A line on the ranks that still run, if asked for or if another has failed a while ago."""
        running = self._running()
        causes = [report for report in self._reports() if not report["released"]]
        if not causes:
            self._last_seen_well = time.monotonic()
        overdue = time.monotonic() - self._last_seen_well > _NOTE_AFTER
        if not (running and (with_progress or overdue)):
            return ""
        note = f"Still running: {name_ranks(running)}."
        return f"{failures.headline(causes[0])}\n{note} Interrupt to stop." if causes else note

    def _deliver_posts(self) -> None:
        for rank, future in self._futures.items():
            for key in sorted(key for key in list(future.published) if key.startswith("collab-")):
                self._on_post(rank, shipping.unpack(*future.published.pop(key)))

    def interrupt(self, show: Callable[[str], None] = lambda note: None) -> KeyboardInterrupt:
        """Stop the ranks, and return an error that says where. `show` redraws their output."""
        stop = Stop(self._engines, self._cell, self._ids, self._futures)
        stop.run(show)
        self._stuck_at = {rank: stop.place(rank) for rank in self._running()}
        self._engines.why_stuck = self._why_stuck
        self.pending.wait_for_output(0.2 if self._stuck_at else 1)
        self._engines.require_alive()
        reports = self._reports()
        earlier = [r for r in reports if not r["released"] and r["kind"] != "KeyboardInterrupt"]
        lines = {r["rank"]: r["place"] for r in reports if r["place"] and r not in earlier}
        stuck, sections = self._why_stuck(), []
        if lines:
            sections.append(f"the ranks were interrupted at:\n{failures.per_rank(lines)}")
        elif not stuck:
            sections.append("the ranks were interrupted.")
        if earlier:
            cause = failures.explain(earlier, shipping.namespace())
            sections.append(f"Before the interrupt, {cause}")
        sections.append(stuck or (_IN_STEP if stop.in_step else _APART))
        message = "\n\n".join(sections)
        error = KeyboardInterrupt(message)
        error._render_traceback_ = lambda: f"KeyboardInterrupt: {message}".splitlines()  # type: ignore[attr-defined]
        return error

    def _why_stuck(self) -> str | None:
        """What to tell the user if some rank has not obeyed the interrupt."""
        if not (stuck := [rank for rank in self._running() if rank in self._stuck_at]):
            return None
        return (
            f"The interrupt did not stop {name_ranks(stuck)}:\n"
            f"{failures.per_rank({rank: self._stuck_at[rank] for rank in stuck})}\n"
            "A raw blocking mpi4py call cannot be rescued, nor a loop that catches every "
            "interrupt, and a long computation in compiled code has to finish first. "
            + RESTART_HINT
        )
