"""Predicted time against message size: NCCL's choice, or lines through measured points."""

from itertools import groupby
from typing import Any

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from collab.costs import format_seconds
from collab.results import provenance
from collab.results.curves import split
from collab.results.plots.colours import BLACK, GREY, colours_of, line_styles
from collab.results.plots.frame import Frame, bytes_along_x, literal, log_ticks
from collab.results.plots.styles import in_print
from collab.results.provenance import Meta

_DASHES = {"LL": ":", "LL128": "--"}


def _draw_candidates(frame: Frame, rows: pd.DataFrame, ways: list[str]) -> None:
    ax, chosen = frame.ax, list(zip(rows["choice"], rows["bytes"], strict=True))
    ax.plot(rows["bytes"], rows["seconds"], color=GREY, alpha=0.35, linewidth=8, label="chosen")
    colours = dict(zip(ways, colours_of([way.split()[0] for way in ways]), strict=True))
    for way in ways:
        dashes = _DASHES.get(way.split()[-1], "-")
        look: dict[str, Any] = {"color": colours[way], "linestyle": dashes}
        if in_print():  # in grey, a marker tells a tree from a ring
            look |= {"marker": "^" if "tree" in way else "", "markersize": 4, "markevery": 2}
        ax.plot(rows["bytes"], rows[way], label=literal(way), **look)
    # A strip along the bottom names the winner at each size.
    for way, run in groupby(chosen, lambda pair: pair[0]):
        sizes = [size for _, size in run]
        low, high = sizes[0] / 1.38, sizes[-1] * 1.38
        ax.axvspan(low, high, ymax=0.09, color=colours[way], alpha=0.25, linewidth=0)
        ax.text(
            (low * high) ** 0.5, 0.045, literal(way.replace(" ", "\n")), ha="center", va="center",
            fontsize=frame.size - 4, linespacing=0.9, transform=ax.get_xaxis_transform(),
        )  # fmt: skip
    ax.margins(x=0.01, y=0.15)


def draw(table: pd.DataFrame, meta: Meta, ax: Axes | None, *, footnote: bool) -> Axes:
    """See `PredictionResult.plot`."""
    table = table[table["bytes"] > 0].sort_values(["collective", "world_size", "bytes"])
    curves = split(table.assign(method="predicted"), meta, ["method", "collective", "world_size"])
    frame = Frame(ax)
    ax, measured = frame.ax, "measured_seconds" in table
    keys: list[Artist] = []
    if len(curves) == 1 and not measured and "candidates" in meta:
        _draw_candidates(
            frame, table, [way for way in meta["candidates"] if table[way].notna().all()]
        )
    else:
        styles = line_styles(ax, [curve.label for curve in curves])
        for curve, style in zip(curves, styles, strict=True):
            rows = curve.rows
            # Only what was measured has markers. The legend shows a curve's line and its marker.
            style.update(marker=style["marker"] if measured else "", markevery=[], markersize=5)
            ax.plot(rows["bytes"], rows["seconds"], label=literal(curve.label), **style)
            if measured:
                style.update(linestyle="", markevery=None)
                ax.plot(rows["bytes"], rows["measured_seconds"], **style)
        if measured:
            keys = [Line2D([], [], color=BLACK, marker="o", linestyle="", label="points: measured")]
    bytes_along_x(ax)
    ax.set(yscale="log", xlabel="Message size (bytes)", ylabel="Time per call")
    log_ticks(ax.yaxis, format_seconds)
    names, counts = table["collective"].unique(), table["world_size"].unique()
    subject = names[0] if len(names) == 1 else "collectives"
    ranks = f" on {provenance.count(int(counts[0]), 'rank')}" if len(counts) == 1 else ""
    frame.title(f"Predicted{' and measured' * measured}: {subject}{ranks}")
    frame.legend(keys)
    if footnote:
        frame.footnote(provenance.describe(meta))
    return ax
