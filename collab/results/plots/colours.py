"""One colour for each method in every plot, and line styles for lines that share a colour."""

from collections.abc import Sequence
from typing import Any
from zlib import crc32

from matplotlib.axes import Axes
from matplotlib.colors import to_hex

from collab.results.plots.frame import labelled_lines

# From the colour-blind-safe sets of Okabe and Ito, and of Paul Tol.
BLACK, GREY, BLUE, SKY, GREEN = "#222222", "#888888", "#0072b2", "#56b4e9", "#009e73"
ORANGE, VERMILION, PINK = "#e69f00", "#d55e00", "#cc79a7"
INDIGO, WINE, OLIVE = "#332288", "#882255", "#999933"

# Baselines are black, 1-bit methods blue and their broken variants vermilion.
METHOD_COLOURS = {
    "fp32": BLACK,
    "library": BLACK,
    "1bit": BLUE,
    "1bit-no-ef": VERMILION,
    "fp16": GREEN,
    "bf16": OLIVE,
    "topk": ORANGE,
    "randk": PINK,
    "qsgd": SKY,
    "powersgd": WINE,
    "adam": BLACK,
    "1bit-adam": BLUE,
    "naive-adam": VERMILION,
    "1bit-adam-no-floor": VERMILION,
    "01-adam": GREEN,
    "lamb": GREY,
    "1bit-lamb": PINK,
    "ring": GREEN,
    "recursive-doubling": ORANGE,
    "rabenseifner": SKY,
    "tree": PINK,
    "parameter-server": WINE,
    "two-level": OLIVE,
    "bruck": ORANGE,
    "recursive-halving": SKY,
    "binomial": PINK,
    "pairwise": INDIGO,
}
_SPARE = (GREEN, ORANGE, PINK, SKY, WINE, OLIVE, INDIGO)
_DASHES = ("-", "--", "-.", ":")
_MARKERS = ("o", "s", "^", "D", "v", "P", "*", "<", ">", "h", "p")


def colour_of(method: str, avoid: Sequence[str] = ()) -> str:
    """A known method's fixed colour. Any other name keeps its own unless that is in `avoid`."""
    if method in METHOD_COLOURS:
        return METHOD_COLOURS[method]
    first = crc32(method.encode(errors="replace")) % len(_SPARE)
    choices = [*_SPARE[first:], *_SPARE[:first], GREY, BLUE, VERMILION, BLACK]
    return min(choices, key=avoid.count)


def colours_of(methods: Sequence[str], used: Sequence[str] = ()) -> list[str]:
    """A colour for each entry. Names without a fixed one keep clear of the others and of `used`."""
    colours = {name: METHOD_COLOURS[name] for name in methods if name in METHOD_COLOURS}
    for name in sorted(set(methods) - set(colours)):
        colours[name] = colour_of(name, [*used, *colours.values()])
    return [colours[name] for name in methods]


def line_styles(ax: Axes, methods: Sequence[str]) -> list[dict[str, Any]]:
    """Keywords for one line per entry, each unlike the others and those already on `ax`."""
    used = [to_hex(line.get_color()) for line in labelled_lines(ax)]
    colours = dict(zip(methods, colours_of(methods, used), strict=True))
    styles = []
    for name in methods:
        variant = used.count(colours[name])
        used.append(colours[name])
        marker = _MARKERS[variant % len(_MARKERS)]
        dashes = _DASHES[variant % len(_DASHES)]
        # A good method lies right on its baseline, which is wider so that it still shows.
        width = 3.4 if colours[name] == BLACK else 2
        style = {"color": colours[name], "linestyle": dashes, "marker": marker, "linewidth": width}
        styles.append(style)
    return styles


def without_needless_marker(style: dict[str, Any]) -> dict[str, Any]:
    """For dense lines: a few markers, and only once the dash patterns have run out."""
    needless = _MARKERS.index(style["marker"]) == _DASHES.index(style["linestyle"])
    return {**style, "marker": ""} if needless else {**style, "markevery": 0.12}
