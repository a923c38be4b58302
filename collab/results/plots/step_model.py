"""Modelled step time against link speed: the still picture of the figure with sliders."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes

from collab.costs import format_seconds
from collab.costs.units import format_bandwidth
from collab.results import provenance
from collab.results.curves import Curve, Wording, split
from collab.results.plots.colours import line_styles, without_needless_marker
from collab.results.plots.frame import Frame, literal, log_ticks
from collab.results.result import Result

WORDING: Wording = {"method": str, "world_size": lambda n: provenance.count(int(n), "rank")}


def _speed(gbit_s: float) -> str:
    return format_bandwidth(gbit_s * 1e9 / 8, bits=True)


def _curves(result: Result, ranks: Sequence[int] | None) -> list[Curve]:
    counts = result.complete_table()["world_size"]
    chosen = result.where(world_size=[counts.min(), counts.max()] if ranks is None else ranks)
    if absent := set(pd.Series(ranks, dtype=object)) - set(counts):
        raise ValueError(
            f"the model has no {absent.pop()} ranks; it has {counts.unique().tolist()}"
        )
    return split(chosen.table.sort_values("link_gbit_s", kind="stable"), result.meta, WORDING)


def finding(result: Result, ranks: Sequence[int] | None) -> str:
    """Each line's two ends."""
    curves = _curves(result, ranks)
    slowest, fastest = map(_speed, curves[0].rows["link_gbit_s"].iloc[[0, -1]])
    ends = [" to ".join(map(format_seconds, c.rows["seconds"].iloc[[0, -1]])) for c in curves]
    times = [f"{curve.label}: {words}" for curve, words in zip(curves, ends, strict=True)]
    return f"Modelled step time from {slowest} to {fastest}, for {provenance.listed(times)}."


def draw(result: Result, ax: Axes | None, ranks: Sequence[int] | None, *, footnote: bool) -> Axes:
    """See `StepModelResult.plot`."""
    curves = _curves(result, ranks)
    frame = Frame(ax)
    ax = frame.ax
    styles = line_styles(ax, [str(curve.key["method"]) for curve in curves])
    for curve, style in zip(curves, styles, strict=True):
        line = curve.rows["link_gbit_s"], curve.rows["seconds"]
        ax.plot(*line, label=literal(curve.label), **without_needless_marker(style))
    ax.set(xscale="log", yscale="log", xlabel="Link speed", ylabel="Time of one training step")
    log_ticks(ax.xaxis, _speed)
    log_ticks(ax.yaxis, format_seconds)
    counts = {curve.key["world_size"] for curve in curves}
    workload = provenance.shared_setting(result.meta, "workload")
    title = f"Model: a step of {workload}" if workload else "Model: a training step"
    frame.title(f"{title} on {WORDING['world_size'](*counts)}" if len(counts) == 1 else title)
    frame.legend()
    if footnote:
        frame.footnote(provenance.describe(result.meta))
    return ax
