"""The model as HTML that needs no kernel, widget manager or network.

The page holds every point of the grid, and its script only looks them up. Where scripts do not
run, as in an untrusted notebook, the still picture stays in place.
"""

import base64
import json
from html import escape
from importlib.resources import files
from pathlib import Path

import pandas as pd

from collab.costs.units import format_gbit
from collab.results import export, provenance
from collab.results.plots.colours import BLACK, colours_of
from collab.results.result import Result


def _grid(result: Result, parts: tuple[str, ...]) -> dict[str, object]:
    table = result.complete_table()
    names, ranks, speeds = (table[key].unique() for key in ("method", "world_size", "link_gbit_s"))
    ranks, speeds = sorted(ranks), sorted(speeds)
    keys = ["method", "world_size", "link_gbit_s"]
    if len(table) != len(names) * len(ranks) * len(speeds) or table.duplicated(keys).any():
        return {}
    rows = table.set_index(keys).loc[pd.MultiIndex.from_product([names, ranks, speeds])]
    seconds = rows[[f"{part}_seconds" for part in parts]].map(lambda value: float(f"{value:.5g}"))
    colours = colours_of([str(name) for name in names])
    return {
        "methods": [str(name) for name in names],
        # The baseline takes the colour of the page's text, so that it shows on a dark theme.
        "colours": ["currentColor" if c == BLACK else c for c in colours],
        "ranks": [int(n) for n in ranks],
        "speeds": [float(speed) for speed in speeds],
        "links": [format_gbit(speed) for speed in speeds],
        "parts": parts,
        "seconds": seconds.to_numpy().reshape(len(names), len(ranks), len(speeds), -1).tolist(),
        "notes": " ".join(provenance.describe(result.meta)),
    }


def to_html(result: Result, parts: tuple[str, ...]) -> str:
    """`parts` name the columns of seconds. An incomplete grid, or several, get only the picture."""
    picture = base64.b64encode(export.content(result, Path("still.png"), "notebook", None, {}))
    still = (
        f'<img src="data:image/png;base64,{picture.decode()}" alt="{escape(result.alt_text())}" '
        'width="800" style="max-width: 100%; height: auto">'
    )
    if not (grid := _grid(result, parts)):
        return still
    script = files("collab.results.step_model").joinpath("sliders.js").read_text("utf-8")
    data = escape(json.dumps(grid, separators=(",", ":")))
    return (
        f'<div class="collab-step-model tex2jax_ignore mathjax_ignore" data-grid="{data}">'
        f"{still}<script>{script}</script></div>"
    )
