"""The tokens of each rank as a bar, with a piece for each of its experts."""

from itertools import cycle
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from collab.results import provenance
from collab.results.plots.colours import BLACK, BLUE, GREEN, GREY, ORANGE, PINK, WINE
from collab.results.plots.frame import Frame, literal
from collab.results.provenance import Meta

_GROUP_WIDTH = 0.8
_MOST_NUMBERED_BARS = 24


def draw(sources: dict[str, pd.DataFrame], meta: Meta, ax: Axes | None, *, footnote: bool) -> Axes:
    """See `ExpertLoadResult.plot`. The sources' bars stand side by side."""
    frame = Frame(ax)
    ax, width = frame.ax, _GROUP_WIDTH / len(sources)
    totals = {name: table.groupby("rank").sum() for name, table in sources.items()}
    tallest = max((ranks["tokens"] + ranks["dropped"]).max() for ranks in totals.values())
    numbered = sum(map(len, totals.values())) <= _MOST_NUMBERED_BARS
    keys: list[Patch | Line2D] = []
    colours = cycle([BLUE, ORANGE, GREEN, PINK, WINE])
    for place, ((name, table), colour) in enumerate(zip(sources.items(), colours, strict=False)):
        shift, ranks = (place + 0.5) * width - _GROUP_WIDTH / 2, totals[name]
        look: dict[str, Any] = {"width": 0.9 * width, "edgecolor": colour}
        below = table.groupby("rank")["tokens"].cumsum() - table["tokens"]
        fill = to_rgba(colour, 0.45)
        pieces = ax.bar(table["rank"] + shift, table["tokens"], bottom=below, color=fill, **look)
        if numbered:
            numbers = table["expert"].map("{:.0f}".format).where(table["tokens"] > tallest / 20, "")
            ax.bar_label(pieces, numbers.tolist(), label_type="center", fontsize=frame.size - 3)
        x = ranks.index + shift
        ax.bar(x, ranks["dropped"], bottom=ranks["tokens"], fill=False, hatch="///", **look)
        even = (ranks["tokens"] + ranks["dropped"]).mean()
        ax.axhline(even, color=BLACK, linestyle="--", linewidth=1)
        label = literal(name) if len(sources) > 1 else "computed"
        keys.append(Patch(facecolor=fill, edgecolor=colour, label=label))

    if any(ranks["dropped"].any() for ranks in totals.values()):
        keys.append(Patch(fill=False, edgecolor=GREY, hatch="///", label="dropped"))
    keys.append(Line2D([], [], color=BLACK, linestyle="--", linewidth=1, label="an even share"))
    ax.xaxis.set_major_locator(MaxNLocator(16, integer=True, min_n_ticks=1))
    ax.set(xlabel="Rank", ylabel="Tokens routed to its experts", ylim=(0, 1.25 * max(tallest, 1)))
    ax.grid(False, axis="x")
    frame.title("The load on each rank of a mixture of experts")
    frame.legend(keys)
    if footnote:
        how = "One forward pass. A bar has a piece for each expert" + ", with its number" * numbered
        frame.footnote([f"{how}.", *provenance.describe(meta)])
    return ax
