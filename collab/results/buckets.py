"""Results that time the backward pass across bucket sizes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from collab.costs import format_bytes, format_seconds
from collab.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class BucketResult(Result):
    """One row for each method and bucket size. `seconds` is backward() with overlap."""

    required_columns = (
        *("method", "bucket_bytes", "buckets", "seconds"),
        *("backward_seconds", "communication_seconds"),
    )
    column_defaults: ClassVar[dict[str, Any]] = {
        "link": "",
        "naive_seconds": math.nan,
        "link_kept_up": True,
    }

    def summary(self) -> pd.DataFrame:
        """The rows, with the name of their `curve` and the share of communication `hidden`.

        That share is the time that overlap saved over the communication's own. It is measured, so
        noise can take it below 0 or above 1.
        """
        table = self.complete_table().dropna(subset=["seconds", "bucket_bytes"])
        if table.empty:
            raise ValueError("this result has no row with a time and a bucket size")
        curve = table["method"].astype(str)
        if table["link"].nunique() > 1:
            curve += ", " + table["link"].replace("", "no emulated link")
        if "source" in table and (table.groupby(curve)["source"].nunique() > 1).any():
            curve += ", " + table["source"].astype(str)
        exposed = table["seconds"] - table["backward_seconds"]
        return table.assign(curve=curve, hidden=1 - exposed / table["communication_seconds"])

    def best(self) -> pd.DataFrame:
        """The fastest bucket size of each curve."""
        table = self.summary()
        fastest = table.loc[table.groupby("curve", sort=False)["seconds"].idxmin()]
        return fastest.set_index("curve")[["bucket_bytes", "buckets", "seconds", "hidden"]]

    def plot(self, ax: Axes | None = None, *, footnote: bool = True) -> Axes:  # type: ignore[override]
        """Draw the time of backward() against the bucket size, with and without overlap."""
        from collab.results.plots.buckets import draw

        return draw(self.summary(), self.meta, ax, footnote=footnote)

    def _finding(self, **options: Any) -> str:
        slowest = self.summary().groupby("curve")["seconds"].max()
        return " ".join(
            f"With {curve}, backward is fastest with a bucket size of "
            f"{format_bytes(row['bucket_bytes'])}: {format_seconds(row['seconds'])}, "
            f"against {format_seconds(slowest[str(curve)])} at the worst size."
            for curve, row in self.best().iterrows()
        )
