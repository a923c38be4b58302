"""The result that `explore_step_time` returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from collab.costs.units import format_gbit, format_seconds
from collab.results import provenance
from collab.results.curves import Curve, split
from collab.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PARTS = ("compute", "codec", "latency", "bytes")


class StepModelResult(Result):
    """One row for each method, rank count and link speed. The first method is the baseline."""

    required_columns = (
        *("method", "world_size", "link_gbit_s", "seconds"),
        *(f"{part}_seconds" for part in PARTS),
    )

    def plot(  # type: ignore[override]
        self, ax: Axes | None = None, *, ranks: Sequence[int] | None = None, footnote: bool = True
    ) -> Axes:
        """Draw step time against link speed for `ranks`, by default the fewest and the most."""
        from collab.results.step_model.plot import draw

        return draw(self._curves(ranks), self.meta, ax, footnote=footnote)

    def _curves(self, ranks: Sequence[int] | None) -> list[Curve]:
        counts = self.complete_table()["world_size"]
        chosen = self.where(world_size=[counts.min(), counts.max()] if ranks is None else ranks)
        if absent := set(pd.Series(ranks, dtype=object)) - set(counts):
            raise ValueError(
                f"the model has no {absent.pop()} ranks; it has {counts.unique().tolist()}"
            )
        table = chosen.table.sort_values("link_gbit_s", kind="stable")
        return split(table, self.meta, ["method", "world_size"])

    def _finding(self, ranks: Sequence[int] | None = None, **_: Any) -> str:
        ends = {curve.label: curve.rows.iloc[[0, -1]] for curve in self._curves(ranks)}
        links = " to ".join(map(format_gbit, next(iter(ends.values()))["link_gbit_s"]))
        times = [
            f"{label}: {' to '.join(map(format_seconds, rows['seconds']))}"
            for label, rows in ends.items()
        ]
        return f"Modelled step time from {links}, for {provenance.listed(times)}."

    def _repr_html_(self) -> str:
        from collab.results.step_model.sliders import to_html

        return to_html(self, PARTS)
