"""Modelled step time against link speed: the still picture of the figure with sliders."""

from matplotlib.axes import Axes

from collab.costs import format_seconds
from collab.costs.units import format_gbit
from collab.results import provenance
from collab.results.curves import WORDING, Curve
from collab.results.plots.colours import line_styles, without_needless_marker
from collab.results.plots.frame import Frame, literal, log_ticks


def draw(curves: list[Curve], meta: provenance.Meta, ax: Axes | None, *, footnote: bool) -> Axes:
    """See `StepModelResult.plot`."""
    frame = Frame(ax)
    ax = frame.ax
    styles = line_styles(ax, [str(curve.key["method"]) for curve in curves])
    for curve, style in zip(curves, styles, strict=True):
        line = curve.rows["link_gbit_s"], curve.rows["seconds"]
        ax.plot(*line, label=literal(curve.label), **without_needless_marker(style))
    ax.set(xscale="log", yscale="log", xlabel="Link speed", ylabel="Time of one training step")
    log_ticks(ax.xaxis, format_gbit)
    log_ticks(ax.yaxis, format_seconds)
    counts = {curve.key["world_size"] for curve in curves}
    workload = provenance.shared_setting(meta, "workload")
    title = f"Model: a step of {workload}" if workload else "Model: a training step"
    frame.title(f"{title} on {WORDING['world_size'](*counts)}" if len(counts) == 1 else title)
    frame.legend()
    if footnote:
        frame.footnote(provenance.describe(meta))
    return ax
