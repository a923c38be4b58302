"""Who sent how much to whom."""

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from collab.costs import format_bytes
from collab.results.plots.colours import BLACK
from collab.results.plots.frame import Frame
from collab.results.trace.tables import Table

_MOST_RANKS_WITH_FIGURES = 8
# Starts well away from white, which is kept for pairs that sent nothing.
_SHADES = ListedColormap(colormaps["Blues"](np.linspace(0.15, 1, 128)))


def draw(traffic: Table, ax: Axes | None, caveats: str, *, footnote: bool) -> Axes:
    frame = Frame(ax)
    ax, matrix, ranks = frame.ax, traffic.to_numpy(), traffic.index.tolist()
    frame.resize(6.5, 6)
    most = max(int(matrix.max()), 1)
    image = ax.imshow(np.ma.masked_equal(matrix, 0), _SHADES, vmin=0, vmax=most, aspect="auto")
    ax.grid(False)
    ax.spines[:].set_visible(True)
    ticks = range(0, len(ranks), -(-len(ranks) // 16))
    for axis, label in ((ax.xaxis, "To rank"), (ax.yaxis, "From rank")):
        axis.set_ticks(ticks, [str(ranks[tick]) for tick in ticks])
        axis.set_label_text(label)
    if len(ranks) <= _MOST_RANKS_WITH_FIGURES:
        for line in (ax.axhline, ax.axvline):
            for edge in range(1, len(ranks)):
                line(edge - 0.5, color="#e8e8e8", linewidth=1)
        size = frame.size - (1 if len(ranks) <= 4 else 4)
        for row, column in np.argwhere(matrix):
            sent = matrix[row, column]
            words = format_bytes(sent).replace(" ", " " if len(ranks) <= 4 else "\n")
            colour = "white" if sent > most / 2 else BLACK
            ax.text(column, row, words, ha="center", va="center", color=colour, fontsize=size)
    else:
        wording = ticker.FuncFormatter(lambda value, _: format_bytes(value))
        ax.figure.colorbar(image, ax=ax, format=wording, ticks=np.linspace(0, most, 5))
    frame.title(traffic.finding + caveats)
    if footnote:
        frame.footnote(traffic.notes)
    return ax
