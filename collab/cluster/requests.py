"""One request to the engines, followed from the notebook until it has ended one way or another."""

import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any

from collab.cluster import reports, shipping
from collab.cluster.engines import Engines
from collab.cluster.interrupts import deferred_interrupts
from collab.cluster.outputs import Outputs
from collab.costs.units import name_ranks
from collab.errors import ClusterLost, RankError

RESTART_HINT = "cluster.restart() starts new engines; the variables on the ranks are lost."
Listener = Callable[[int, Any], None]
_TICK = 0.05
_TIME_TO_STOP = 1.5
_ATTEMPTS = 4


class Request:
    def __init__(self, engines: Engines, pending: Any) -> None:
        self._engines, self._client = engines, engines.client
        self.pending = pending  # ipyparallel's AsyncResult
        self._cell = self._client.cell
        ids = [pending._targets] if isinstance(pending._targets, int) else pending._targets
        self._ids = {self._client.rank_of[engine]: engine for engine in ids}
        self._futures = dict(sorted(zip(self._ids, pending._children, strict=True)))
        self._captured = {rank: future.output.metadata for rank, future in self._futures.items()}
        self._places: dict[int, Any] = {}
        self._last_seen_well = time.monotonic()

    def follow(
        self,
        listeners: Sequence[Listener] = (),
        live: bool = True,
        groupby: str = "type",
        progress_after: float = -1,
        interrupt_with: int | str = "SIGINT",
    ) -> list[Any]:
        """The ranks' results, with their output shown. Raises one error for all that failed."""
        outputs, began = Outputs(self._captured, live, groupby), time.monotonic()
        try:
            while not self.pending.wait(_TICK):
                if death := self._engines.death():
                    raise ClusterLost(f"{death}\n\n{RESTART_HINT}")
                self._deliver(listeners)
                outputs.update(self._note(0 <= progress_after <= time.monotonic() - began))
            self.pending.wait_for_output(1)
            self._deliver(listeners)
        except KeyboardInterrupt:
            if interrupt_with not in ("SIGINT", signal.SIGINT):
                self._client.send_signal(interrupt_with, list(self._ids.values()), block=False)
                raise
            raise self.interrupt() from None
        except BaseException:
            if not self._engines.death():  # the fault is here: do not leave the ranks running
                self.interrupt()
            raise
        finally:
            outputs.finish()
        if failures := self._failures():
            raise reports.explain(failures, shipping.namespace())
        return [future.result() for future in self._futures.values()]

    def running(self) -> list[int]:
        return [rank for rank, future in self._futures.items() if not future.done()]

    def _failures(self) -> list[reports.Report]:
        found = []
        for rank, future in self._futures.items():
            result = future.result() if future.done() else None
            if isinstance(result, Exception) and "collab" in getattr(result, "engine_info", {}):
                found.append(vars(result)["engine_info"]["collab"])
            elif isinstance(result, Exception):
                if death := self._engines.death():  # the client answers for an engine it has lost
                    raise ClusterLost(f"{death}\n\n{RESTART_HINT}")
                raise RankError(f"rank {rank} did not run this: {result}", (rank,), result)
        return found

    def _note(self, with_progress: bool) -> str:
        running = self.running()
        causes = [report for report in self._failures() if not report["released"]]
        if not causes:
            self._last_seen_well = time.monotonic()
        if not running or not (
            with_progress or time.monotonic() - self._last_seen_well > _TIME_TO_STOP
        ):
            return ""
        note = f"Still running: {name_ranks(running)}."
        return f"{reports.headline(causes[0])}\n{note} Interrupt to stop." if causes else note

    def _deliver(self, listeners: Sequence[Listener]) -> None:
        for rank, captured in self._captured.items():
            for key in sorted(key for key in list(captured["data"]) if key.startswith("collab-")):
                item = shipping.unpack(*captured["data"].pop(key))
                for listener in list(listeners):
                    listener(rank, item)

    def interrupt(self) -> KeyboardInterrupt:
        """Stop the ranks, and describe where they were."""
        with deferred_interrupts():
            self._stop_ranks()
        self.pending.wait_for_output(0.2)
        if death := self._engines.death():
            raise ClusterLost(f"{death}\n\n{RESTART_HINT}")
        failures = self._failures()
        earlier = [r for r in failures if not r["released"] and r["kind"] != "KeyboardInterrupt"]
        places = {r["rank"]: r["place"] for r in failures if r["place"] and r not in earlier}
        stuck, sections = self.stuck(), []
        if places:
            sections.append(f"the ranks were interrupted at:\n{reports.per_rank(places)}")
        elif not stuck:
            sections.append("the ranks were interrupted.")
        if earlier:
            cause = reports.explain(earlier, shipping.namespace())
            sections.append(f"Before the interrupt, {cause}")
        sections.append(stuck or "The engines and their variables are intact.")
        message = "\n\n".join(sections)
        error = KeyboardInterrupt(message)
        error._render_traceback_ = lambda: f"KeyboardInterrupt: {message}".splitlines()  # type: ignore[attr-defined]
        return error

    def _stop_ranks(self) -> None:
        """Ask until all have stopped or are deaf. On a busy machine, a rank may only be slow."""
        for _ in range(_ATTEMPTS):
            replies = {
                rank: self._client.interrupt(self._cell, self._ids[rank]) for rank in self.running()
            }
            wait(replies.values(), _TIME_TO_STOP)
            answers = {r: reply.result()["content"] for r, reply in replies.items() if reply.done()}
            for rank in replies:
                place = answers.get(rank, {}).get("place")
                self._places[rank] = self._places.get(rank) or place
            if all(answers.get(rank, {}).get("deaf") for rank in self.running()):
                break
            if self.pending.wait(_TIME_TO_STOP) or self._engines.death():
                break
        self._places = {rank: self._places.get(rank) or "place unknown" for rank in self.running()}

    def stuck(self) -> str | None:
        """What to tell the user if some rank has not obeyed the interrupt."""
        if not (stuck := [rank for rank in self.running() if rank in self._places]):
            return None
        return (
            f"The interrupt did not stop {name_ranks(stuck)}:\n"
            f"{reports.per_rank({rank: self._places[rank] for rank in stuck})}\n"
            "A raw blocking mpi4py call cannot be rescued, and a long computation in compiled code "
            f"has to finish first. {RESTART_HINT}"
        )
