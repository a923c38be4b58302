"""A plot's caption and alt text. They are read off the plot, so they cannot disagree with it."""

from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from collab.results import provenance
from collab.results.plots.frame import Footnote


class Words(NamedTuple):
    title: str
    caption: str
    alt_text: str


def _plain(text: str) -> str:
    """Undo `literal` and the wrapping of lines."""
    return " ".join(text.replace(r"\$", "$").split())


def sentences(*texts: str) -> str:
    return " ".join(
        text if text.endswith((".", "?", "!")) else f"{text}." for text in texts if text
    )


def _form(ax: Axes) -> str:
    if ax.images:
        return "Heat map"
    if ax.containers:
        return "Bar chart"
    if not ax.get_ylabel() and (ax.patches or ax.findobj(PolyCollection)):
        return "Chart with a row of bars for each rank"
    return "Line chart"


def _axis(label: str, scale: str) -> str:
    return _plain(label) + ", on a logarithmic scale" * (scale == "log")


def _layout(ax: Axes) -> str:
    # Stacked panels label their shared axis once.
    x_label = next(filter(None, map(Axes.get_xlabel, ax.get_shared_x_axes().get_siblings(ax))), "")
    sides = {
        "Horizontal": (x_label, ax.get_xscale()),
        "Vertical": (ax.get_ylabel(), ax.get_yscale()),
    }
    return sentences(*(f"{side} axis: {_axis(*axis)}" for side, axis in sides.items() if axis[0]))


def read(figure: Figure, ax: Axes, finding: str) -> Words:
    """The words for `figure`, whose main panel is `ax`."""
    headline, title = _plain(figure.get_suptitle()), _plain(ax.get_title())
    notes = [_plain(text) for note in figure.findobj(Footnote) for text in note.sentences]
    legend = ax.get_legend()
    keys = [_plain(text.get_text()) for text in legend.get_texts()] if legend else []
    others = [_plain(panel.get_ylabel()) for panel in figure.axes if panel is not ax]
    alt_text = sentences(
        headline,
        f"{_form(ax)}: {title}" if title else _form(ax),
        _layout(ax),
        *(f"Another panel shows: {label}" for label in others if label),
        f"Legend: {provenance.listed(keys)}" if keys else "",
        _plain(finding),
    )
    caption = sentences(headline, title, _plain(finding), *dict.fromkeys(notes))
    return Words(headline or title, caption, alt_text)
