"""The result that `cluster.trace()` returns."""

from __future__ import annotations

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from collab.costs import format_bytes
from collab.files import write_atomically
from collab.results import provenance
from collab.results.result import Result
from collab.results.trace import perfetto, stragglers, summary
from collab.results.trace.events import SPAN, with_moments
from collab.results.trace.tables import Table, distinct_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from collab.results.plots.timeline import Window

EMPTY = "The trace is empty: call comm.log.start() on the ranks before the calls you want to see."


class TraceResult(Result):
    """One row for each rank's part in a call, and one for each span."""

    required_columns = ("rank", "op", "start", "seconds", "call", "group_size")
    column_defaults: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(("label", "sends", "group", "transport", "link", "caller"), ""),
        "queued": 0.0,
        "waited": float("nan"),
        "bytes": 0,
        "bytes_sent": 0,
        "modelled": False,
        "peer": -1,
    }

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
        calls = provenance.count(int(rows["count"][rows["op"] != SPAN].sum()), "call")
        heading = f"Summary of {calls}" if "rank" not in by else "Summary by rank"
        wording = {"bytes": distinct_bytes(rows["bytes"])}
        return Table.of(rows, heading, [key, *self._notes()], wording)

    def stragglers(self) -> Table:
        """How late each rank was and how long it waited. `attrs["late_ranks"]` is the verdict."""
        if self.table.empty:
            return self._nothing_to_show(late_ranks=[])
        calls, left_out = stragglers.comparable_calls(self._one_run())
        rows = stragglers.by_rank(calls, self._ranks())
        late = stragglers.late_ranks(rows)
        finding = stragglers.finding(rows, late)
        if calls.empty:
            finding = "No call can be compared between its ranks: start the log on all of them."
        key = "late_ms is time behind the first rank to reach a call; waited_ms, ahead of the last."
        table = Table.of(rows, finding, [key, *left_out, *self._notes()])
        table.attrs["late_ranks"] = late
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
        from collab.results.plots.timeline import draw

        notes = self._notes() if footnote else None
        return draw(self._one_run(), ax, window, self._title_caveats(), notes)

    def plot_traffic(self, ax: Axes | None = None, *, footnote: bool = True) -> Axes:
        """Draw `traffic()` as a grid of coloured cells, and return the Axes."""
        from collab.results.plots.traffic import draw

        modelled = ", with modelled bytes" if self._one_run()["modelled"].any() else ""
        return draw(self.traffic(), ax, modelled + self._title_caveats(), footnote=footnote)

    def to_perfetto(self, path: str | PathLike[str]) -> Path:
        """Write a Chrome trace, a JSON file that https://ui.perfetto.dev opens."""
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
        return f"{whole} {lateness.finding}" if lateness.attrs["late_ranks"] else whole

    def _events(self) -> pd.DataFrame:
        if self.table.empty:
            raise ValueError(EMPTY)
        return with_moments(self.complete_table())

    def _one_run(self) -> pd.DataFrame:
        table = self._events()
        if "source" in table and len(names := table["source"].unique()) > 1:
            raise ValueError(
                f"this view shows one run, and the trace has {len(names)}: "
                f"choose one, as in trace.where(source={names[0]!r})"
            )
        return table

    def _ranks(self) -> list[int]:
        """Those that logged nothing too."""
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
        return " (oldest events dropped)" * any(any(part.get("dropped", ())) for part in parts)

    def _nothing_to_show(self, **attrs: Any) -> Table:
        table = Table.of(pd.DataFrame(), EMPTY, self._notes())
        table.attrs.update(attrs)
        return table

    def _heading(self) -> str:
        if self.table.empty:
            return EMPTY.rstrip(".")
        emulated = "link" in self.table and (self.table["link"].fillna("") != "").any()
        heading = f"Trace of {provenance.count(len(self.table), 'event')}"
        return f"{heading}, on an emulated link" if emulated else heading
