"""Layouts as bars, each split by where its predicted step goes."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from collab.results.plots import colours
from collab.results.plots.frame import Frame, literal
from collab.results.plots.styles import in_print

_LOOKS = {
    "compute": ("compute", colours.BLUE),
    "recompute": ("recomputation", colours.SKY),
    "tensor": ("tensor parallel's sums", colours.ORANGE),
    "context": ("context parallel's ring", colours.PINK),
    "pipeline": ("pipeline's sends", colours.GREEN),
    "bubble": ("pipeline's bubble", colours.GREY),
    "data": ("gradients and weights", colours.VERMILION),
}
_HATCHES = ("", "////", "\\\\\\\\", "||||", "oo", "....", "xxxx")  # the same parts, in grey


def draw(
    parts: pd.DataFrame, words: pd.DataFrame, title: str, notes: list[str], ax: Axes | None
) -> Axes:
    """See `LayoutsResult.plot`. `parts` has each layout's seconds, and `words` its summary."""
    frame = Frame(ax)
    frame.resize(11, 2.8 + 0.4 * len(parts))
    ax, places = frame.ax, range(len(parts))
    too_large = (words["bound by"] == "memory").to_numpy()
    ends, keys = np.zeros(len(parts)), []
    for (part, (label, colour)), hatch in zip(_LOOKS.items(), _HATCHES, strict=True):
        if parts[part].any():
            look: dict[str, Any] = {"facecolor": colour}
            if in_print():
                look |= {"edgecolor": "white", "hatch": hatch, "linewidth": 0.5}
            bars = ax.barh(places, parts[part], 0.7, left=ends, gid=part, **look)
            for bar, pale in zip(bars, too_large, strict=True):
                bar.set_alpha(0.3 if pale else None)
            ends = ends + parts[part].to_numpy()
            keys.append(Patch(label=label, **look))
    for place, end, pale, (_, row) in zip(places, ends, too_large, words.iterrows(), strict=True):
        text = f"needs {row['memory']}" if pale else f"{row['MFU']} MFU, {row['memory']}"
        ax.text(end, place, f" {text}", va="center", fontsize=frame.size - 3)
    names = words["source"] + ": " + words["layout"] if "source" in words else words["layout"]
    ax.set_yticks(places, map(literal, names), fontsize=frame.size - 2.5)
    ax.set(xlabel="Predicted step (s)", xlim=(0, 1.36 * ends.max()))
    ax.set_ylim(len(parts) - 0.5, -0.5 - 0.75 * -(-len(keys) // 3))  # room for the legend
    ax.grid(False, axis="y")
    frame.title(title)
    labels = [str(key.get_label()) for key in keys]
    frame.place_legend(
        keys, labels, loc="upper left", ncols=3, fontsize=frame.size - 3, frameon=False
    )
    if notes:
        pale_note = ["Pale bars do not fit in memory."] * bool(too_large.any())
        frame.footnote(["Communication is drawn where nothing hides it.", *pale_note, *notes])
    return ax
