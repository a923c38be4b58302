"""A pipeline's step as planned and as measured, with its bubble and activations."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import TYPE_CHECKING, Any

import pandas as pd

from collab.costs import format_seconds
from collab.costs.units import name_ranks
from collab.results import provenance
from collab.results.result import Result
from collab.results.trace import TraceResult
from collab.results.trace.events import SPAN
from collab.results.trace.pipelines import STATED_WAIT, action_spans
from collab.results.trace.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Slots = Iterable[tuple[int, Any, float, float]]  # a rank, an action, its start and its end
TITLES = {
    "gpipe": "GPipe",
    "1f1b": "1F1B",
    "interleaved": "Interleaved 1F1B",
    "zero-bubble": "Zero bubble (ZB-H1)",
}
_ACTION = ["rank", "kind", "microbatch", "chunk"]


class PipelineResult(Result):
    """One row for each action of each `timeline`, which is "planned" or "measured".

    Times are in seconds if there is a measurement, and otherwise in the unit of the plan.
    """

    required_columns = ("timeline", *_ACTION, "start", "end")

    def steps(self) -> pd.DataFrame:
        """How long a step takes, and the share of it for which a rank is idle, on average.

        There is a row for each timeline, and one for the schedule's formula if it has one.
        """
        table = self._actions()
        rows: dict[str, tuple[float, float]] = {}
        for name, part in table.groupby("timeline", sort=False):
            busy = (part["end"] - part["start"]).sum() / part["rank"].nunique()
            if not rows and (idle := self._idle_by_formula(part)) is not None:
                rows["formula"] = busy + idle, busy
            rows[str(name)] = part["end"].max(), busy
        steps = pd.DataFrame.from_dict(rows, orient="index", columns=["duration", "busy"])
        return steps.assign(bubble=(1 - steps["busy"] / steps["duration"]).fillna(0).clip(0))

    def summary(self) -> Table:
        """Each rank's share of idle time, and the most activations that it holds at once."""
        table = self._actions()
        rows = pd.DataFrame(index=pd.Index(sorted(table["rank"].unique()), name="rank"))
        if (held := self._held_by_formula(table)) is not None:
            rows["held_formula"] = held
        for name, part in table.groupby("timeline", sort=False):
            rows[f"held_{name}"] = {rank: _most_held(own) for rank, own in part.groupby("rank")}
        for name, part in table.groupby("timeline", sort=False):
            busy = (part["end"] - part["start"]).groupby(part["rank"]).sum()
            rows[f"idle_{name}"] = 1 - busy / part["end"].max()
        shares = {name: "{:.0%}".format for name in rows if str(name).startswith("idle")}
        key = "held counts activations, each of one micro-batch in one chunk."
        return Table.of(rows, self._finding(), [key, *provenance.describe(self.meta)], shares)

    def plot(self, ax: Axes | None = None, *, footnote: bool = True) -> Axes:  # type: ignore[override]
        """Draw each rank's actions against time, the plan above the measurement."""
        from collab.results.plots.pipeline import draw

        notes = provenance.describe(self.meta) if footnote else []
        return draw(self._actions(), self.steps(), self.summary(), self._heading(), notes, ax)

    def _actions(self) -> pd.DataFrame:
        return self._one_source(self.complete_table(), "schedule")

    def _idle_by_formula(self, actions: pd.DataFrame) -> float | None:
        """For equal stages: F, B and W are a rank's mean times for a micro-batch."""
        p, m, v = self._sizes()
        lengths = actions["end"] - actions["start"]
        whole = lengths.sum() / (actions["rank"].nunique() * m)  # F + B
        if (name := provenance.shared_setting(self.meta, "schedule")) != "zero-bubble":
            return (p - 1) * whole / v if name else None
        # The first stage needs no input gradient, so its W may be its whole backward pass.
        w = lengths[(actions["kind"] == "W") & (actions["rank"] >= min(p - 1, 1))].mean()
        return (p - 1) * (whole - 2 * w) if m >= p and 2 * w <= whole else None

    def _held_by_formula(self, actions: pd.DataFrame) -> list[int] | None:
        (p, m, v), ranks = self._sizes(), sorted(actions["rank"].unique())
        formulas: dict[str, Callable[[int], int]] = {
            "gpipe": lambda r: m,
            "1f1b": lambda r: p - r,
            "interleaved": lambda r: 2 * (p - r - 1) + (v - 1) * p + 1,
            "zero-bubble": lambda r: p,
        }
        formula = formulas.get(provenance.shared_setting(self.meta, "schedule"))
        return [min(formula(rank), m * v) for rank in ranks] if formula else None

    def _sizes(self) -> list[Any]:
        names = ("ranks", "microbatches", "chunks")
        return [provenance.shared_setting(self.meta, name) or 1 for name in names]

    def _finding(self, **options: Any) -> str:
        steps = self.steps()
        time: Any = format_seconds if "measured" in steps.index else "{:.4g}".format
        words = {"measured": "as measured", "planned": "as planned", "formula": "by the formula"}
        rows = [(steps.loc[name], how) for name, how in words.items() if name in steps.index]
        durations = ", ".join(f"{time(row['duration'])} {how}" for row, how in rows)
        bubbles = ", ".join(f"{row['bubble']:.0%} {how}" for row, how in rows)
        return f"A step takes {durations}. Its bubble is {bubbles}."

    def _heading(self) -> str:
        if len(provenance.sources(self.meta)) > 1:
            return super()._heading()
        p, m, v = self._sizes()
        name = TITLES.get(provenance.shared_setting(self.meta, "schedule"), "Your own schedule")
        chunks = f" of {v} chunks" * (v > 1)
        batches = f"{m} micro-batch{'es' * (m != 1)}"
        caveat = provenance.shared_setting(self.meta, "caveat") or ""
        return f"{name}: {provenance.count(p, 'rank')}{chunks}, {batches}{caveat}"


def _most_held(own: pd.DataFrame) -> int:
    """A rank's rows are in the order in which it runs them."""
    is_last_pass = ~own.duplicated(["microbatch", "chunk"], keep="last")
    return int(((own["kind"] == "F").astype(int) - is_last_pass.astype(int)).cumsum().max())


def _table(slots: Slots, timeline: str) -> pd.DataFrame:
    rows = [(timeline, rank, *action, start, end) for rank, action, start, end in slots]
    return pd.DataFrame(rows, columns=list(PipelineResult.required_columns))


def _settings(table: pd.DataFrame, name: str | None, caveat: str) -> dict[str, Any]:
    p, m, v = (int(table[column].max()) + 1 for column in ("rank", "microbatch", "chunk"))
    return {"schedule": name, "ranks": p, "microbatches": m, "chunks": v, "caveat": caveat}


def planned(slots: Slots, name: str | None) -> PipelineResult:
    table = _table(slots, "planned")
    meta = {"settings": _settings(table, name, ""), "notes": ["A plan, not a measurement"]}
    return PipelineResult(table, {"kind": "pipeline", **meta})


def compared(
    trace: TraceResult,
    rows: Sequence[Sequence[Any]],
    ranks: Sequence[int] | None,
    play: Callable[[Callable[[int, Any], float]], Slots],
    name: str | None,
) -> PipelineResult:
    """See `Schedule.compare`. `play` makes the plan, given the length of each rank's actions."""
    if not isinstance(trace, TraceResult):
        raise TypeError(f"compare takes the result of cluster.trace(), not {trace!r:.60}")
    events = trace._one_run()
    spans = action_spans(events)
    ranks = sorted(spans["rank"].unique()) if ranks is None else list(ranks)
    if len(ranks) != len(rows):
        found = f"actions on {name_ranks(ranks)}" if ranks else "no pipeline's actions"
        remedy = "choose those of one pipeline with ranks=" if ranks else "log a step, with spans"
        raise ValueError(
            f"the schedule is for {len(rows)} ranks, and the trace has {found}: {remedy}"
        )
    slots: list[tuple[int, Any, float, float]] = []
    for rank, row in enumerate(rows):
        last = spans[spans["rank"] == ranks[rank]].sort_values("start").tail(len(row))
        if last["label"].tolist() != list(map(str, row)):
            ran = " ".join(last["label"]) or "nothing"
            raise ValueError(
                f"the trace does not end with a whole step of this schedule: rank {ranks[rank]} "
                f"ran {ran:.120}"
            )
        slots += zip([rank] * len(row), row, last["start"], last["end"], strict=True)
    measured = _table(slots, "measured")
    first, end = measured["start"].min(), measured["end"].max()
    measured[["start", "end"]] -= first

    present = [set(row) for row in rows]

    def alike(rank: int, action: Any) -> tuple[Any, ...]:
        return rank, action.kind, action.chunk, action.to("W") in present[rank]

    lengths = defaultdict(list)
    for rank, action, start, stop in slots:
        lengths[alike(rank, action)].append(stop - start)
    typical = {kind: median(times) for kind, times in lengths.items()}
    plan = _table(play(lambda rank, action: typical[alike(rank, action)]), "planned")

    during = events[events["rank"].isin(ranks) & events["start"].between(first, end)]
    caveat = provenance.on_links(filter(None, during["link"])) + trace._predicted()
    (meta,) = provenance.sources(trace.meta).values()
    notes = [*meta.get("notes", ())]
    notes.append("The plan gives each kind of action its median time, and messages none")
    if (during["label"][during["op"] == SPAN] == STATED_WAIT).any():
        caveat += "; compute is a stated wait"
        notes.append("The stages sleep in place of computing, and the messages are real")
    about = {"environment": meta.get("environment", {}), "notes": notes}
    return PipelineResult(
        pd.concat([plan, measured], ignore_index=True),
        {"kind": "pipeline", "settings": _settings(plan, name, caveat), **about},
    )
