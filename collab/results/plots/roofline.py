"""Speed against array size, under the roof that the memory sets."""

import pandas as pd
from matplotlib.axes import Axes

from collab.costs.units import format_bandwidth
from collab.results import provenance
from collab.results.curves import Curve
from collab.results.plots.colours import line_styles
from collab.results.plots.frame import Frame, bytes_along_x, literal, log_ticks
from collab.results.provenance import Meta

_WIDEST_JOINED = 16  # between sizes further apart, a line would claim to know the curve


def draw(
    curves: list[Curve],
    roof: str,
    shares: pd.Series,
    meta: Meta,
    ax: Axes | None,
    *,
    footnote: bool,
) -> Axes:
    """See `RooflineResult.plot`. `roof` is the name of the method that only copies."""
    frame = Frame(ax)
    ax = frame.ax
    methods = [str(curve.key["method"]) for curve in curves]
    coloured_as = {roof: "fp32", "1bit prototype": "1bit"}
    styles = line_styles(ax, [coloured_as.get(method, method) for method in methods])
    lone_points = False  # among which a legend's markers would pass for data
    for curve, style in zip(curves, styles, strict=True):
        rows, label = curve.rows, curve.label
        speed, colour = rows["memory_gb_s"], style["color"]
        if curve.key["method"] == roof:
            ax.axhline(speed.iloc[-1], color=colour, linewidth=1, linestyle=(0, (6, 4)))
            label += f": the roof, {format_bandwidth(speed.iloc[-1] * 1e9)}"
        elif label in shares:
            label += f": {shares[label]:.0%} of the roof"
        slow, fast = (rows["moved_bytes"] / rows[f"seconds_{end}"] / 1e9 for end in ("high", "low"))
        if (fast > slow).any():
            ax.fill_between(rows["bytes"], slow, fast, color=colour, alpha=0.18, linewidth=0)
        if (rows["bytes"] / rows["bytes"].shift()).min() > _WIDEST_JOINED or len(rows) == 1:
            style, lone_points = {**style, "linestyle": ""}, True
        ax.plot(rows["bytes"], speed, label=literal(label), markersize=7, **style)

    bytes_along_x(ax)
    ax.set_yscale("log")
    log_ticks(ax.yaxis)
    ax.set(xlabel="Array size (bytes)", ylabel="Bytes that must move, over time (GB/s)")
    frame.title("1-bit allreduce on one rank, against the memory roofline")
    frame.legend(outside=lone_points)
    if footnote:
        notes = [
            "Every method is credited with the bytes of three copies, however many it moves.",
            "The roof and the shares are those at the largest size.",
        ]
        frame.footnote([*provenance.describe(meta), *notes])
    return ax
