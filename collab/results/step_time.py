"""Results that split a training step's time into compute, codec and wire."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from collab.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class StepTimeResult(Result):
    """One row for each method and link. The first method is the baseline."""

    required_columns = (
        *("method", "link_gbit_s", "compute_seconds", "codec_seconds"),
        *("wire_seconds", "wire_bytes"),
    )
    column_defaults: ClassVar[dict[str, Any]] = {"link_kept_up": True}

    def break_even(self) -> pd.Series:
        """For each method, the link speed in Gbit/s below which it is faster than the baseline.

        That is where the bytes it saves take as long as its extra codec time, latency aside. It
        is 0 for a method that saves no bytes, and infinite for one that costs no extra time.
        """
        table = self.complete_table()
        if table.duplicated(["method", "link_gbit_s"]).any():
            raise ValueError(
                "a method is here twice on one link: choose one with .where(source=...), or give "
                "the methods labels of their own"
            )
        typical = table.groupby("method", sort=False)[["wire_bytes", "codec_seconds"]].median()
        baseline = typical.iloc[0]
        speeds = {}
        for method, own in typical.iloc[1:].iterrows():
            saved = baseline["wire_bytes"] - own["wire_bytes"]
            extra = own["codec_seconds"] - baseline["codec_seconds"]
            speeds[method] = 0.0 if saved <= 0 else math.inf if extra <= 0 else saved * 8e-9 / extra
        return pd.Series(speeds, dtype=float, name="break_even_gbit_s")

    def plot(self, ax: Axes | None = None, *, footnote: bool = True) -> Axes:  # type: ignore[override]
        """Draw each method's step as a stacked bar at each link speed, and mark the break-even."""
        from collab.results.plots.step_time import draw

        return draw(self, ax, footnote=footnote)

    def _finding(self, **options: Any) -> str:
        from collab.results.plots.step_time import finding

        return finding(self)
