"""Results that hold a kernel's speed against that of copying the bytes it must move."""

from __future__ import annotations

from math import nan
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from collab.costs import format_bytes
from collab.results import provenance
from collab.results.curves import Curve, split
from collab.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ROOF = "copy"


class RooflineResult(Result):
    """One row for each method and array size. The method "copy" is the roof."""

    required_columns = ("method", "bytes", "moved_bytes", "seconds")
    column_defaults: ClassVar[dict[str, Any]] = {"seconds_low": nan, "seconds_high": nan}

    def plot(self, ax: Axes | None = None, *, footnote: bool = True) -> Axes:  # type: ignore[override]
        """Draw the bytes that must move, over the time taken, against the array's size."""
        from collab.results.plots.roofline import draw

        return draw(self.curves(), ROOF, self.share_of_roof(), self.meta, ax, footnote=footnote)

    def curves(self) -> list[Curve]:
        """The rows of each method and source, with their speed in `memory_gb_s`."""
        table = self.complete_table()
        table = table[(table["seconds"] > 0) & (table["bytes"] > 0)]
        if table.empty:
            raise ValueError("no row has a size and a time above zero")
        table = table.assign(memory_gb_s=table["moved_bytes"] / table["seconds"] / 1e9)
        curves = split(table, self.meta, ["method"])
        return [Curve(each.label, each.key, each.rows.sort_values("bytes")) for each in curves]

    def share_of_roof(self) -> pd.Series:
        """Each method's speed over the copies', at the largest size that both were timed at.

        Smaller arrays would not show the memory: they fit in a cache, or are over too soon.
        """
        return pd.Series({label: share for label, _, share in self._shares()}, dtype=float)

    def _shares(self) -> list[tuple[str, Any, float]]:
        def speeds(curve: Curve) -> pd.Series:
            return curve.rows.groupby("bytes")["memory_gb_s"].median()

        curves = self.curves()
        roofs = {c.key.get("source"): speeds(c) for c in curves if c.key["method"] == ROOF}
        shares = []
        for curve in curves:
            roof = roofs.get(curve.key.get("source"))
            if curve.key["method"] != ROOF and roof is not None:
                both = (speeds(curve) / roof).dropna()
                shares += [(curve.label, size, share) for size, share in both.tail(1).items()]
        return shares

    def _finding(self, **options: Any) -> str:
        words = [
            f"{label} reaches {share:.0%} at {format_bytes(size)}"
            for label, size, share in self._shares()
        ]
        return f"Of the speed of plain copies, {provenance.listed(words)}." if words else ""
