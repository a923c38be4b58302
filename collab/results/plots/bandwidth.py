"""Bandwidth or time against message size or rank count."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from collab.arguments import require_choice
from collab.costs import Link, format_seconds
from collab.costs.bandwidth import bus_factor
from collab.costs.units import format_bandwidth
from collab.results import provenance
from collab.results.curves import WORDING, Curve, bandwidth_curves
from collab.results.fitting import Fit, fit_curve
from collab.results.plots.colours import GREY, line_styles, without_needless_marker
from collab.results.plots.frame import Frame, bytes_along_x, literal, log_ticks
from collab.results.provenance import Meta

X_LABELS = {"bytes": "Message size (bytes)", "world_size": "Ranks"}
Y_LABELS = {
    "busbw": "Bus bandwidth (GB/s)",
    "algbw": "Algorithm bandwidth (GB/s)",
    "seconds": "Time per call",  # each tick has its unit
}


def _heights(rows: pd.DataFrame, seconds: pd.Series, y: str) -> pd.Series:
    if y == "seconds":
        return seconds
    calls = zip(rows["collective"], rows["world_size"], strict=True)
    factors = [bus_factor(*call) if y == "busbw" else 1 for call in calls]
    return rows["bytes"] / seconds.where(seconds > 0) / 1e9 * np.array(factors)


def _drawable(rows: pd.DataFrame, y: str) -> pd.DataFrame:
    finite = np.isfinite(_heights(rows, rows["seconds"], y))
    return rows[finite & (rows["bytes"] > 0) & (rows["seconds"] > 0)]


def _draw_curve(
    ax: Axes, curve: Curve, x: str, y: str, style: dict[str, Any], fit: Fit | None
) -> None:
    rows = curve.rows
    spread = pd.DataFrame(
        {name: _heights(rows, rows[name], y) for name in ("seconds", "seconds_low", "seconds_high")}
    )
    middle = spread["seconds"].groupby(rows[x]).median()
    low, high = (spread.agg(end, axis=1).groupby(rows[x]).agg(end) for end in ("min", "max"))
    if (high > low).any():
        ax.fill_between(middle.index, low, high, color=style["color"], alpha=0.18, linewidth=0)
    label = curve.label
    if curve.key["model"]:
        label += "" if "model" in label else " (model)"
        style = without_needless_marker(style) if len(middle) > 1 and x == "bytes" else style
    if fit is not None and "model" in fit.points:
        sizes = rows.drop_duplicates("bytes").set_index("bytes", drop=False).loc[fit.points.index]
        fitted = _heights(sizes, fit.points["model"], y)
        ax.plot(fitted.index, fitted, color=style["color"], linestyle=style["linestyle"])
        style = {**style, "linestyle": ""}
        figures = [format_seconds(fit.latency)] * fit.shows_latency
        figures += [format_bandwidth(1 / fit.per_byte)] * fit.shows_bandwidth
        label += f": {', '.join(figures)}"
    elif fit is not None:  # on this plot a line means a model
        style, label = {**style, "linestyle": ""}, f"{label}: no fit"
    ax.plot(middle.index, middle, label=literal(label), markersize=5.5, **style)
    if len(slow := middle.loc[rows.loc[~rows["link_kept_up"], x].unique()]):
        hollow = {**style, "linestyle": "", "markerfacecolor": ax.get_facecolor()}
        ax.plot(slow.index, slow, markersize=8, **hollow)


def _colour_name(curve: Curve, meta: Meta) -> str:
    if curve.key["method"] not in provenance.TOOLS:
        return str(curve.key["method"])
    # A tool's name is not a method, so a log's colour goes by what it timed and where.
    return f"{curve.key.get('source', provenance.default_name(meta))} {curve.key['collective']}"


def _mark_link_rate(ax: Axes, links: list[str]) -> list[Line2D]:
    """Draw the rate of the one emulated link, if there is one, and return its legend key."""
    style: dict[str, Any] = {"color": GREY, "linewidth": 1, "linestyle": (0, (6, 4))}
    with suppress(ValueError):  # a link described in the user's own words has no rate
        if len(links) == 1 and (link := Link.parse(links[0])).within_node is None:
            ax.axhline(link.bandwidth / 1e9, **style)
            return [Line2D([], [], label="emulated link rate", **style)]
    return []


def _title(table: pd.DataFrame, x: str) -> str:
    shared = [name for name in ("collective", "bytes", "world_size", "link") if name != x]
    words = [WORDING[name](table[name].iloc[0]) for name in shared if table[name].nunique() == 1]
    title = ", ".join(filter(None, words)) or "Collectives compared"
    return f"Model: {title}" if table["model"].all() else title


def _notes(table: pd.DataFrame, y: str, fits: list[Fit]) -> list[str]:
    compressed = ", ".join(map(str, table.loc[table["compressed"], "method"].unique()))
    formulas = "; ".join(dict.fromkeys(fit.formula for fit in fits if fit.formula))
    rates = y != "seconds"
    emulated = ((table["link"] != "") & ~table["model"]).any()
    one_rank = (table["world_size"] == 1).any()
    spread = (table["seconds_high"] > table["seconds_low"]).any()
    predicted = (table["model"] & table["rounds"].notna()).any()  # a machine counts no rounds
    equivalent = (
        f"For {compressed}, bandwidth is uncompressed-equivalent: original bytes over time."
    )
    notes = {
        "The link is emulated: real transfers, paced to its speed.": emulated,
        equivalent: rates and compressed,
        "On one rank nothing crosses a link, so bus bandwidth is zero.": rates and one_rank,
        "Bands show the spread of the timings.": spread,
        f"Lines are the fitted latency-bandwidth model, by formula: {formulas}.": formulas,
        "The model gives every rank the fitted link, with no congestion.": predicted,
    }
    return [note for note, applies in notes.items() if applies]


def _chosen(
    table: pd.DataFrame, meta: Meta, x: str | None, y: str | None, model: bool
) -> tuple[pd.DataFrame, list[Curve], str, str]:
    """The rows and curves that can be drawn, and the axes with their defaults filled in."""
    scaling = table["world_size"].nunique() > table["bytes"].nunique()
    x = x or ("world_size" if scaling and not model else "bytes")
    y = y or ("algbw" if (table["world_size"] == 1).any() else "busbw")
    require_choice("x", x, ["bytes"] if model else X_LABELS)
    require_choice("y", y, Y_LABELS)
    table = _drawable(table, y)
    if table.empty:
        raise ValueError(f"nothing to draw: no row has a size, a time and a {y} above zero")
    return table, bandwidth_curves(table, meta, along=x), x, y


def finding(table: pd.DataFrame, meta: Meta, x: str | None, y: str | None, model: bool) -> str:
    """Each curve's peak bandwidth, or its time at both ends."""
    _, curves, x, y = _chosen(table, meta, x, y, model)
    at, figures = WORDING[x], []
    for curve in curves:
        rows = curve.rows
        line = _heights(rows, rows["seconds"], y).groupby(rows[x]).median()
        if y == "seconds" or x == "world_size":
            points = list(dict.fromkeys([line.index[0], line.index[-1]]))
        else:
            points = [line.idxmax()]
        unit = format_seconds if y == "seconds" else lambda gb_s: format_bandwidth(gb_s * 1e9)
        values = " and ".join(f"{unit(line[point])} at {at(point)}" for point in points)
        figures.append(f"{curve.label} {values}")
    subject = Y_LABELS[y].partition(" (")[0]
    subject = subject if y == "seconds" or x == "world_size" else f"Peak {subject.lower()}"
    return f"{subject}: {provenance.listed(figures)}."


def draw(
    table: pd.DataFrame,
    meta: Meta,
    ax: Axes | None,
    *,
    x: str | None,
    y: str | None,
    model: bool,
    footnote: bool,
) -> Axes:
    """See `BandwidthResult.plot`."""
    table, curves, x, y = _chosen(table, meta, x, y, model)
    fits = {curve: fit_curve(curve) for curve in curves if model and not curve.key["model"]}

    frame = Frame(ax)
    ax = frame.ax
    names = [_colour_name(curve, meta) for curve in curves]
    for curve, style in zip(curves, line_styles(ax, names), strict=True):
        _draw_curve(ax, curve, x, y, style, fits.get(curve))
    links = [link for link in table["link"].unique() if link]
    keys = _mark_link_rate(ax, links) if y == "busbw" else []

    if x == "bytes":
        bytes_along_x(ax)
    else:
        ax.set_xscale("log")
        log_ticks(ax.xaxis, lambda n: f"{n:,.0f}" if n == round(n) else "")
    if (_heights(table, table["seconds"], y) > 0).all():
        ax.set_yscale("log")
        log_ticks(ax.yaxis, *([format_seconds] if y == "seconds" else []))
    ax.set(xlabel=X_LABELS[x], ylabel=Y_LABELS[y])
    frame.title(_title(table, x))
    slow = Line2D([], [], color=GREY, marker="o", markersize=8, fillstyle="none", linestyle="")
    slow.set_label("machine slower than the link")
    frame.legend(keys if table["link_kept_up"].all() else [*keys, slow])
    if footnote:
        frame.footnote([*provenance.describe(meta), *_notes(table, y, [*fits.values()])])
    return ax
