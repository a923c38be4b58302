"""Joining the ranks' logs into one trace, on one clock."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from collab.costs import format_seconds
from collab.costs.units import name_ranks
from collab.results.provenance import count
from collab.results.trace.events import SPAN, format_sends, with_moments
from collab.results.trace.result import TraceResult

_DTYPES = {
    **dict.fromkeys(("rank", "bytes", "bytes_sent", "group_size"), "int64"),
    **dict.fromkeys(("start", "seconds", "queued", "waited"), "float64"),
    "modelled": "bool",
    "peer": "Int64",
}


def from_logs(
    logs: Sequence[tuple[Sequence[tuple[Any, ...]], int]],
    fields: Sequence[str],
    hosts: Sequence[str],
    environment: Mapping[str, Any],
) -> TraceResult:
    """`logs` has each rank's events, as tuples of `fields`, and the number that it dropped."""
    rows = [(rank, *event) for rank, (events, _) in enumerate(logs) for event in events]
    table = pd.DataFrame(rows, columns=["rank", *fields]).astype(_DTYPES)
    texts = {sends: format_sends(sends) for sends in set(table["sends"])}
    table["sends"] = [texts[sends] for sends in table["sends"]]

    dropped = [number for _, number in logs]
    notes = [_dropped_note(dropped)] if any(dropped) else []
    if len(set(hosts)) > 1 and rows:
        notes += _align_clocks(table, hosts)
    started = float(table["start"].min()) if rows else None
    table["start"] -= started or 0.0
    table = table.sort_values(["start", "rank"], ignore_index=True)
    numbers = pd.factorize(table["call"].where(table["op"] != SPAN))[0]
    table["call"] = numbers.astype("int64")
    meta = {"environment": dict(environment), "started": started, "dropped": dropped}
    return TraceResult(table, {"kind": "trace", **meta, "notes": notes})


def _dropped_note(dropped: Sequence[int]) -> str:
    ranks = name_ranks([rank for rank, number in enumerate(dropped) if number], " and ")
    return (
        f"The log was full, so {ranks} dropped the oldest {count(sum(dropped), 'event')}: "
        "raise capacity in comm.log.start() to keep them."
    )


def _align_clocks(table: pd.DataFrame, hosts: Sequence[str]) -> list[str]:
    """Shift each host's times, and say so. All ranks see the last one reach a call at once."""
    host = table["rank"].map(dict(enumerate(hosts)))
    calls = with_moments(table[table["op"] != SPAN])
    moment = calls["matched"].where(calls["waited"].notna(), calls["end"])
    offsets: dict[Any, float] = {host.iloc[0]: 0.0}
    while True:
        corrected = moment - host[calls.index].map(offsets)
        ahead = (moment - corrected.groupby(calls["call"]).transform("mean"))[corrected.isna()]
        found = ahead.groupby(host).median().dropna()
        if found.empty:
            break
        offsets.update(found.to_dict())
    shift = host.map(offsets)
    table["start"] -= shift.fillna(0.0)
    notes = []
    if len(offsets) > 1:
        largest = format_seconds(shift.abs().max())
        notes.append(f"The hosts' clocks, up to {largest} apart, were aligned on shared calls.")
    if apart := sorted(set(table["rank"][shift.isna()])):
        notes.append(
            f"No shared call ties the clock of {name_ranks(apart, ' and ')} to the others'."
        )
    return notes
