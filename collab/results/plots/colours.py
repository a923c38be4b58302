"""One colour for each method in every plot, and line styles for lines that share a colour."""

from collections.abc import Sequence
from typing import Any
from zlib import crc32

from matplotlib.axes import Axes
from matplotlib.colors import to_hex

from collab.results.plots.frame import labelled_lines
from collab.results.plots.styles import in_print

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
    "int8": INDIGO,
    "fp8": GREY,
    "adam": BLACK,
    "1bit-adam": BLUE,
    "naive-adam": VERMILION,
    "1bit-adam-no-floor": VERMILION,
    "01-adam": GREEN,
    "lamb": GREY,
    "1bit-lamb": PINK,
    "local-sgd": SKY,
    "diloco": GREEN,
    "diloco-int8": PINK,
    "diloco-1bit": OLIVE,
    "streaming-diloco": INDIGO,
    "demo": ORANGE,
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
_PRINTED_DASHES = (*_DASHES, (0, (7, 2)), (0, (4, 1.2, 1, 1.2, 1, 1.2)), (0, (1, 3)))
_MARKERS = ("o", "s", "^", "D", "v", "P", "*", "<", ">", "h", "p")


def colours_of(methods: Sequence[str], used: Sequence[str] = ()) -> list[str]:
    """A colour for each entry. Names without a fixed one keep clear of the others and of `used`."""
    colours = {name: METHOD_COLOURS[name] for name in methods if name in METHOD_COLOURS}
    for name in sorted(set(methods) - set(colours)):
        first = crc32(name.encode(errors="replace")) % len(_SPARE)  # the same in every plot
        choices = [*_SPARE[first:], *_SPARE[:first], GREY, BLUE, VERMILION, BLACK]
        colours[name] = min(choices, key=[*used, *colours.values()].count)
    return [colours[name] for name in methods]


def line_styles(ax: Axes, methods: Sequence[str]) -> list[dict[str, Any]]:
    """Keywords for one line per entry, each unlike the others and those already on `ax`."""
    used = [to_hex(line.get_color()) for line in labelled_lines(ax)]
    colours = dict(zip(methods, colours_of(methods, used), strict=True))
    styles: list[dict[str, Any]] = []
    for name in methods:
        variant = used.count(colours[name])
        used.append(colours[name])
        marker = _MARKERS[variant % len(_MARKERS)]
        dashes = _DASHES[variant % len(_DASHES)]
        # A good method lies right on its baseline, which is wider so that it still shows.
        width = 3.4 if colours[name] == BLACK else 2
        style: dict[str, Any] = {"color": colours[name], "linestyle": dashes, "marker": marker}
        style["linewidth"] = width
        if in_print():  # in grey, every line needs dashes and a marker of its own
            place = len(used) - 1
            style["linestyle"] = _PRINTED_DASHES[place % len(_PRINTED_DASHES)]
            style |= {"marker": _MARKERS[place % len(_MARKERS)], "linewidth": 0.6 * width}
        styles.append(style)
    return styles


def without_needless_marker(style: dict[str, Any]) -> dict[str, Any]:
    """For dense lines: a few markers, and only once the dash patterns have run out."""
    if in_print():  # staggered, so that lines that lie on each other all show theirs
        first = 0.02 + 0.14 * (3 * _MARKERS.index(style["marker"]) % 7) / 7
        return {**style, "markevery": (first, 0.14), "markersize": 4.5}
    needless = _MARKERS.index(style["marker"]) == _DASHES.index(style["linestyle"])
    return {**style, "marker": ""} if needless else {**style, "markevery": 0.12}
