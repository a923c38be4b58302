"""What every plot shares: its figure, axes, legend and footnote."""

import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Sequence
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


def literal(text: object) -> str:
    """`text` in the form that matplotlib shows as written, not as mathematics."""
    return str(text).replace("$", r"\$")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse an option's value unless it is one of `choices`."""
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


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
        room = 5 if self._style.type_size else 6  # lines; an export's type is larger for its page
        too_long = sum(label.count("\n") + 1 for label in wrapped) > room
        beside = self.owns_figure and (outside or too_long)
        place: dict[str, Any] = {"loc": "best"}
        if beside:
            place = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "frameon": False}
            needed = sum(label.count("\n") + 1.4 for label in wrapped) * self.size / 72 + 1.5
            self.resize(12, min(max(self._height, needed), 40))
        # Older matplotlib drops a label that starts with "_", so the texts are set afterwards.
        legend = self.ax.legend(
            handles, ["x"] * len(handles), fontsize=self.size - 2, handlelength=2.8, **place
        )
        for text, label in zip(legend.get_texts(), wrapped, strict=True):
            text.set_text(label)

    def footnote(self, sentences: Iterable[str]) -> None:
        """Add to the small print under the plot."""
        note = next((item for item in self.bottom.texts if isinstance(item, Footnote)), None)
        if note is None:
            note = Footnote(self.bottom, max(7, self.size - 4), self.owns_figure)
            self.bottom.add_artist(note)
        note.sentences = list(dict.fromkeys([*note.sentences, *filter(None, sentences)]))
        note.rewrap()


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
        room = max(2, axis.get_tick_space() * 0.55)
        stride = next((step for step in (1, 2, 5, 10) if (high - low) / step <= room), 20)
        return 2.0 ** np.arange(np.ceil(low / stride) * stride, high + 1e-9, stride)


def bytes_along_x(ax: Axes) -> None:
    """Make the x axis logarithmic and label it in KiB, MiB and so on."""
    ax.set_xscale("log", base=2, nonpositive="mask")
    ax.xaxis.set_major_locator(_ByteLocator())
    ax.xaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: format_bytes(value)))
    ax.xaxis.set_minor_locator(ticker.NullLocator())
