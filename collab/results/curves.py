"""Splitting a table into curves, each named by what sets it apart from the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from collab.costs import format_bytes
from collab.results import provenance

# For each column that can tell curves apart, how one of its values reads in a legend.
WORDING: dict[str, Callable[[Any], str]] = {
    "source": str,
    "method": str,
    "workload": str,
    "collective": str,
    "lr": lambda rate: f"lr {rate:g}",
    "world_size": lambda n: provenance.count(int(n), "rank"),
    "bytes": format_bytes,
    "transport": str,
    "link": lambda link: link and f"emulated {link}",
    "dtype": str,
    "redop": lambda op: "" if op == "none" else op,
    "root": lambda root: f"root {root:g}" if root >= 0 else "",
    "manner": str,
    "run": lambda run: f"run {run:g}" if run > 1 else "",
    "model": lambda model: "model" if model else "",
}
# The columns that say how another tool's test was run.
TEST_SETTINGS = ("dtype", "redop", "root", "manner")
# Left out of a label when the source already implies them.
_DETAILS = ("transport", "dtype")
# Left out of a label unless two curves would then read the same.
_TIE_BREAKERS = ("redop", "root")


@dataclass(frozen=True, eq=False)
class Curve:
    """The rows that belong on one line, and the values that they share."""

    label: str
    key: dict[str, Any]
    rows: pd.DataFrame


def bandwidth_curves(table: pd.DataFrame, meta: provenance.Meta, along: str) -> list[Curve]:
    """The curves of a bandwidth table, within each of which only the column `along` varies."""
    return split(table, meta, [name for name in WORDING if name not in (along, "workload", "lr")])


def split(table: pd.DataFrame, meta: provenance.Meta, by: Sequence[str]) -> list[Curve]:
    """A curve for each source and each value of the columns `by`. No two have the same label."""
    columns = [name for name in WORDING if name in table and name in ("source", *by)]
    groups = table.groupby(columns, sort=False, dropna=False, observed=True)
    keyed = [({name: rows[name].iloc[0] for name in columns}, rows) for _, rows in groups]
    words = pd.DataFrame(
        [{name: "" if pd.isna(v) else WORDING[name](v) for name, v in k.items()} for k, _ in keyed]
    )
    shown = [name for name in columns if words[name].nunique() > 1]
    for detail in _TIE_BREAKERS:
        rest = [name for name in shown if name != detail]
        if rest and words.duplicated(rest).sum() == words.duplicated(shown).sum():
            shown = rest
    if "source" in shown:
        rest = [name for name in shown if name != "source"]
        machines = {provenance.default_name(part) for part in provenance.sources(meta).values()}
        if len(machines) == 1 and rest and not words.duplicated(rest).any():
            shown = rest
        else:
            within = words.groupby("source").nunique().max()
            shown = [name for name in shown if name not in _DETAILS or within[name] > 1]
    labels: list[str] = []
    for _, row in words.iterrows():
        label = ", ".join(filter(None, row[shown])) or row["method"]
        labels.append(provenance.unused_name(label, labels))
    return [Curve(label, key, rows) for label, (key, rows) in zip(labels, keyed, strict=True)]
