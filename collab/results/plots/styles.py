"""The page that a plot is drawn for: its size, its type and its colours."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

Size = tuple[float, float]


@dataclass(frozen=True)
class Style:
    """`page` turns the inches that a plot would take in a notebook into those it takes here."""

    page: Callable[[float, float], Size]
    type_size: float | None  # in points; None fits it to the Axes
    dpi: int
    narrowness: float = 1  # of its letters, against those of matplotlib's usual font
    dark: bool = False
    printed: bool = False  # perhaps in grey, and with a caption in place of the title
    rc: dict[str, Any] = field(default_factory=dict)


def _slide(width: float, height: float) -> Size:
    # 10 by 5.625 inches is a 16:9 slide. A taller plot grows both ways, to keep that shape.
    height = max(5.625, round(height * 8) / 8)
    return height * 16 / 9, height


def _paper(width: float, height: float) -> Size:
    # The text of a letter or A4 page is about 6.5 inches wide.
    return min(width, 9) * 6.5 / 9, max(height * 0.6, 2.5)


# These fonts come with matplotlib, so that a figure is the same on every machine.
_SERIF = {"font.family": ["STIXGeneral", "DejaVu Sans"], "mathtext.fontset": "stix"}
_MARGINS = {f"figure.constrained_layout.{side}_pad": 0.14 for side in "wh"}
_NO_MARGINS = {f"figure.constrained_layout.{side}_pad": 0.02 for side in "wh"}
STYLES = {
    "notebook": Style(lambda width, height: (width, height), None, 150),
    "slide": Style(_slide, 15, 192, rc=_MARGINS),
    "paper": Style(_paper, 11, 300, narrowness=0.85, printed=True, rc=_SERIF | _NO_MARGINS),
    "dark": Style(_slide, 15, 192, dark=True, rc=_MARGINS),
}

# The style of the export under way, if there is one.
exporting: ContextVar[Style | None] = ContextVar("exporting", default=None)


def in_print() -> bool:
    """Whether the plot being drawn must do without colour."""
    style = exporting.get()
    return style is not None and style.printed
