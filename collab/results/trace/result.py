"""The result that `cluster.trace()` returns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from collab.costs import Link, format_bytes
from collab.files import require_replaceable, write_atomically
from collab.results import provenance
from collab.results.result import Result
from collab.results.trace import perfetto, replay, stragglers, summary
from collab.results.trace.events import SPAN, with_moments
from collab.results.trace.tables import Table, distinct_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from collab.costs.network import Network
    from collab.results.trace.plot_timeline import Window

EMPTY = "The trace is empty: call comm.log.start() on the ranks before the calls you want to see."


class TraceResult(Result):
    """One row for each rank's part in a call, and one for each span."""

    required_columns = ("rank", "op", "start", "seconds", "call", "group_size")
    column_defaults: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(
            ("label", "sends", "group", "transport", "link", "caller", "mesh_axis"), ""
        ),
        "queued": 0.0,
        **dict.fromkeys(("waited", "issued", "awaited"), math.nan),
        "bytes": 0,
        "bytes_sent": 0,
        "modelled": False,
        "peer": -1,
    }

    @property
    def seconds(self) -> float:
        """From the start of the first event to the end of the last."""
        table = self._one_run()
        return float(table["end"].max() - table["start"].min())

    def summary(self, by: str | Sequence[str] = ()) -> Table:
        """Count, latency and bandwidths for each operation and size.

        `by` names more columns to keep apart, such as "rank". With "label", spans are listed too.
        """
        if self.table.empty:
            return self._nothing_to_show()
        table, by = self._events(), [by] if isinstance(by, str) else list(by)
        choices = [name for name in self.table if name != "call"]
        if unknown := [name for name in by if name not in choices]:
            raise ValueError(f"cannot summarise by {unknown[0]!r}; the columns are {choices}")
        rows = summary.by_operation(table, by)
        if rows.empty:
            return Table.of(rows, "The trace has spans but no calls.", self._notes())
        key = (
            "Times are means over the ranks. latency_ms is one call's, as a trimmed mean; like "
            "total_ms and the bandwidths it includes waiting for late ranks."
        )
        if "ms_per_rank" in rows:
            key += (
                " The groups of an axis work side by side: count and total_ms cover them all, "
                "and ms_per_rank is what one rank spent."
            )
        calls = provenance.count(int(rows["count"][rows["op"] != SPAN].sum()), "call")
        heading = f"Summary of {calls}" if "rank" not in by else "Summary by rank"
        wording = {"bytes": distinct_bytes(rows["bytes"])}
        return Table.of(rows, heading + self._predicted(), [key, *self._notes()], wording)

    def stragglers(self) -> Table:
        """How late each rank was and how long it waited. `attrs["late_ranks"]` is the verdict."""
        if self.table.empty:
            return self._nothing_to_show(late_ranks=[])
        calls, left_out = stragglers.comparable_calls(events := self._one_run())
        rows = stragglers.by_rank(calls, self._ranks())
        late, finding, has_pipeline = stragglers.verdict(events, calls, self._ranks())
        if calls.empty:
            finding = "No call can be compared between its ranks: start the log on all of them."
        key = (
            "late_ms is time behind the first rank to reach a call; waited_ms, ahead of the last. "
            "times_last counts the long waits, of half the longest or more, that the rank ended."
        )
        table = Table.of(rows, finding, [key, *left_out, *self._notes()])
        table.attrs.update(late_ranks=late, has_pipeline=has_pipeline)
        return table

    def traffic(self) -> Table:
        """Bytes sent from the rank of each row to the rank of each column."""
        if self.table.empty:
            return self._nothing_to_show()
        table = self._one_run()
        matrix = summary.by_pair(table, self._ranks())
        total = format_bytes(matrix.to_numpy().sum())
        notes = [summary.modelled_note(table), *self._notes()]
        return Table.of(matrix, f"{total} sent in all", notes, dict.fromkeys(matrix, format_bytes))

    def plot(  # type: ignore[override]
        self, ax: Axes | None = None, *, window: Window = None, footnote: bool = True
    ) -> Axes:
        """Draw every rank's calls and spans against time, and return the Axes.

        `window` is a span's name, or two times such as `(0.1, 0.2)` or `("100 ms", None)`.
        """
        from collab.results.trace.plot_timeline import draw

        notes = self._notes() if footnote else None
        return draw(self._one_run(), ax, window, self._title_caveats(), notes)

    def plot_traffic(self, ax: Axes | None = None, *, footnote: bool = True) -> Axes:
        """Draw `traffic()` as a grid of coloured cells, and return the Axes."""
        from collab.results.trace.plot_traffic import draw

        modelled = ", with modelled bytes" if self._one_run()["modelled"].any() else ""
        return draw(self.traffic(), ax, modelled + self._title_caveats(), footnote=footnote)

    def replay(self, machine: Network | Link | str, *, speedup: float = 1) -> TraceResult:
        """This trace as predicted for a `Machine`, a preset, or a link such as "10 Gbit/s".

        Each rank computes as recorded, or `speedup` times as fast, and waits where it did.
        """
        network = replay.as_network(machine)
        if not (isinstance(speedup, Real) and 0 < float(speedup) < math.inf):
            raise ValueError(f"speedup must be a number above zero, not {speedup!r}")
        recorded = self._one_run()
        (meta,) = provenance.sources(self.meta).values()
        on_gpu = (meta.get("environment") or {}).get("device", "cpu") != "cpu"
        table, assumed = replay.replay(recorded, network, speedup, on_gpu)
        name = f"a link of {network}" if isinstance(network, Link) else network.name
        compute = "as recorded" if speedup == 1 else f"{speedup:g} times as fast as recorded"
        whom = name if isinstance(network, Link) else network
        notes = [f"A prediction for {whom}, not a measurement; compute is {compute}"]
        notes += [replay.ACCURACY, *([] if isinstance(network, Link) else [network.accuracy])]
        notes += [*assumed, *(f"The recording: {words}" for words in provenance.describe(meta))]
        table = table[[column for column in self.table if column != "source"]]
        return TraceResult(table, {"kind": "trace", "predicted_for": name, "notes": notes})

    def to_perfetto(self, path: str | PathLike[str]) -> Path:
        """Write a Chrome trace, a JSON file that https://ui.perfetto.dev opens."""
        require_replaceable(path, "a Chrome trace", lambda found: "traceEvents" in found)
        return write_atomically(path, perfetto.to_json(self._one_run(), self._notes()))

    def _finding(self, **options: Any) -> str:
        if options.get("view") == "traffic":
            sent: Any = self.traffic().stack()
            if not sent.any():
                return ""
            sender, receiver = sent.idxmax()
            busiest = f"{format_bytes(sent.max())}, from rank {sender} to rank {receiver}"
            pairs = provenance.count(int((sent > 0).sum()), "pair")
            return f"Data went between {pairs} of sender and receiver, and at most {busiest}."
        calls = self._one_run().loc[lambda events: events["op"] != SPAN]
        if calls.empty:
            return "The trace has spans but no calls."
        made = provenance.count(int(calls["call"].nunique()), "call")
        whole = f"The whole trace has {made} on {provenance.count(len(self._ranks()), 'rank')}."
        lateness = self.stragglers()
        return f"{whole} {lateness.finding}" if any(lateness.attrs.values()) else whole

    def _events(self) -> pd.DataFrame:
        if self.table.empty:
            raise ValueError(EMPTY)
        return with_moments(self.complete_table())

    def _one_run(self) -> pd.DataFrame:
        return self._one_source(self._events(), "run")

    def _ranks(self) -> list[int]:
        """All ranks of the run, including those that logged nothing."""
        meta = next(iter(provenance.sources(self.meta).values()))
        size = (meta.get("environment") or {}).get("world_size") or 0
        return sorted({*range(size), *self.table["rank"].unique().tolist()})

    def _notes(self) -> list[str]:
        links = self.table["link"].dropna().unique() if "link" in self.table else ()
        emulated = [f"The link is emulated: {link}." for link in links if link]
        return [*emulated, *provenance.describe(self.meta)]

    def _title_caveats(self) -> str:
        """What a plot has to say even without its footnote."""
        parts = provenance.sources(self.meta).values()
        dropped = any(any(part.get("dropped", ())) for part in parts)
        return self._predicted() + " (oldest events dropped)" * dropped

    def _predicted(self) -> str:
        names = [part.get("predicted_for") for part in provenance.sources(self.meta).values()]
        return f", predicted for {' and '.join(filter(None, names))}" if any(names) else ""

    def _nothing_to_show(self, **attrs: Any) -> Table:
        table = Table.of(pd.DataFrame(), EMPTY, self._notes())
        table.attrs.update(attrs)
        return table

    def _heading(self) -> str:
        if self.table.empty:
            return EMPTY.rstrip(".")
        emulated = "link" in self.table and (self.table["link"].fillna("") != "").any()
        heading = f"Trace of {provenance.count(len(self.table), 'event')}"
        return heading + ", on an emulated link" * bool(emulated) + self._predicted()
