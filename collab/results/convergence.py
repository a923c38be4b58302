"""Results that follow training runs step by step."""

from __future__ import annotations

from math import nan
from typing import TYPE_CHECKING, Any, ClassVar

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
        "worker_error_norm": nan,
        "server_error_norm": nan,
        "total_bytes_sent": nan,
        "elapsed_seconds": nan,
    }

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

        return draw(self, ax, x=x, y=y, errors=errors, footnote=footnote)
