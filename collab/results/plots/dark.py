"""Recolouring a figure for a dark page, so that plots need only be drawn for a white one."""

from typing import Any

import numpy as np
from matplotlib.collections import Collection
from matplotlib.colors import ListedColormap, to_rgb, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.text import Text

from collab.results.plots.colours import BLUE, ORANGE, SKY

# Björn Ottosson's Oklab, in which lightness can change while hue stays as it is.
_TO_CONES = np.array(
    [
        [0.4122214708, 0.5363325363, 0.0514459929],
        [0.2119034982, 0.6806995451, 0.1073969566],
        [0.0883024619, 0.2817188376, 0.6299787005],
    ]
)
_TO_LAB = np.array(
    [
        [0.2104542553, 0.7936177850, -0.0040720468],
        [1.9779984951, -2.4285922050, 0.4505937099],
        [0.0259040371, 0.7827717662, -0.8086757660],
    ]
)
# Lightness before and after. Ink and paper swap, and the lines' colours, which lie between 0.35
# and 0.78, all stay bright. It only ever falls, so a scale of shades keeps its order.
_LIGHTNESS = ((0, 0.25, 0.53, 0.76, 0.85, 1), (0.96, 0.92, 0.74, 0.60, 0.42, 0.21))
# By that rule orange would turn brown, and the two blues would meet.
_CHOSEN = {ORANGE: "#f2c14e", SKY: "#8be9e6", BLUE: "#4a9ff5"}

_COLOURS: dict[type, tuple[str, ...]] = {
    Text: ("color",),
    Line2D: ("color", "markerfacecolor", "markeredgecolor"),
    Patch: ("facecolor", "edgecolor"),
    Collection: ("facecolor", "edgecolor"),
}


def for_dark_page(colours: Any) -> np.ndarray:
    """RGBA rows with the same hues and opacities, and their lightness turned over."""
    rgba = to_rgba_array(colours)
    rgb = rgba[:, :3]
    linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    lab = np.cbrt(linear @ _TO_CONES.T) @ _TO_LAB.T
    lab[:, 0] = np.interp(lab[:, 0], *_LIGHTNESS)
    linear = ((lab @ np.linalg.inv(_TO_LAB).T) ** 3 @ np.linalg.inv(_TO_CONES).T).clip(0, 1)
    rgb = np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)
    for light, dark in _CHOSEN.items():
        rgb[(rgba[:, :3] == to_rgb(light)).all(axis=1)] = to_rgb(dark)
    return np.column_stack([rgb.clip(0, 1), rgba[:, 3]])


def darken(figure: Figure) -> None:
    """Recolour everything in `figure`, which must have been drawn once so that its ticks exist."""
    artists: list[Any] = list(dict.fromkeys(figure.findobj()))
    artists += [
        box for text in artists if isinstance(text, Text) and (box := text.get_bbox_patch())
    ]
    artists += [arrow for text in artists if (arrow := getattr(text, "arrow_patch", None))]
    mapped = [item for item in artists if hasattr(item, "cmap") and item.get_array() is not None]
    # Read everything first: a marker's colour, for one, follows its line's until it is set.
    changes = [
        (artist, name, for_dark_page(getattr(artist, f"get_{name}")()))
        for artist in artists
        for kind, names in _COLOURS.items()
        if isinstance(artist, kind) and artist not in mapped
        for name in names
    ]
    for artist, name, colours in changes:
        if colours[:, 3].any():
            value = colours if isinstance(artist, Collection) else tuple(colours[0])
            getattr(artist, f"set_{name}")(value)
    shades = [(item, for_dark_page(item.get_cmap()(np.linspace(0, 1, 256)))) for item in mapped]
    for item, colours in shades:
        item.set_cmap(ListedColormap(colours))
