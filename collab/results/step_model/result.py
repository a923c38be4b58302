"""The result that `explore_step_time` returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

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
        from collab.results.plots.step_model import draw

        return draw(self, ax, ranks, footnote=footnote)

    def _finding(self, **options: Any) -> str:
        from collab.results.plots.step_model import finding

        return finding(self, options.get("ranks"))

    def _repr_html_(self) -> str:
        from collab.results.step_model.sliders import to_html

        return to_html(self)
