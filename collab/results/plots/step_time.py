"""A training step's time as stacked bars across link speeds."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator
from matplotlib.transforms import offset_copy

from collab.costs.units import format_gbit
from collab.results import provenance
from collab.results.plots.colours import GREY, line_styles
from collab.results.plots.frame import Frame, literal
from collab.results.plots.styles import in_print
from collab.results.provenance import Meta

_GROUP_WIDTH = 0.8  # of the least distance between two links
_COMPUTE = "#d5d5d5"


def _looks(part: str, colour: str) -> dict[str, Any]:
    looks: dict[str, dict[str, Any]] = {
        "compute": {"facecolor": _COMPUTE, "edgecolor": "#b0b0b0"},
        "codec": {"facecolor": to_rgba(colour, 0.15), "edgecolor": colour, "hatch": "////"},
        "wire": {"facecolor": colour, "edgecolor": colour},
        "wire, modelled": {"facecolor": "none", "edgecolor": colour},
    }
    return looks[part] | {"linewidth": 1.2}


def _draw_bars(
    frame: Frame, rows: pd.DataFrame, edges: tuple[float, float], style: dict[str, Any], many: bool
) -> None:
    """`edges` are the bars' sides, as multiples of the link's speed on the logarithmic axis."""
    colour = style["color"]
    speed, kept_up = rows["link_gbit_s"].to_numpy(), rows["link_kept_up"].to_numpy()
    parts = {
        "compute": rows["compute_seconds"].to_numpy(),
        "codec": rows["codec_seconds"].to_numpy(),
        "wire": np.where(kept_up, rows["wire_seconds"], 0),
        "wire, modelled": np.where(kept_up, 0, rows["wire_bytes"] * 8e-9 / speed),
    }
    left, right = speed * edges[0], speed * edges[1]
    top = np.zeros(len(rows))
    for part, seconds in parts.items():
        if (some := seconds > 0).any():
            place = (left[some], 1e3 * seconds[some], (right - left)[some], top[some])
            frame.ax.bar(*place, align="edge", gid=part, **_looks(part, colour))
        top += 1e3 * seconds
    middle = np.sqrt(left * right)
    if in_print():  # a marker on each bar names its method without colour
        above = offset_copy(frame.ax.transData, frame.ax.figure.figure, y=4.5, units="points")
        frame.ax.scatter(middle, top, 14, colour, marker=style["marker"], transform=above)
    for x, total in zip(middle, top, strict=True):
        frame.ax.annotate(
            f"{total:,.0f}" if total >= 10 else f"{total:.2g}",
            (x, total),
            (0, 9 if in_print() else 2),
            rotation=90 * many,
            textcoords="offset points",
            ha="center",
            va="bottom",
            fontsize=frame.size - 4,
        )


def _mark_break_even(frame: Frame, speed: float, style: dict[str, Any]) -> None:
    colour = style["color"]
    earlier = [np.asarray(line.get_xdata())[0] for line in frame.ax.get_lines()]
    marked = {"linewidth": 0.6, "marker": style["marker"], "markevery": [1], "markersize": 4}
    look: dict[str, Any] = marked | {"ymax": 0.97} if in_print() else {}
    frame.ax.axvline(speed, color=colour, linestyle="--", zorder=0.8, **look)
    if any(1 / 1.4 < speed / other < 1.4 for other in earlier):
        return  # the two labels would lie on each other
    frame.ax.annotate(
        "break-even",
        (speed, 0.99),
        (-3, 0),
        xycoords=frame.ax.get_xaxis_transform(),
        textcoords="offset points",
        rotation=90,
        ha="right",
        va="top",
        color=colour,
        fontsize=frame.size - 3,
    )


def draw(
    table: pd.DataFrame,
    meta: Meta,
    break_even: pd.Series,
    verdicts: dict[Any, str],
    doubts: list[str],
    ax: Axes | None,
    *,
    footnote: bool,
) -> Axes:
    """See `StepTimeResult.plot`."""
    methods, speeds = list(table["method"].unique()), np.unique(table["link_gbit_s"])
    spacing = np.diff(np.log(speeds)).min(initial=np.log(10))
    edges = np.exp(np.linspace(-0.5, 0.5, len(methods) + 1) * _GROUP_WIDTH * spacing)

    frame = Frame(ax)
    ax = frame.ax
    ax.set_xscale("log")
    styles = line_styles(ax, [str(method) for method in methods])
    low, high = speeds[0] * np.exp(-0.55 * spacing), speeds[-1] * np.exp(0.55 * spacing)
    keys: list[Any] = []
    many = len(table) > 20  # bars, whose figures then stand upright
    for index, (method, style) in enumerate(zip(methods, styles, strict=True)):
        sides = edges[index] * 1.01, edges[index + 1] / 1.01
        _draw_bars(frame, table[table["method"] == method], sides, style, many)
        label = f"{method}: {verdicts[method]}" if index else str(method)
        key = {"color": style["color"], "label": literal(label)}
        marked = Line2D([], [], linestyle="", marker=style["marker"], markersize=5, **key)
        keys.append(marked if in_print() else Patch(**key))
        if index and low / 3 < break_even[method] < high * 3:
            _mark_break_even(frame, break_even[method], style)
            low, high = min(low, break_even[method] / 1.3), max(high, break_even[method] * 1.3)

    modelled = not table["link_kept_up"].all()
    parts = ["wire, modelled"] * modelled + ["wire", "codec", "compute"]
    keys += [Patch(label=part, **_looks(part, GREY)) for part in parts]
    ax.set_xlim(low, high)
    ax.set_ylim(0, ax.get_ylim()[1] * (1.12 if many or in_print() else 1.04))
    ax.set_xticks(speeds, [format_gbit(speed) for speed in speeds])
    ax.xaxis.set_minor_locator(NullLocator())
    ax.grid(False, axis="x")
    ax.set_xlabel("Emulated link")
    ax.set_ylabel("Time of one training step (ms)")
    workload = provenance.shared_setting(meta, "workload")
    frame.title(f"Where a step of {workload} goes" if workload else "Where a step goes")
    frame.legend(keys)
    if footnote:
        notes = provenance.describe(meta)
        if modelled:
            notes.append("Hollow: the machine is slower than this link, so wire is bytes ÷ speed.")
        if ax.get_lines():
            notes.append(
                f"Dashed: the break-even with {methods[0]}, bytes saved ÷ extra codec and "
                "compute time, or where the bars cross if that is elsewhere."
            )
        frame.footnote(notes + doubts)
    return ax
