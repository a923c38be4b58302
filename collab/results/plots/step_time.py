"""A training step's time as stacked bars across link speeds."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator

from collab.costs import format_seconds
from collab.costs.units import format_bandwidth
from collab.results import provenance
from collab.results.plots.colours import GREY, line_styles
from collab.results.plots.frame import Frame, literal
from collab.results.step_time import StepTimeResult

_GROUP_WIDTH = 0.8  # of the least distance between two links
_COMPUTE = "#d5d5d5"


def _speed(gbit_s: float) -> str:
    return format_bandwidth(float(f"{gbit_s:.3g}") * 1e9 / 8, bits=True)


def _looks(part: str, colour: str) -> dict[str, Any]:
    looks: dict[str, dict[str, Any]] = {
        "compute": {"facecolor": _COMPUTE, "edgecolor": "#b0b0b0"},
        "codec": {"facecolor": to_rgba(colour, 0.15), "edgecolor": colour, "hatch": "////"},
        "wire": {"facecolor": colour, "edgecolor": colour},
        "wire, modelled": {"facecolor": "none", "edgecolor": colour},
    }
    return looks[part] | {"linewidth": 1.2}


def _draw_bars(frame: Frame, rows: pd.DataFrame, edges: tuple[float, float], colour: str) -> None:
    """`edges` are the bars' sides, as multiples of the link's speed on the logarithmic axis."""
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
    for x, total in zip(np.sqrt(left * right), top, strict=True):
        frame.ax.annotate(
            f"{total:,.0f}" if total >= 10 else f"{total:.2g}",
            (x, total),
            (0, 2),
            textcoords="offset points",
            ha="center",
            va="bottom",
            fontsize=frame.size - 4,
        )


def _mark_break_even(frame: Frame, speed: float, colour: str) -> None:
    earlier = [np.asarray(line.get_xdata())[0] for line in frame.ax.get_lines()]
    frame.ax.axvline(speed, color=colour, linestyle="--", zorder=0.8)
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


def _verdict(break_even: float) -> str:
    if 0 < break_even < np.inf:
        return f"pays below {_speed(float(f'{break_even:.2g}'))}"
    return "pays on any link" if break_even else "saves no bytes"


def finding(result: StepTimeResult) -> str:
    """The bars' heights on the slowest link, and the break-evens."""
    table = result.complete_table()
    rows = table[table["link_gbit_s"] == table["link_gbit_s"].min()]
    speed = rows["link_gbit_s"].iloc[0]
    wire = rows["wire_seconds"].where(rows["link_kept_up"], rows["wire_bytes"] * 8e-9 / speed)
    totals = zip(
        rows["method"], rows["compute_seconds"] + rows["codec_seconds"] + wire, strict=True
    )
    steps = provenance.listed([f"{format_seconds(total)} with {name}" for name, total in totals])
    verdicts = [f"{name} {_verdict(speed)}" for name, speed in result.break_even().items()]
    against = f" Against {table['method'].iloc[0]}, {provenance.listed(verdicts)}."
    return f"At {_speed(speed)} a step takes {steps}.{against if verdicts else ''}"


def draw(result: StepTimeResult, ax: Axes | None, *, footnote: bool) -> Axes:
    """See `StepTimeResult.plot`."""
    table, break_even = result.complete_table(), result.break_even()
    methods, speeds = list(table["method"].unique()), np.unique(table["link_gbit_s"])
    spacing = np.diff(np.log(speeds)).min(initial=np.log(10))
    edges = np.exp(np.linspace(-0.5, 0.5, len(methods) + 1) * _GROUP_WIDTH * spacing)

    frame = Frame(ax)
    ax = frame.ax
    ax.set_xscale("log")
    styles = line_styles(ax, [str(method) for method in methods])
    low, high = speeds[0] * np.exp(-0.55 * spacing), speeds[-1] * np.exp(0.55 * spacing)
    keys: list[Any] = []
    for index, (method, style) in enumerate(zip(methods, styles, strict=True)):
        sides = edges[index] * 1.01, edges[index + 1] / 1.01
        _draw_bars(frame, table[table["method"] == method], sides, style["color"])
        label = f"{method}: {_verdict(break_even[method])}" if index else str(method)
        keys.append(Patch(color=style["color"], label=literal(label)))
        if index and low / 3 < break_even[method] < high * 3:
            _mark_break_even(frame, break_even[method], style["color"])
            low, high = min(low, break_even[method] / 1.3), max(high, break_even[method] * 1.3)

    modelled = not table["link_kept_up"].all()
    parts = ["wire, modelled"] * modelled + ["wire", "codec", "compute"]
    keys += [Patch(label=part, **_looks(part, GREY)) for part in parts]
    ax.set_xlim(low, high)
    ax.set_ylim(0, ax.get_ylim()[1] * 1.04)
    ax.set_xticks(speeds, [_speed(speed) for speed in speeds])
    ax.xaxis.set_minor_locator(NullLocator())
    ax.grid(False, axis="x")
    ax.set_xlabel("Emulated link")
    ax.set_ylabel("Time of one training step (ms)")
    workload = provenance.shared_setting(result.meta, "workload")
    frame.title(f"Where a step of {workload} goes" if workload else "Where a step goes")
    frame.legend(keys)
    if footnote:
        notes = provenance.describe(result.meta)
        if modelled:
            notes.append("Hollow: the machine is slower than this link, so wire is bytes ÷ speed.")
        if ax.get_lines():
            notes.append(
                f"Dashed: the break-even with {methods[0]}, worked out as bytes saved ÷ extra "
                "codec time."
            )
        frame.footnote(notes)
    return ax
