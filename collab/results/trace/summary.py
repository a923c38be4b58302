"""Totals of a trace: by operation and size, and by pair of ranks."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from collab.costs.bandwidth import algorithm_bandwidth, bus_bandwidth
from collab.results.trace.events import SPAN, parse_sends


def trimmed_mean(values: Any) -> float:
    """The mean without the lowest and the highest tenth, rounded as DeepSpeed does."""
    ordered = np.sort(values)
    cut = round(0.1 * len(ordered))
    return float(ordered[cut : len(ordered) - cut].mean()) if len(ordered) else np.nan


def by_operation(table: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """A row for each operation and size. A call's latency is the mean over its ranks."""
    calls = table[table["op"] != SPAN]
    differing = [
        name
        for name in ("source", "group", "transport", "link")
        if name in table and calls[name].nunique() > 1
    ]
    axis, caller = ([name] if (calls[name] != "").any() else [] for name in ("mesh_axis", "caller"))
    keys = list(dict.fromkeys([*by, *axis, "op", "bytes", "group_size", *differing, *caller]))
    if "label" in by:
        # A span belongs to no call, so each counts by itself.
        calls = table.assign(call=table["call"].where(table["op"] != SPAN, -1 - table.index))
    each = calls.groupby([*keys, "call"], dropna=False)[["latency", "waited"]].mean() * 1e3
    alike = each.groupby(keys, dropna=False)
    rows = pd.DataFrame(
        {
            "count": alike.size(),
            "total_ms": alike["latency"].sum(),
            "waited_ms": alike["waited"].sum(min_count=1),
            "latency_ms": alike["latency"].agg(trimmed_mean),
        }
    ).reset_index()
    if axis and "rank" not in by:
        ranks = calls.groupby(keys, dropna=False)["rank"].nunique().to_numpy()
        total = calls.groupby(keys, dropna=False)["latency"].sum().to_numpy() * 1e3
        rows.insert(len(keys) + 2, "ms_per_rank", total / ranks)
    moved = rows["bytes"].where(rows["bytes"] > 0)
    seconds, sizes = rows["latency_ms"] / 1e3, rows["group_size"].clip(lower=1)
    rows["algbw_gb_s"] = list(map(algorithm_bandwidth, moved, seconds))
    rows["busbw_gb_s"] = list(map(bus_bandwidth, rows["op"], moved, seconds, sizes))
    return rows


def by_pair(table: pd.DataFrame, ranks: Sequence[int]) -> pd.DataFrame:
    """Bytes from the rank of each row to the rank of each column."""
    totals: Counter[tuple[int, int]] = Counter()
    for (sender, sends), times in Counter(zip(table["rank"], table["sends"], strict=True)).items():
        for receiver, size in parse_sends(sends):
            totals[sender, receiver] += times * size
    everyone = sorted({*ranks, *(receiver for _, receiver in totals)})
    place = {rank: index for index, rank in enumerate(everyone)}
    matrix = np.zeros((len(everyone), len(everyone)), np.int64)
    for (sender, receiver), total in totals.items():
        matrix[place[sender], place[receiver]] = total
    return pd.DataFrame(matrix, pd.Index(everyone, name="from"), pd.Index(everyone, name="to"))


def modelled_note(table: pd.DataFrame) -> str:
    """Which of the bytes were not counted, and how they were arrived at."""
    sent = table[table["bytes_sent"] > 0]
    modelled = sent[sent["modelled"]]
    if modelled.empty:
        return "Every byte was counted as it was sent."
    share = modelled["bytes_sent"].sum() / sent["bytes_sent"].sum()
    part = "All" if len(modelled) == len(sent) else f"{min(max(share, 0.01), 0.99):.0%} of the"
    return (
        f"{part} bytes are modelled: the library does not say how it moves "
        f"{', '.join(sorted(set(modelled['op'])))}, so the textbook algorithm is assumed."
    )
