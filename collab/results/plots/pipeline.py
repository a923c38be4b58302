"""A pipeline's actions against time: the plan, and beneath it the measurement."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from collab.costs import format_seconds
from collab.results.plots import colours
from collab.results.plots.frame import Frame
from collab.results.plots.styles import in_print

_COLOURS = {"F": colours.SKY, "B": colours.ORANGE, "W": colours.GREEN}
_GREYS = {"F": "#dddddd", "B": "#999999", "W": "#666666"}  # those colours are alike in print
_FORMULA: dict[str, Any] = {"color": colours.VERMILION, "linestyle": "--", "linewidth": 1.5}


def draw(
    table: pd.DataFrame,
    steps: pd.DataFrame,
    by_rank: pd.DataFrame,
    title: str,
    notes: Sequence[str],
    ax: Axes | None,
) -> Axes:
    """`steps` and `by_rank` are the result's `steps()` and `summary()`."""
    timelines, ranks = list(table["timeline"].unique()), list(by_rank.index)
    band = len(ranks) + 1  # a heading, and a row for each rank
    frame = Frame(ax, height=min(1.9 + 0.36 * band * len(timelines), 14))
    ax, right = frame.ax, 1.01 * steps["duration"].max() or 1
    time: Any = format_seconds if "measured" in timelines else "{:.4g}".format
    ax.set(xlim=(0, right), ylim=(band * len(timelines) - 0.4, -0.7), xlabel="Time")
    ax.xaxis.set_major_formatter(ticker.FuncFormatter(lambda x, _: time(x) if x > 0 else "0"))
    ax.grid(False)
    ticks, names, held = [], [], []
    for number, timeline in enumerate(timelines):
        step, top = steps.loc[timeline], number * band
        words = f"{timeline.capitalize()}: {time(step['duration'])}, bubble {step['bubble']:.0%}"
        ax.text(0.006 * right, top, words, size=frame.size - 2, va="center", weight="bold")
        for y, rank in enumerate(ranks, top + 1):
            _row(frame, table[(table["timeline"] == timeline) & (table["rank"] == rank)], y, table)
            if rank % -(-len(ranks) // 16) == 0:
                ticks.append(y)
                names.append(f"rank {rank}")
                held.append(_held(by_rank.loc[rank], timeline))
    ax.set_yticks(ticks, names)
    ax.tick_params(axis="y", length=0)
    for y, words in zip(ticks, held, strict=True):
        place: Any = {"xycoords": ax.get_yaxis_transform(), "annotation_clip": False}
        ax.annotate(words, (1.01, y), size=frame.size - 3, va="center", **place)

    meanings = {"F": "forward", "B": "backward", "W": "weight gradients"}
    kinds = [kind for kind in meanings if (table["kind"] == kind).any()]
    keys: list[Artist] = [Patch(color=_colour(kind), label=meanings[kind]) for kind in kinds]
    if "formula" in steps.index:
        step = steps.loc["formula"]
        ax.vlines(step["duration"], *ax.get_ylim(), **_FORMULA)
        words = f"formula: {time(step['duration'])}, bubble {step['bubble']:.0%}"
        keys.append(Line2D([], [], label=words, **_FORMULA))
    frame.title(title)
    above: Any = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": 4, "borderaxespad": 0}
    labels = [str(key.get_label()) for key in keys]
    look = {"fontsize": frame.size - 3, "frameon": False, "columnspacing": 1.2}
    frame.place_legend(keys, labels, **look, **above)
    ax.set_title(ax.get_title(), fontsize=frame.size + 1, pad=1.9 * frame.size)
    key = "Numbers are micro-batches" + ", and later chunks are paler" * bool(table["chunk"].any())
    frame.footnote([f"{key}. Formulas take the stages to be equal.", *notes] if notes else [])
    return ax


def _row(frame: Frame, own: pd.DataFrame, y: int, table: pd.DataFrame) -> None:
    ax, size, lengths = frame.ax, frame.size - 4, own["end"] - own["start"]
    fades = (0.3 if in_print() else 0.65) * own["chunk"] / max(table["chunk"].max(), 1)
    fills = [
        tuple(channel + (1 - channel) * fade for channel in to_rgb(_colour(kind)))
        for kind, fade in zip(own["kind"], fades, strict=True)
    ]
    bars = list(zip(own["start"], lengths, strict=True))
    ax.broken_barh(bars, (y - 0.43, 0.86), facecolors=fills, edgecolor="white", linewidth=0.6)
    points = ax.bbox.width * 72 / ax.figure.dpi / ax.get_xlim()[1]
    is_tall = ax.bbox.height * 72 / ax.figure.dpi / ax.get_ylim()[0] > size
    for (start, length), name in zip(bars, own["microbatch"].astype(str), strict=True):
        if is_tall and length * points > 0.7 * size * len(name):
            centre: Any = {"ha": "center", "va": "center_baseline", "color": colours.BLACK}
            ax.text(start + length / 2, y, name, size=size, **centre)


def _colour(kind: str) -> str:
    return (_GREYS if in_print() else _COLOURS)[kind]


def _held(row: pd.Series, timeline: str) -> str:
    formula = f" (formula {row['held_formula']:.0f})" if "held_formula" in row else ""
    return f"holds {row[f'held_{timeline}']:.0f}{formula}"
