"""A result as a file for course material. The same result always gives the same bytes."""

import io
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

from collab.results import spreadsheet
from collab.results.plots import words as wording
from collab.results.plots.dark import darken
from collab.results.plots.frame import check_choice
from collab.results.plots.styles import STYLES, Style, exporting
from collab.results.result import Result

SUFFIXES = (".svg", ".pdf", ".png", ".csv")
# Unsalted, an SVG's ids are random. Publishers refuse the Type 3 fonts that are PDF's default.
_RC: dict[str, Any] = {"svg.hashsalt": "collab", "pdf.fonttype": 42}
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")


def plotter(result: Result, view: str | None) -> Any:
    """The method that draws `view`."""
    views = [name.removeprefix("plot_") for name in dir(result) if name.startswith("plot_")]
    if view is not None and view not in views:
        others = f"its other views are {views}" if views else "it has only one plot"
        raise ValueError(f"a {result.meta.get('kind')} result has no view {view!r}; {others}")
    return getattr(result, f"plot_{view}" if view else "plot")


@contextmanager
def _drawn(
    result: Result, style: Style, view: str | None, options: Mapping[str, Any]
) -> Iterator[tuple[Figure, wording.Words]]:
    """The plot, untouched by the user's rcParams, and gone before a notebook could show it."""
    if "ax" in options:
        raise TypeError("an export draws its own figure; for yours, use ax.figure.savefig(path)")
    draw, open_before = plotter(result, view), set(plt.get_fignums())
    current = plt.gcf() if open_before else None
    if current is None:
        # pyplot sets up a notebook's backend at its first figure. Inside the contexts below that
        # would be undone, and no later plot would be shown.
        plt.close(plt.figure())
    token = exporting.set(style)
    try:
        with plt.ioff(), plt.style.context(["default", _RC | style.rc]):
            ax = draw(**options)
            finding = result._finding(**options, **({"view": view} if view else {}))
            yield ax.figure, wording.read(ax.figure, ax, finding)
    finally:
        exporting.reset(token)
        for number in set(plt.get_fignums()) - open_before:
            plt.close(number)
        if current is not None:
            plt.figure(current)


def words(result: Result, view: str | None, options: Mapping[str, Any]) -> wording.Words:
    """The caption has the small print even where the plot goes without."""
    options = {name: value for name, value in options.items() if name != "footnote"}
    with _drawn(result, STYLES["notebook"], view, options) as (_, found):
        return found


def _fix_layout(figure: Figure) -> None:
    # The footnote wraps to the width that the first pass gives it, and may need another line.
    for _ in range(2):
        figure.draw_without_rendering()
    figure.set_layout_engine("none")
    # The solver's last digits depend on memory addresses, and an SVG's ids are hashes of them.
    for ax in figure.axes:
        left, bottom, width, height = np.round(ax.get_position(original=True).bounds, 4)
        ax.set_position((left, bottom, width, height))


def _accessible(svg: bytes, found: wording.Words) -> bytes:
    """Screen readers read the `title` and `desc` of an image, and not its metadata."""
    text = svg.decode().replace("<svg ", '<svg role="img" ', 1)
    text = text.replace("<metadata>", f"<desc>{escape(found.alt_text)}</desc>\n <metadata>", 1)
    return _NOT_IN_XML.sub("", text).encode()


def check_target(path: Path, style: str) -> str:
    """Refuse an unknown format or style, and return the suffix."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        hint = "; save() writes the JSON that collab.load reads" * (suffix == ".json")
        raise ValueError(f"{path} must end in one of {', '.join(SUFFIXES)}{hint}")
    check_choice("style", style, STYLES)
    return suffix


def content(
    result: Result, path: Path, style: str, view: str | None, options: Mapping[str, Any]
) -> bytes:
    """See `Result.export`."""
    suffix = check_target(path, style)
    if suffix == ".csv":
        return spreadsheet.to_csv(result.table)

    look, picture = STYLES[style], io.BytesIO()
    full = None if options.get("footnote", True) else words(result, view, options)
    with _drawn(result, look, view, options) as (figure, found):
        found = full or found
        _fix_layout(figure)
        if look.dark:
            darken(figure)
        metadata: dict[str, Any] = {
            ".svg": {"Description": found.caption, "Date": None, "Creator": None},
            ".pdf": {"Subject": found.caption, "CreationDate": None},
            ".png": {"Description": found.alt_text, "Comment": found.caption},
        }
        described = {"Title": found.title, **metadata[suffix]}
        figure.savefig(picture, format=suffix[1:], dpi=look.dpi, metadata=described)
    return _accessible(picture.getvalue(), found) if suffix == ".svg" else picture.getvalue()
