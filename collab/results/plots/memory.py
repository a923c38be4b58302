"""Each ZeRO stage's memory and traffic as bars, with the formulas marked across them."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from collab.results import provenance
from collab.results.plots.colours import BLACK, BLUE, GREEN, GREY, ORANGE
from collab.results.plots.frame import Frame
from collab.results.provenance import Meta

_STAGES = {
    0: ("stage 0: no shards", GREY),
    1: ("stage 1: Adam's state", ORANGE),
    2: ("stage 2: + gradients", GREEN),
    3: ("stage 3: + parameters", BLUE),
}
_GROUP_WIDTH = 0.8
_PALE = 0.25


def draw(table: pd.DataFrame, meta: Meta, ax: Axes | None, *, footnote: bool) -> Axes:
    """See `MemoryResult.plot`. `table` has the formulas' columns."""
    if table.duplicated(["stage", "world_size"]).any():
        raise ValueError(
            "a stage is here twice for one rank count: choose one with .where(source=...)"
        )
    frame = Frame(ax, height=7)
    top, bottom = frame.ax, frame.panel_beneath()
    counts, stages = sorted(set(table["world_size"])), sorted(set(table["stage"]))
    unit, name = (2**30, "GiB") if table["peak_bytes"].max() >= 2**32 else (2**20, "MiB")
    width, keys = _GROUP_WIDTH / len(stages), []
    for place, stage in enumerate(stages):
        rows = table[table["stage"] == stage]
        label, colour = _STAGES[stage]
        x = np.searchsorted(counts, rows["world_size"]) + (place + 0.5) * width - _GROUP_WIDTH / 2
        top.bar(x, rows["peak_bytes"] / unit, 0.85 * width, color=to_rgba(colour, _PALE))
        for panel, measured, formula in (
            (top, "held_bytes", "held_formula"),
            (bottom, "bytes_sent", "sent_formula"),
        ):
            panel.bar(x, rows[measured] / unit, 0.85 * width, color=colour, gid=measured)
            ends = (x - width / 2, x + width / 2)
            panel.hlines(rows[formula] / unit, *ends, color=BLACK, linewidth=2, gid=formula)
        keys.append(Patch(color=colour, label=label))

    bottom.set_xticks(range(len(counts)), [f"{n:.0f}" for n in counts])
    bottom.set_xlabel("Ranks")
    top.set_ylabel(f"Memory of a rank ({name})")
    bottom.set_ylabel(f"Sent in a step ({name})")
    top.margins(y=0.3)  # room for the legend
    for panel in (top, bottom):
        panel.set_ylim(bottom=0)
        panel.grid(False, axis="x")
    workload = provenance.shared_setting(meta, "workload")
    frame.title("ZeRO: memory for bandwidth" + (f", on {workload}" if workload else ""))
    peak = Patch(facecolor=to_rgba(GREY, _PALE), label="peak of the step")
    handles = [*keys, peak, Line2D([], [], color=BLACK, linewidth=2, label="formula")]
    top.legend(handles=handles, loc="upper center", ncols=3, fontsize=frame.size - 2, frameon=False)
    if footnote:
        gauge = provenance.shared_setting(meta, "gauge")
        how = f"Solid bars: growth of the {gauge or 'memory in use'} at the end of backward."
        frame.footnote([how, *provenance.describe(meta)])
    return top
