"""Every rank's calls and spans against time."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from collab.costs.units import parse_seconds
from collab.results import provenance
from collab.results.plots import colours
from collab.results.plots.frame import Frame, literal
from collab.results.trace.events import SPAN, lanes, messages, names

Window = str | tuple[str | float | None, str | float | None] | None

_MOST_BARS_A_RANK, _MOST_BARS, _MOST_ARROWS, _BINS = 600, 20_000, 200, 300
_ROW = 0.84  # of the distance between two ranks
_WAITING = {"facecolor": "#fbe3d3", "edgecolor": colours.VERMILION, "hatch": "////", "linewidth": 0}
_SPAN_SHADES = ("#d4d4d4", "#b9dccd", "#ece2b6", "#d5cde6", "#c6dcea", "#a9b4bd")
# How much of its own colour a call keeps on each axis of a mesh, and what the rest is.
_AXIS_TINTS = ((1.0, 1.0), (0.4, 1.0), (0.5, 0.0), (0.7, 1.0), (0.2, 1.0))
_OP_COLOURS = {
    "allreduce": colours.BLUE,
    "reduce": colours.INDIGO,
    "broadcast": colours.OLIVE,
    "allgather": colours.PINK,
    "allgatherv": colours.PINK,
    "reduce_scatter": colours.WINE,
    "alltoall": colours.ORANGE,
    "alltoallv": colours.ORANGE,
    "gather": "#aa4499",
    "scatter": "#117733",
    "send": colours.SKY,
    "recv": colours.GREEN,
}


def draw(
    table: pd.DataFrame, ax: Axes | None, window: Window, caveats: str, notes: Sequence[str] | None
) -> Axes:
    """See `TraceResult.plot`. `caveats` end the title, and `notes` make the footnote."""
    left, right = _limits(table, window)
    ranks = sorted(table["rank"].unique())
    table = table.assign(row=np.searchsorted(ranks, table["rank"]))
    shown = table[(table["end"] >= left) & (table["start"] <= right)]
    if shown.empty:
        extent = f"{table['start'].min():.6g} to {table['end'].max():.6g} seconds"
        raise ValueError(f"nothing happened in window={window!r}; the trace runs from {extent}")

    frame = Frame(ax, height=float(np.clip(2.2 + 0.75 * len(ranks), 3.4, 11)))
    ax = frame.ax
    ax.set(xlim=(left, right), ylim=(len(ranks) - 0.5, -0.5), xlabel="Time")
    ticks = range(0, len(ranks), -(-len(ranks) // 32))
    ax.set_yticks(ticks, [f"rank {ranks[tick]}" for tick in ticks])
    ax.tick_params(axis="y", length=0)
    ax.grid(False, axis="y")
    ax.hlines(np.arange(1, len(ranks)) - 0.5, left, right, colours.GREY, linewidth=0.5, alpha=0.5)
    ax.xaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter(_TimeFormatter())

    title, hints = "Timeline", []
    if len(shown) > _MOST_BARS or shown["row"].value_counts().max() > _MOST_BARS_A_RANK:
        keys = _draw_shares(ax, shown, left, right)
        title = f"Share of each rank's time, over {len(shown):,} events"
        hints.append("Pass a shorter window=(start, stop) to see single calls.")
    else:
        placed = _placed(shown)
        is_span = placed["op"] == SPAN
        keys = _draw_calls(frame, placed[~is_span]) + _draw_spans(frame, placed[is_span])
        sent = messages(placed)
        if len(sent) > _MOST_ARROWS:
            hints.append(f"Pass a shorter window to see arrows for the {len(sent):,} messages.")
        elif len(sent):
            keys.append(_draw_arrows(ax, sent))
    links = provenance.on_links(filter(None, shown["link"]))
    frame.title(title + links + caveats)
    beside: Any = {"loc": "upper left", "bbox_to_anchor": (1.005, 1), "frameon": False}
    labels = [literal(key.get_label()) for key in keys]
    frame.place_legend(keys, labels, fontsize=frame.size - 3, **beside)
    if notes is not None:
        frame.footnote([*hints, *notes])
    return ax


def _limits(table: pd.DataFrame, window: Window) -> tuple[float, float]:
    if isinstance(window, str):
        spans = table[table["op"] == SPAN]
        table = spans[spans["label"] == window]
        if table.empty:
            known = spans["label"].drop_duplicates().head(20).tolist()
            raise ValueError(f"no span is called {window!r}; there are {known}")
        window = None
    if window is not None and not (isinstance(window, tuple | list) and len(window) == 2):
        raise ValueError(f"window must be a span's name or (start, stop), not {window!r}")
    start, stop = (None if time is None else parse_seconds(time) for time in window or (None, None))
    if start is not None and stop is not None and start >= stop:
        raise ValueError(f"a window must start before it stops, unlike {window!r}")
    left = float(table["start"].min()) if start is None else start
    right = float(table["end"].max()) if stop is None else stop
    return left, max(right, left + 1e-6)


class _TimeFormatter(ticker.Formatter):
    """In one unit, with the digits that a short window late in a long trace needs."""

    def __call__(self, value: float, pos: int | None = None) -> str:
        axis: Any = self.axis
        latest = max(axis.get_view_interval())
        scale, unit = (1, "s") if latest >= 2 else (1e3, "ms") if latest >= 2e-3 else (1e6, "µs")
        return f"{round(value * scale, 9):.10g} {unit}"


def _placed(shown: pd.DataFrame) -> pd.DataFrame:
    """Give each event a `top` and a `height`: spans lie above calls, and overlaps are stacked."""
    is_call = shown["op"] != SPAN
    lane = pd.concat([lanes(part) for _, part in shown.groupby([shown["row"], is_call])])
    lane = lane.reindex(shown.index)
    span_lanes = int(lane[~is_call].max()) + 1 if not is_call.all() else 0
    call_lanes = (lane.where(is_call, -1).groupby(shown["row"]).transform("max") + 1).clip(lower=1)
    for_spans = _ROW * min(span_lanes / (span_lanes + call_lanes.max()), 0.6)
    for_spans = _ROW if not is_call.any() else max(for_spans, 0.3 * bool(span_lanes))
    height = ((_ROW - for_spans) / call_lanes).where(is_call, for_spans / max(span_lanes, 1))
    top = shown["row"] - _ROW / 2 + is_call * for_spans + lane * height
    return shown.assign(top=top + 0.04 * height, height=0.92 * height, middle=top + height / 2)


def _bars(ax: Axes, events: pd.DataFrame, start: str, stop: str, **style: Any) -> None:
    left, right, top = events[start], events[stop], events["top"]
    bottom = top + events["height"]
    corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    ax.add_collection(PolyCollection(list(corners.transpose(2, 0, 1)), **style), autolim=False)


def _draw_calls(frame: Frame, calls: pd.DataFrame) -> list[Artist]:
    ax = frame.ax
    keys: list[Artist] = []
    tints = dict(zip(sorted(set(calls["mesh_axis"]), reverse=True), cycle(_AXIS_TINTS)))
    for name, alike in calls.groupby(names(calls)):
        own = np.array(to_rgb(_OP_COLOURS.get(alike["op"].iloc[0], "#555555")))
        kept, rest = tints[alike["mesh_axis"].iloc[0]]
        colour = tuple(kept * own + (1 - kept) * rest)
        # The outline keeps a call in sight however short it is.
        _bars(ax, alike, "matched", "end", color=colour, linewidth=0.4, zorder=2)
        keys.append(Patch(color=colour, label=str(name)))
        ink = "white" if np.mean(colour) < 0.5 else colours.BLACK
        _write_where_it_fits(frame, alike[alike["mesh_axis"] != ""], "matched", "mesh_axis", ink)
    pixel = np.ptp(ax.get_xlim()) / ax.bbox.width
    wide = calls[calls["end"] - calls["matched"] > 6 * pixel]
    ax.vlines(wide["end"], wide["top"], wide["top"] + wide["height"], "white", lw=0.8, zorder=2)
    if len(waiting := calls[calls["matched"] > calls["begun"]]):
        _bars(ax, waiting, "begun", "matched", **_WAITING)
        keys.append(Patch(**_WAITING, label="waiting for a rank"))  # type: ignore[arg-type]
    if len(queued := calls[calls["queued"] > 2 * pixel]):
        style: Any = {"color": colours.BLACK, "linestyle": ":", "linewidth": 1}
        ax.hlines(queued["middle"], queued["start"], queued["begun"], **style)
        keys.append(Line2D([], [], label="queued", **style))
    return keys


def _draw_spans(frame: Frame, spans: pd.DataFrame) -> list[Artist]:
    """Draw the spans, with each name that fits. Those that take most time get a shade and a key."""
    ax, kinds = frame.ax, spans["label"]
    if kinds.nunique() > len(_SPAN_SHADES):  # a pipeline's F0, F1 and F2.1 are then all F
        kinds = kinds.str.replace(r"^([A-Z])\d[\d.]*$", r"\1", regex=True)
    labels = spans.groupby(kinds)["seconds"].sum().sort_values(ascending=False).index
    own = sorted(labels if len(labels) <= len(_SPAN_SHADES) else labels[: len(_SPAN_SHADES) - 1])
    groups = [(name, kinds == name) for name in own]
    groups.append(("other spans", ~kinds.isin(own)))
    keys: list[Artist] = []
    for (name, chosen), shade in zip(groups, _SPAN_SHADES, strict=False):
        if chosen.any():
            _bars(ax, spans[chosen], "start", "end", facecolor=shade, edgecolor="white", lw=0.3)
            keys.append(Patch(color=shade, label=name if len(name) <= 30 else f"{name[:29]}…"))
    _write_where_it_fits(frame, spans, "start", "label", colours.BLACK)
    return keys


def _write_where_it_fits(frame: Frame, bars: pd.DataFrame, edge: str, text: str, ink: str) -> None:
    """Write the column `text` in each bar, which runs from the column `edge` to its end."""
    ax, size = frame.ax, frame.size - 4
    left, right = ax.get_xlim()
    points = 72 / ax.figure.dpi * 0.8  # the legend and the footnote will take the rest
    start, end = bars[edge].clip(lower=left), bars["end"].clip(upper=right)
    width = (end - start) / (right - left) * ax.bbox.width * points
    height = bars["height"] / np.ptp(ax.get_ylim()) * ax.bbox.height * points
    fits = (width > 0.62 * size * bars[text].str.len() + 2) & (height > 0.8 * size)
    centres = (start + end)[fits] / 2
    for x, y, name in zip(centres, bars["middle"][fits], bars[text][fits], strict=True):
        words = literal(" ".join(name.split()))
        ax.text(x, y, words, size=size, ha="center", va="center", color=ink, clip_on=True)


def _draw_arrows(ax: Axes, sent: pd.DataFrame) -> Artist:
    x, y = sent["matched_send"], sent["middle_send"]
    across, down = sent["end_recv"] - x, sent["middle_recv"] - y
    shape: Any = {"units": "inches", "width": 0.009, "headwidth": 6, "headlength": 8}
    ax.quiver(
        x, y, across, down, angles="xy", scale_units="xy", scale=1, headaxislength=7,
        color=colours.BLACK, alpha=0.85, zorder=3, **shape,
    )  # fmt: skip
    arrow = r"$\rightarrow$"
    return Line2D([], [], color=colours.BLACK, ls="", marker=arrow, ms=14, mew=0, label="message")


def _draw_shares(ax: Axes, shown: pd.DataFrame, left: float, right: float) -> list[Artist]:
    """Draw what each rank did in each slice of time, where events are too many for a bar each."""
    edges = np.linspace(left, right, _BINS + 1)
    styles: dict[str, Any] = {
        "moving data": {"facecolor": colours.BLUE},
        "waiting for a rank": {"facecolor": colours.VERMILION},
        "in a span": {"facecolor": _SPAN_SHADES[0]},
    }
    for _, events in shown.groupby("row"):
        calls, floor = events[events["op"] != SPAN], events["row"].iloc[0] + _ROW / 2
        # Each of these includes the one before, and is drawn behind it.
        layers = [(calls["matched"], calls["end"]), (calls["begun"], calls["end"])]
        layers.append((events["begun"], events["end"]))
        for (starts, ends), style in reversed(list(zip(layers, styles.values(), strict=True))):
            share = np.diff(_covered(starts, ends, edges)) / np.diff(edges)
            ax.stairs(floor - _ROW * share, edges, baseline=floor, fill=True, lw=0, **style)
    if not (shown["op"] == SPAN).any():
        del styles["in a span"]
    return [Patch(label=name, **style) for name, style in styles.items()]


def _covered(starts: pd.Series, ends: pd.Series, times: np.ndarray) -> np.ndarray:
    """How long at least one of the intervals has been open, up to each of `times`."""
    if starts.empty:
        return np.zeros_like(times)
    moments = np.concatenate([starts, ends])
    order = np.argsort(moments, kind="stable")
    is_open = np.cumsum(np.where(order < len(starts), 1, -1))[:-1] > 0
    total = np.concatenate([[0.0], np.cumsum(np.diff(moments[order]) * is_open)])
    return np.interp(times, moments[order], total)
