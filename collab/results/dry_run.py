"""A step as a dry run predicts it: a trace, with its time, memory and MFU."""

from __future__ import annotations

import math
from html import escape
from statistics import fmean
from typing import TYPE_CHECKING, Any

from collab.costs import format_bytes, format_seconds
from collab.results.trace.events import SPAN
from collab.results.trace.result import TraceResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from collab.results.trace.plot_timeline import Window

STEP = "step"  # the name of its span


class DryRunResult(TraceResult):
    """`table` has all calls of the ranks that were run. The figures are for one step and GPU."""

    @property
    def step_seconds(self) -> float:
        begin, end = self._own("step")
        return float(end - begin)

    @property
    def flops(self) -> float:
        """Of matrix products, convolutions and attention. What is recomputed counts once."""
        return fmean(self._figure("flops"))

    @property
    def mfu(self) -> float:
        """`flops` as a share of what the GPU could do in that time, in the step's main dtype."""
        most = self.step_seconds * max(self._figure("peak_flops"))
        return self.flops / most if most else 0.0

    @property
    def exposed_seconds(self) -> float:
        """How long a GPU waits for communication, and in a pipeline for the other stages."""
        busy = fmean(self._figure("compute_seconds"))
        return 0.0 if math.isclose(self.step_seconds, busy) else max(self.step_seconds - busy, 0.0)

    @property
    def peak_bytes(self) -> int:
        """The most that the tensors of any GPU hold during the step."""
        return int(max(self._figure("peak_bytes")))

    @property
    def bytes_sent(self) -> int:
        """By the GPU that sends most."""
        return int(max(self._figure("bytes_sent")))

    @property
    def fits(self) -> bool:
        return bool(self.peak_bytes <= self._own("gpu_memory"))

    def plot(  # type: ignore[override]
        self, ax: Axes | None = None, *, window: Window = None, footnote: bool = True
    ) -> Axes:
        """Draw the step, or another `window` of the timeline, and return the Axes."""
        table = self.table
        if window is None and self.step_seconds:  # the step's own bar would fill a lane
            window = tuple(self._own("step"))
            table = table[(table["op"] != SPAN) | (table["label"] != STEP)]
        return TraceResult(table, self.meta).plot(ax, window=window, footnote=footnote)

    def _own(self, name: str) -> Any:
        if name not in self.meta:
            raise ValueError("this result joins several dry runs: ask each for its own figures")
        return self.meta[name]

    def _figure(self, name: str) -> list[float]:
        return [rank[name] for rank in self._own("figures")]

    def _finding(self, **options: Any) -> str:
        if options.get("view") == "traffic":
            return super()._finding(**options)
        memory, room = self.peak_bytes, self._own("gpu_memory")
        fit = "" if self.fits else ", so it does not fit"
        words = (
            f"A step is predicted to take {format_seconds(self.step_seconds)}, at an MFU of "
            f"{self.mfu:.0%}. A GPU waits for {format_seconds(self.exposed_seconds)} of that, "
            f"sends {format_bytes(self.bytes_sent)}, and holds up to {memory / 1e9:.3g} GB of its "
            f"{room / 1e9:.3g} GB{fit}."
        )
        if self.fits and (before := max(self._figure("set_up_bytes"))) > room:
            words += f" Before the step it holds {before / 1e9:.3g} GB, which does not fit."
        return words

    def __repr__(self) -> str:
        if "figures" not in self.meta:
            return super().__repr__()
        return "\n".join([self._finding(), *self._notes()])

    def _repr_html_(self) -> str:
        if "figures" not in self.meta:
            return super()._repr_html_()
        finding, notes = escape(self._finding()), escape(" ".join(self._notes()))
        return f'<div class="tex2jax_ignore mathjax_ignore"><b>{finding}</b><p>{notes}</p></div>'
