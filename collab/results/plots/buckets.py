"""The time of the backward pass against the size of a bucket."""

from typing import Any

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from collab.costs import format_bytes
from collab.results import provenance
from collab.results.plots.colours import GREY, VERMILION, line_styles
from collab.results.plots.frame import Frame, bytes_along_x, literal
from collab.results.provenance import Meta

_APART: dict[str, Any] = {"linestyle": ":", "linewidth": 1.5}
_ALONE: dict[str, Any] = {"color": GREY, "linestyle": "-", "linewidth": 1.2}
_NAIVE: dict[str, Any] = {"color": VERMILION, "linestyle": "--", "linewidth": 1.2}


def _draw_curve(frame: Frame, rows: pd.DataFrame, name: str, style: dict[str, Any]) -> None:
    ax, sizes, times = frame.ax, rows["bucket_bytes"], 1e3 * rows["seconds"]
    apart = 1e3 * (rows["backward_seconds"] + rows["communication_seconds"])
    best: Any = times.idxmin()
    ax.plot(sizes, times, label=literal(f"{name}: best at {format_bytes(sizes[best])}"), **style)
    ax.plot(sizes, apart, color=style["color"], marker=".", **_APART)
    saved: dict[str, Any] = {"where": apart > times, "interpolate": True, "linewidth": 0}
    ax.fill_between(sizes, times, apart, color=style["color"], alpha=0.08, **saved)
    ax.plot(sizes[best], times[best], "o", color=style["color"], fillstyle="none", markersize=17)


def _count_buckets(frame: Frame, table: pd.DataFrame) -> bool:
    """Write the number of buckets along the bottom, unless curves disagree. True if written."""
    counts = table[["bucket_bytes", "buckets"]].drop_duplicates()
    if counts["bucket_bytes"].duplicated().any():
        return False
    place = frame.ax.get_xaxis_transform()
    for size, count in counts.itertuples(index=False):
        options: dict[str, Any] = {"ha": "center", "fontsize": frame.size - 3, "alpha": 0.7}
        frame.ax.text(size, 0.02, f"{count:g}", transform=place, **options)
    return True


def draw(table: pd.DataFrame, meta: Meta, ax: Axes | None, *, footnote: bool) -> Axes:
    """See `BucketResult.plot`. `table` is its summary."""
    frame = Frame(ax)
    ax = frame.ax
    bytes_along_x(ax)
    curves = {str(name): rows for name, rows in table.groupby("curve", sort=False)}
    styles = line_styles(ax, [str(rows["method"].iloc[0]) for rows in curves.values()])
    for (name, rows), style in zip(curves.items(), styles, strict=True):
        _draw_curve(frame, rows.sort_values("bucket_bytes"), name, style)

    keys: list[Artist] = [Line2D([], [], color=GREY, label="the same without overlap", **_APART)]
    runs = [rows for _, rows in table.groupby("source")] if "source" in table else [table]
    for column, label, look in [
        ("naive_seconds", "naive: one allreduce for each tensor", _NAIVE),
        ("backward_seconds", "no communication", _ALONE),
    ]:
        levels = [rows[column].median() for rows in runs if rows[column].notna().any()]
        for level in levels:
            ax.axhline(1e3 * level, zorder=1, **look)
        keys += [Line2D([], [], label=label, **look)] * bool(levels)
    counted = _count_buckets(frame, table)

    ax.set_ylim(0, 1.3 * ax.get_ylim()[1])  # room for the legend
    ax.set_xlabel("Bucket size" + " (above the axis: how many buckets)" * counted)
    ax.set_ylabel("Time of backward() (ms)")
    workload = provenance.shared_setting(meta, "workload")
    title = f"Buckets for {workload}" if workload else "Buckets"
    frame.title(title + provenance.on_links(table["link"]))
    frame.legend(keys)
    if footnote:
        notes = provenance.describe(meta)
        notes.append("Dotted: the sum of the backward pass and its buckets, each timed alone.")
        if not table["link_kept_up"].all():
            notes.append("At some sizes the machine was slower than the link, and set the pace.")
        frame.footnote(notes)
    return ax
