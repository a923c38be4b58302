"""The figure that is drawn again and again, in one output, while the ranks train."""

from __future__ import annotations

import io
import time
from collections.abc import Callable
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display

import collab

_LEAST_PAUSE = 1.5
_SHARE_OF_TIME = 0.05  # drawing takes a core from the ranks
_MOST_POINTS = 300  # of one run in a figure that is about to be drawn again


def notebook() -> Any:
    """The IPython shell, if it can show pictures."""
    shell = get_ipython()
    return shell if hasattr(shell, "kernel") else None


def after_cell(function: Callable[[Any], None]) -> None:
    """Call `function` with the running cell's outcome, when that cell ends."""

    def once(outcome: Any) -> None:
        notebook().events.unregister("post_run_cell", once)
        function(outcome)

    notebook().events.register("post_run_cell", once)


class LiveFigure:
    """One output in the running cell. `result(most_points)` gives what there is to draw."""

    def __init__(self, result: Callable[[int | None], collab.Result], **options: Any) -> None:
        self._result, self._options = result, options
        self._handle: Any = None
        self._due = time.monotonic() + _LEAST_PAUSE

    def refresh(self) -> None:
        if time.monotonic() >= self._due:
            began = time.process_time()
            self._draw(self._result(_MOST_POINTS), footnote=False)
            pause = (time.process_time() - began) / _SHARE_OF_TIME
            self._due = time.monotonic() + min(max(pause, _LEAST_PAUSE), 10)

    def finish(self) -> None:
        self._draw(self._result(None), footnote=True)

    def finish_with_cell(self) -> None:
        """Leave the finished figure, unless the rest of the cell plots the result itself."""
        from collab.results.convergence import ConvergenceResult

        plots_so_far = ConvergenceResult._plots_drawn

        def at_end(_: Any) -> None:
            if ConvergenceResult._plots_drawn == plots_so_far:
                self.finish()
            elif self._handle is not None:
                self._handle.update({"text/plain": ""}, raw=True)

        after_cell(at_end)

    def _draw(self, result: collab.Result, footnote: bool) -> None:
        from matplotlib.figure import Figure

        from collab.results.plots.convergence import draw

        options: dict[str, Any] = {"x": "step", "y": "loss", "errors": False} | self._options
        table = result.complete_table()
        if options["y"] not in table or table[options["y"]].isna().all():
            options["y"] = "loss"  # until the first reading of that metric
        # Not pyplot's, or the notebook would show it a second time when the cell ends.
        figure = Figure((9, 7 if options["errors"] else 5.6), layout="constrained")
        draw(table, result.meta, figure.add_subplot(), footnote=footnote, **options)
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=100)
        bundle = {"image/png": picture.getvalue(), "text/plain": "<Figure: training so far>"}
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)
