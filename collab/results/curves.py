"""Splitting a table into curves, each named by what sets it apart from the others."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from collab.results import provenance

# For each column that can tell curves apart, how one of its values reads in a legend.
Wording = Mapping[str, Callable[[Any], str]]
# Left out of a label when the source already implies them.
_DETAILS = ("transport", "dtype")


@dataclass(frozen=True, eq=False)
class Curve:
    """The rows that belong on one line, and the values that they share."""

    label: str
    key: dict[str, Any]
    rows: pd.DataFrame


def split(table: pd.DataFrame, meta: provenance.Meta, wording: Wording) -> list[Curve]:
    """The curves in order of first appearance. No two have the same label."""
    wording = {"source": str, **wording}
    columns = [name for name in wording if name in table]
    groups = table.groupby(columns, sort=False, dropna=False, observed=True)
    keyed = [({name: rows[name].iloc[0] for name in columns}, rows) for _, rows in groups]
    words = pd.DataFrame(
        [{name: "" if pd.isna(v) else wording[name](v) for name, v in k.items()} for k, _ in keyed]
    )
    shown = [name for name in columns if words[name].nunique() > 1]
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
