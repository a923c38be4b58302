"""A trace in Chrome's Trace Event Format, which Perfetto opens.

Each rank is a process. Slices on one of its threads must nest, so calls that overlap are spread
over several threads.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import pandas as pd

from collab.results.trace.events import SPAN, lanes, messages, names

Record = dict[str, Any]
# Times are whole eighths of a microsecond. Those add exactly, so rounding cannot break nesting.
_TICK = 0.125
_MOMENTS = ["start", "begun", "matched", "end"]
_PHASES = ("queued", "waiting", "transfer")
_DETAILS = ("bytes", "bytes_sent", "modelled", "group", "call", "transport", "label", "caller")
_FIRST_CALL_THREAD = 1_000_000


def to_json(table: pd.DataFrame, notes: Sequence[str]) -> bytes:
    table = table.assign(name=names(table))
    table[_MOMENTS] = ((table[_MOMENTS] - table["start"].min()) * 1e6 / _TICK).round() * _TICK
    table["end"] = table["end"].clip(lower=table["matched"] + 2 * _TICK)  # room for an arrow
    table["tid"] = _threads(table)
    table = table.sort_values(["start", "end"], ascending=[True, False])
    marks = [{"ph": "i", "s": "g", "name": note, "ts": 0, "pid": 0, "tid": 0} for note in notes]
    document = {
        "traceEvents": [*_names(table), *marks, *_slices(table), *_flows(table)],
        "displayTimeUnit": "ms",
        "otherData": {"notes": " ".join(notes)},
    }
    # Perfetto shows a \u escape as it stands.
    text = json.dumps(document, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="replace")


def _threads(table: pd.DataFrame) -> pd.Series:
    """A rank's spans come first, on one thread where they nest, and then its calls."""
    parts = []
    for _, events in table.groupby("rank"):
        is_span = events["op"] == SPAN
        spans = events[is_span]
        crossing = lanes(spans[~_nests(spans)]) + 1
        parts.append(crossing.reindex(spans.index, fill_value=0))
        parts.append(lanes(events[~is_span]) + _FIRST_CALL_THREAD)
    lane = pd.concat(parts).reindex(table.index)
    # Perfetto takes a thread whose number is its process's for the main one, so none is.
    return table.groupby([table["rank"], lane]).ngroup() + table["rank"].max() + 2


def _nests(spans: pd.DataFrame) -> pd.Series:
    """False for a span that outlasts the one it began in, as one from another thread can."""
    ordered = spans.sort_values(["start", "end"], ascending=[True, False])
    open_until: list[float] = []
    fits = []
    for start, end in zip(ordered["start"], ordered["end"], strict=True):
        while open_until and open_until[-1] <= start:
            open_until.pop()
        fits.append(not open_until or end <= open_until[-1])
        if fits[-1]:
            open_until.append(end)
    return pd.Series(fits, index=ordered.index, dtype=bool).reindex(spans.index)


def _process(rank: int) -> int:
    return rank + 1  # to Perfetto, process 0 is the kernel's idle task


def _names(table: pd.DataFrame) -> Iterator[Record]:
    threads = table.drop_duplicates("tid").sort_values("tid")
    for rank in threads["rank"].unique().tolist():
        about = {"ph": "M", "pid": _process(rank)}
        yield {**about, "name": "process_name", "args": {"name": f"rank {rank}"}}
        yield {**about, "name": "process_sort_index", "args": {"sort_index": rank}}
    for rank, thread, op in zip(threads["rank"], threads["tid"], threads["op"], strict=True):
        about = {"ph": "M", "pid": _process(rank), "tid": thread}
        yield {**about, "name": "thread_name", "args": {"name": "spans" if op == SPAN else "calls"}}


def _slices(table: pd.DataFrame) -> Iterator[Record]:
    event: Any
    for event in table.itertuples(index=False):
        place = {"ph": "X", "pid": _process(event.rank), "tid": event.tid}
        whole = {**place, "ts": event.start, "dur": event.end - event.start}
        if event.op == SPAN:
            yield {**whole, "cat": SPAN, "name": event.label}
            continue
        details = {name: value for name in _DETAILS if (value := getattr(event, name)) != ""}
        if event.peer >= 0:
            details["peer"] = event.peer
        if event.link:
            details["emulated_link"] = event.link
        yield {**whole, "cat": "call", "name": event.name, "args": details}
        moments = (event.start, event.begun, event.matched, event.end)
        for name, (start, end) in zip(_PHASES, pairwise(moments), strict=True):
            if end > start:
                yield {**place, "cat": "phase", "name": name, "ts": start, "dur": end - start}


def _flows(table: pd.DataFrame) -> Iterator[Record]:
    """An arrow for each message. Each end lies just inside a transfer, so as to bind to it."""
    message: Any
    for message in messages(table).itertuples(index=False):
        arrives = message.end_recv - _TICK
        # An arrow may not go back in time, as it would if the sender was slow to see the match.
        leaves = min(message.matched_send + _TICK, arrives - _TICK)
        if leaves > message.start_send:
            flow = {"cat": "message", "name": "message", "id": message.call}
            sender = {"pid": _process(message.rank_send), "tid": message.tid_send}
            receiver = {"pid": _process(message.rank_recv), "tid": message.tid_recv}
            yield {**flow, **sender, "ph": "s", "ts": leaves}
            yield {**flow, **receiver, "ph": "f", "bp": "e", "ts": arrives}
