"""Results that follow training runs step by step."""

from __future__ import annotations

from math import nan
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from collab.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLOW_UP = 10
_SETTINGS = ("source", "workload", "lr", "world_size", "link")


def loss_ceiling(loss: pd.Series) -> float:
    """The loss above which a run has blown up."""
    finite = loss[np.isfinite(loss)]
    first = float(finite.iloc[0]) if len(finite) else 0.0
    return first + (BLOW_UP - 1) * (abs(first) or 1)


def steps_before_divergence(loss: pd.Series) -> int:
    """How many of a run's rows come before its loss is, for good, not finite or blown up."""
    healthy = np.flatnonzero(np.isfinite(loss) & (loss <= loss_ceiling(loss)))
    return int(healthy[-1]) + 1 if len(healthy) else 0


def has_diverged(loss: pd.Series) -> bool:
    return steps_before_divergence(loss) < len(loss)


class ConvergenceResult(Result):
    """One row for each method, seed and step."""

    required_columns = ("method", "step", "loss")
    column_defaults: ClassVar[dict[str, Any]] = {
        "seed": 0,
        "link": "",
        "accuracy": nan,
        "worker_error_norm": nan,
        "server_error_norm": nan,
        "total_bytes_sent": nan,
        "elapsed_seconds": nan,
    }

    # Tells a live figure that the cell has drawn the result too, and that it can go.
    _plots_drawn: ClassVar[int] = 0

    def summary(self) -> pd.DataFrame:
        """Where each method ended: the median over its seeds, and how many of them diverged.

        A seed that ended in NaN counts as an infinite loss.
        """
        table = self.complete_table().astype({"loss": float}).sort_values("step", kind="stable")
        varied = [name for name in _SETTINGS if name in table and table[name].nunique() > 1]
        keys = ["method", *varied]
        runs = table.groupby([*keys, "seed"], sort=False, dropna=False)
        table["diverged"] = runs["loss"].transform(has_diverged).astype(bool)
        ends = table.loc[runs.tail(1).index].sort_index().fillna({"loss": np.inf})
        medians = ["loss", "accuracy", "total_bytes_sent", "elapsed_seconds"]
        by_method = ends.groupby(keys, sort=False, dropna=False)
        summary = by_method[medians].median().dropna(axis="columns", how="all")
        if "total_bytes_sent" in summary:
            summary["total_bytes_sent"] = summary["total_bytes_sent"].round().astype("Int64")
        return summary.assign(seeds=by_method.size(), diverged=by_method["diverged"].sum())

    def plot(  # type: ignore[override]
        self,
        ax: Axes | None = None,
        *,
        x: str = "step",
        y: str = "loss",
        errors: bool = False,
        footnote: bool = True,
    ) -> Axes:
        """Draw "loss" or "accuracy" against "step", "bytes" or "seconds", and return the Axes.

        `errors=True` adds the norms of the compression errors in a panel beneath.
        """
        from collab.results.plots.convergence import draw
        from collab.results.plots.styles import exporting

        ax = draw(self, ax, x=x, y=y, errors=errors, footnote=footnote)
        if not exporting.get():
            ConvergenceResult._plots_drawn += 1
        return ax

    def _finding(self, **options: Any) -> str:
        from collab.results.plots.convergence import finding

        return finding(self, options.get("x", "step"), options.get("y", "loss"))
