"""What the views of a trace share: the phases of an event, messages, and lanes."""

import heapq
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from collab.costs.collectives import RECV, SEND

SPAN = "span"
MESSAGES = (SEND.name, RECV.name)


def with_moments(table: pd.DataFrame) -> pd.DataFrame:
    """Add when each event left the queue (`begun`), had all its ranks (`matched`) and ended."""
    end = table["start"] + table["seconds"]
    begun = np.minimum(table["start"] + table["queued"], end)
    matched = np.minimum(begun + table["waited"].fillna(0.0), end)
    return table.assign(begun=begun, matched=matched, end=end, latency=end - begun)


def names(calls: pd.DataFrame) -> pd.Series:
    """Such as "allreduce", or on a mesh "allreduce on tp"."""
    return calls["op"].where(calls["mesh_axis"] == "", calls["op"] + " on " + calls["mesh_axis"])


def format_sends(sends: Iterable[tuple[int, int]]) -> str:
    """(destination, bytes) pairs as text, such as "1:4096 2:4096", which any file can hold."""
    return " ".join(f"{destination}:{size}" for destination, size in sends)


def parse_sends(text: str) -> Iterator[tuple[int, int]]:
    for pair in text.split():
        destination, _, size = pair.partition(":")
        yield int(destination), int(size)


def messages(table: pd.DataFrame) -> pd.DataFrame:
    """One row for each message with both ends logged, its columns ending in _send and _recv."""
    sends, receives = (table[table["op"] == op] for op in MESSAGES)
    return sends.merge(receives, on="call", suffixes=("_send", "_recv"))


def lanes(events: pd.DataFrame) -> pd.Series:
    """The lowest lane for each event in which it overlaps no other. Nested ones get their depth."""
    ordered = events.sort_values(["start", "end"], ascending=[True, False])
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    chosen = []
    for start, end in zip(ordered["start"].tolist(), ordered["end"].tolist(), strict=True):
        while busy and busy[0][0] <= start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lane = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (end, lane))
        chosen.append(lane)
    return pd.Series(chosen, index=ordered.index, dtype=int).reindex(events.index)
