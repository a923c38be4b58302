"""Results that follow training runs step by step."""

from __future__ import annotations

from math import nan
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from collab.results import outcomes
from collab.results.printing import Printed
from collab.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class ConvergenceResult(Result):
    """One row for each method, seed and step."""

    required_columns = ("method", "step", "loss")
    column_defaults: ClassVar[dict[str, Any]] = {
        "seed": 0,
        "link": "",
        "accuracy": nan,
        "held_out_loss": nan,
        "worker_error_norm": nan,
        "server_error_norm": nan,
        "total_bytes_sent": nan,
        "elapsed_seconds": nan,
    }

    # Tells a live figure that the cell has drawn the result too, and that it can go.
    _plots_drawn: ClassVar[int] = 0

    def summary(
        self, target: float | None = None, *, y: str = "loss", spread: str = "range"
    ) -> pd.DataFrame:
        """Where each method ended, over its seeds, and how many of them diverged.

        Each figure is a median, and a metric has its `_min` and `_max`. With `spread="std"` they
        are a mean and its `_std`. A seed that ended in NaN counts as an infinite loss.

        `target` adds the steps, bytes and seconds until the first reading of `y` that is as good,
        which are infinite for a seed that never got there, and how many seeds `reached` it.
        """
        return outcomes.summary(self.complete_table(), target, y, spread)

    def _printed_table(self, **options: Any) -> Printed:
        return outcomes.printed(self.summary(**options), **options)

    def plot(  # type: ignore[override]
        self,
        ax: Axes | None = None,
        *,
        x: str = "step",
        y: str = "loss",
        target: float | None = None,
        errors: bool = False,
        footnote: bool = True,
    ) -> Axes:
        """Draw `y` against "step", "bytes" or "seconds", and return the Axes.

        `y` is "loss", "held_out_loss", "accuracy" or a recorded metric, and `target` marks a value.
        `errors=True` adds the norms of the compression errors in a panel beneath.
        """
        from collab.results.plots.convergence import draw
        from collab.results.plots.styles import exporting

        table = self.complete_table()
        ax = draw(table, self.meta, ax, x=x, y=y, target=target, errors=errors, footnote=footnote)
        if not exporting.get():
            ConvergenceResult._plots_drawn += 1
        return ax

    def _finding(self, x: str = "step", y: str = "loss", **_: Any) -> str:
        from collab.results.plots.convergence import finding

        return finding(self.complete_table(), self.meta, x, y)
