"""What every plot shares: its figure, axes, legend and footnote."""

import math
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.lines import Line2D
from matplotlib.text import Annotation
from matplotlib.transforms import IdentityTransform

from collab.costs import format_bytes
from collab.results.plots.styles import STYLES, exporting

# A sentence with one of these stays on a picture, whatever else is left to its caption.
_CAVEAT = re.compile(r"emulat|modelled|predict|simulat|not a measurement|stated wait|^model:", re.I)


def literal(text: object) -> str:
    """`text` in the form that matplotlib shows as written, not as mathematics."""
    return str(text).replace("$", r"\$")


def labelled_lines(ax: Axes) -> list[Line2D]:
    """The lines that were given a label, even one that starts with an underscore."""
    unlabelled = re.compile(r"_child\d+|_nolegend_|")
    return [line for line in ax.get_lines() if not unlabelled.fullmatch(str(line.get_label()))]


def _width_in_points(ax: Axes) -> float:
    return ax.bbox.width * 72 / ax.figure.dpi


def _letters(width: float, size: float) -> int:
    """About how many letters of `size` points fit into `width` points."""
    return int(width / (0.55 * size * (exporting.get() or STYLES["notebook"]).narrowness))


class Footnote(Annotation):
    """Small print under an Axes, wrapped anew to whatever width the layout gives it."""

    def __init__(self, ax: Axes, size: float, to_the_edge: bool = False) -> None:
        super().__init__(
            "",
            (0, 0),
            xycoords=(ax.transAxes, ax.xaxis.label),
            xytext=(0, -size),
            textcoords="offset points",
            va="top",
            fontsize=size,
            alpha=0.7,
            annotation_clip=False,
            parse_math=False,
            usetex=False,
        )
        self.set_clip_on(False)
        # Left in data coordinates until its first draw, it would get no room beside a log axis.
        self.set_transform(IdentityTransform())
        self.sentences: list[str] = []
        self._size, self._to_the_edge = size, to_the_edge

    def rewrap(self) -> None:
        assert isinstance(self.axes, Axes)
        width, figure = _width_in_points(self.axes), self.axes.figure
        if self._to_the_edge and len(figure.axes) == 1:  # on under a legend that stands beside
            width = max(width, (figure.bbox.x1 - self.axes.bbox.x0) * 72 / figure.dpi - 12)
        columns = max(20, _letters(width, self._size))
        self.set_text(textwrap.fill(" ".join(self.sentences), columns, break_on_hyphens=False))

    def update_positions(self, renderer: Any) -> None:
        self.rewrap()
        super().update_positions(renderer)


class Frame:
    """The Axes of one plot, with type sized to fit them. Changes no rcParams."""

    def __init__(self, ax: Axes | None = None, *, height: float = 5.6) -> None:
        self.owns_figure = ax is None
        self._style = exporting.get() or STYLES["notebook"]
        self._height = height
        if ax is None:
            _, ax = plt.subplots(figsize=self._style.page(9, height), layout="constrained")
        figure: Any = ax.figure.figure
        if figure.get_layout_engine() is None and ax.get_subplotspec() is not None:
            # Without a layout, a footnote would run into the row beneath or off the page.
            figure.set_layout_engine("tight")
        self.ax = self.bottom = ax
        self.size = self._style.type_size or float(np.clip(_width_in_points(ax) / 32, 9, 13))
        self._dress(ax)

    def _dress(self, ax: Axes) -> None:
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(alpha=0.25)
        ax.set_axisbelow(True)
        ax.tick_params(which="both", labelsize=self.size - 1.5)
        ax.xaxis.label.set_fontsize(self.size)
        ax.yaxis.label.set_fontsize(self.size)

    def resize(self, width: float, height: float) -> None:
        """Ask for these inches in a notebook, or their like in an export, unless `ax` was given."""
        if self.owns_figure:
            figure: Any = self.ax.figure
            figure.set_size_inches(self._style.page(width, height))

    def panel_beneath(self) -> Axes:
        """Give the lowest third of the plot to a second Axes with the same x axis."""
        cell = self.ax.get_subplotspec()
        if cell is None:
            raise ValueError("a panel beneath needs an Axes from plt.subplots or a GridSpec")
        grid = cell.subgridspec(2, 1, height_ratios=(2, 1), hspace=0.08)
        self.ax.set_subplotspec(grid[0])
        self.bottom = self.ax.figure.add_subplot(grid[1], sharex=self.ax)
        self.ax.tick_params(which="both", labelbottom=False)
        self._dress(self.bottom)
        return self.bottom

    def title(self, text: str) -> None:
        """Set the title, wrapped to the plot's width."""
        columns = max(24, _letters(_width_in_points(self.ax), self.size + 1))
        self.ax.set_title(literal(textwrap.fill(text, columns)), fontsize=self.size + 1)

    def legend(self, keys: Sequence[Artist] = (), *, outside: bool = False) -> None:
        """List every labelled line, and then `keys`. A long list goes beside a new figure."""
        handles = [*labelled_lines(self.ax), *keys]
        labels = [str(handle.get_label()) for handle in handles]
        wrapped = [textwrap.fill(label, 38, break_long_words=len(label) > 80) for label in labels]
        most_lines = 5 if self._style.type_size else 6  # an export's type is larger for its page
        too_long = sum(label.count("\n") + 1 for label in wrapped) > most_lines
        beside = self.owns_figure and (outside or too_long)
        place: dict[str, Any] = {"loc": "best"}
        if self.owns_figure and self._style.printed and (outside or len(labels) > 3):
            wrapped = [textwrap.fill(label, 48) for label in labels]
            place = self._above(wrapped)
        elif beside:
            place = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "frameon": False}
            needed = sum(label.count("\n") + 1.4 for label in wrapped) * self.size / 72 + 1.5
            self.resize(12, min(max(self._height, needed), 40))
        self.place_legend(handles, wrapped, fontsize=self.size - 2, handlelength=2.8, **place)

    def _above(self, labels: list[str]) -> dict[str, Any]:
        """A legend in full rows over the plot, where a title would be. It leaves no gap."""
        size, figure = self.size - 2, self.ax.figure
        # Each label also needs about eight letters' room, for its line and a gap.
        widths = np.array([max(map(len, label.split("\n"))) + 8 for label in labels])
        room = _letters(figure.bbox.width * 72 / figure.dpi - 4 * size, size)
        fitting = (
            count
            for count in range(len(labels), 1, -1)
            if sum(column.max() for column in np.array_split(widths, count)) <= room
        )
        rows = math.ceil(len(labels) / next(fitting, 1))
        self.resize(9, min(self._height + max(rows - 2, 0) * 0.28, 40))
        place = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "borderaxespad": 0.1}
        gaps = {"columnspacing": 1, "handletextpad": 0.4, "labelspacing": 0.25, "borderpad": 0.1}
        return place | gaps | {"ncols": math.ceil(len(labels) / rows), "frameon": False}

    def place_legend(self, handles: Sequence[Artist], labels: Iterable[str], **look: Any) -> None:
        # matplotlib drops a label that starts with "_", so the texts are set afterwards.
        legend = self.ax.legend(handles, ["x"] * len(handles), **look)
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label)

    def footnote(self, sentences: Iterable[str]) -> None:
        """Add to the small print under the plot."""
        note = next((item for item in self.bottom.texts if isinstance(item, Footnote)), None)
        if note is None:
            note = Footnote(self.bottom, max(7, self.size - 4), self.owns_figure)
            self.bottom.add_artist(note)
        note.sentences = list(dict.fromkeys([*note.sentences, *filter(None, sentences)]))
        note.rewrap()


def headline(ax: Axes, text: str) -> None:
    """Put `text` over the figure. The plot's title stays, as it says what is only modelled."""
    figure: Any = ax.figure
    own = float(ax.title.get_fontsize())
    size = 1.3 * own
    columns = _letters(figure.get_figwidth() * 72, 1.2 * size)  # bold letters are wider
    wrapped = "\n".join(textwrap.fill(line, columns) for line in text.splitlines())
    figure.suptitle(literal(wrapped), fontsize=size, fontweight="bold")
    ax.title.set_fontsize(0.85 * own)


def label_axes(ax: Axes, xlabel: object, ylabel: object) -> None:
    """Replace the labels that are not None. Stacked panels have their x label at the bottom."""
    if xlabel is not None:
        panels = ax.get_shared_x_axes().get_siblings(ax)
        next(filter(Axes.get_xlabel, panels), ax).xaxis.label.set_text(literal(xlabel))
    if ylabel is not None:
        ax.yaxis.label.set_text(literal(ylabel))


def leave_to_caption(ax: Axes, small_print: bool) -> None:
    """Take away the title, and perhaps the small print, but for what is emulated or modelled."""
    figure: Any = ax.figure
    notes = figure.findobj(Footnote)
    for note in notes if small_print else ():
        sentences = re.split(r"(?<=\.) ", " ".join(note.sentences))
        note.sentences = list(filter(_CAVEAT.search, sentences))
        note.set_visible(bool(note.sentences))
    if any(panel.get_title() for panel in figure.axes if panel is not ax):
        return  # these name the panels
    title = " ".join(ax.get_title().replace(r"\$", "$").split())
    ax.title.set_text("")
    said = " ".join(sentence for note in notes for sentence in note.sentences).lower()
    if any(word.rstrip(":") not in said for word in _CAVEAT.findall(title.lower())):
        if not notes:
            panels = ax.get_shared_x_axes().get_siblings(ax)
            bottom = next(filter(Axes.get_xlabel, panels), ax)
            notes = [bottom.add_artist(Footnote(bottom, 7, to_the_edge=True))]
        notes[0].sentences.insert(0, f"{title}.")
        notes[0].set_visible(True)


class _RoundLogLocator(ticker.LogLocator):
    """Powers of ten, with more ticks between them the narrower the range is."""

    def tick_values(self, vmin: float, vmax: float) -> Any:
        if vmin <= 0 or vmax / vmin > 300:
            return super().tick_values(vmin, vmax)
        if vmax / vmin < 6:
            return [tick for tick in ticker.MaxNLocator(5).tick_values(vmin, vmax) if tick > 0]
        decades = np.arange(np.floor(np.log10(vmin)), np.ceil(np.log10(vmax)) + 1)
        return np.outer(10.0**decades, (1, 2, 5)).ravel()


def _plain(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= value < 1e7 else f"{value:g}"


def log_ticks(axis: Axis, wording: Callable[[float], str] = _plain) -> None:
    """Label a logarithmic axis with plain numbers, or with `wording`."""
    axis.set_major_locator(_RoundLogLocator())
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: wording(value)))
    axis.set_minor_formatter(ticker.NullFormatter())


class _ByteLocator(ticker.Locator):
    """Powers of two, as many as have room for a label such as "256 KiB"."""

    def __call__(self) -> Any:
        axis: Any = self.axis
        low, high = np.log2(np.maximum(sorted(axis.get_view_interval()), 1))
        most_ticks = max(2, axis.get_tick_space() * 0.55)
        stride = next((step for step in (1, 2, 5, 10) if (high - low) / step <= most_ticks), 20)
        return 2.0 ** np.arange(np.ceil(low / stride) * stride, high + 1e-9, stride)


def bytes_along_x(ax: Axes) -> None:
    """Make the x axis logarithmic and label it in KiB, MiB and so on."""
    ax.set_xscale("log", base=2, nonpositive="mask")
    ax.xaxis.set_major_locator(_ByteLocator())
    ax.xaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: format_bytes(value)))
    ax.xaxis.set_minor_locator(ticker.NullLocator())
