"""A result as a file for course material. The same result always gives the same bytes."""

from __future__ import annotations

import inspect
import io
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any
from xml.sax.saxutils import escape

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

from collab.arguments import as_list, require_choice, require_name
from collab.results import printing, provenance, spreadsheet
from collab.results.plots import words as wording
from collab.results.plots.dark import darken
from collab.results.plots.frame import headline, label_axes, leave_to_caption
from collab.results.plots.styles import STYLES, Style, exporting

if TYPE_CHECKING:
    from collab.results.result import Result

SUFFIXES = (".svg", ".pdf", ".png", ".csv", ".tex", ".md")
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


def _resized(style: Style, size: Any) -> Style:
    if size is None:
        return style
    sides = as_list(size)
    if len(sides) != 2 or not all(isinstance(x, Real) and 1 <= float(x) <= 50 for x in sides):
        raise ValueError(f"size must be a width and a height from 1 to 50 inches, not {size!r}")
    width, height = map(float, sides)
    # For one column of two.
    type_size = 9 if style.printed and width < 4.5 else style.type_size
    return replace(style, page=lambda *_: (width, height), type_size=type_size)


@contextmanager
def _drawn(
    result: Result, style: Style, view: str | None, options: Mapping[str, Any], title: str | None
) -> Iterator[tuple[Figure, wording.Words]]:
    """Draw the plot without the user's rcParams, and close it before a notebook can show it."""
    if "ax" in options:
        raise TypeError("an export draws its own figure; for yours, use ax.figure.savefig(path)")
    options = dict(options)
    labels = options.pop("xlabel", None), options.pop("ylabel", None)
    style = _resized(style, options.pop("size", None))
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
            label_axes(ax, *labels)
            if title:
                headline(ax, str(title))
            finding = result._finding(**options, **({"view": view} if view else {}))
            found = wording.read(ax.figure, ax, finding)
            if style.printed or (title is not None and not title):
                leave_to_caption(ax, small_print=style.printed and not options.get("footnote"))
            yield ax.figure, found
    finally:
        exporting.reset(token)
        for number in set(plt.get_fignums()) - open_before:
            plt.close(number)
        if current is not None:
            plt.figure(current)


def words(
    result: Result, view: str | None, options: Mapping[str, Any], title: str | None
) -> wording.Words:
    """The plot's title, caption and alt text. The caption always includes the footnote."""
    options = {name: value for name, value in options.items() if name != "footnote"}
    with _drawn(result, STYLES["notebook"], view, options, title) as (_, found):
        return found


def printed(
    result: Result,
    suffix: str,
    title: str | None,
    *,
    columns: Any = None,
    footnote: bool = True,
    **options: Any,
) -> str:
    """See `Result.to_latex`."""
    cells, headings, notes = result._printed_table(**options)
    if cells.empty:
        raise ValueError("this result has no rows")
    if columns is not None:
        for name in as_list(columns):
            require_name("column", name, list(cells.columns))
        own = {name: headings.get(name, name) for name in as_list(columns)}
        headings = dict(columns) if isinstance(columns, Mapping) else own
    cells = cells[list(headings)].set_axis(list(headings.values()), axis="columns")
    links = dict.fromkeys(result.table.get("link", ()))
    if emulated := [link for link in links if isinstance(link, str) and link]:
        notes.append(f"The link is emulated: {provenance.listed(emulated)}.")
    caption = [wording.sentences(str(title))] if title else []
    caption += dict.fromkeys([*notes, *provenance.describe(result.meta)]) if footnote else []
    return (printing.latex if suffix == ".tex" else printing.markdown)(cells, caption)


def _for_table(result: Result, options: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that only a plot has, so that the same options serve a figure and its table."""
    of_plot = {*inspect.signature(result.plot).parameters, "xlabel", "ylabel", "size"}
    of_summary = inspect.signature(getattr(result, "summary", lambda: None)).parameters
    unwanted = of_plot - {*of_summary, "footnote"}
    return {name: value for name, value in options.items() if name not in unwanted}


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
    """Put the alt text in the SVG's `desc`, since screen readers ignore its metadata."""
    text = svg.decode().replace("<svg ", '<svg role="img" ', 1)
    text = text.replace("<metadata>", f"<desc>{escape(found.alt_text)}</desc>\n <metadata>", 1)
    return _NOT_IN_XML.sub("", text).encode()


def check_target(path: Path, style: str) -> str:
    """Refuse an unknown format or style, and return the suffix."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        hint = "; save() writes the JSON that collab.load reads" * (suffix == ".json")
        raise ValueError(f"{path} must end in one of {', '.join(SUFFIXES)}{hint}")
    require_choice("style", style, STYLES)
    return suffix


def content(
    result: Result,
    path: Path,
    style: str,
    view: str | None,
    options: Mapping[str, Any],
    title: str | None = None,
) -> bytes:
    """See `Result.export`."""
    suffix = check_target(path, style)
    if suffix == ".csv":
        return spreadsheet.to_csv(result.table)
    if suffix in (".tex", ".md"):
        return printed(result, suffix, title, **_for_table(result, options)).encode()

    look, picture = STYLES[style], io.BytesIO()
    full = None if options.get("footnote", True) else words(result, view, options, title)
    with _drawn(result, look, view, options, title) as (figure, found):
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
