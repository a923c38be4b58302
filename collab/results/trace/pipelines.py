"""Finding the pipelines in a trace, and how much each of their stages worked.

A pipeline's ranks wait for each other however well it is balanced, so waits cannot tell a slow
stage. Its work can.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from collab.results.trace.events import SPAN, messages

STATED_WAIT = "stated wait"  # the span of a stage that sleeps in place of computing
_ACTION = r"[FBW]\d+(\.\d+)?"
# A stage is slow at so many times the others' work. Gaps miss what follows a rank's last call,
# such as weight gradients that were put off, which may be a third of it.
_SLOW_BY_SPANS, _SLOW_BY_GAPS = 1.3, 1.6
_MOSTLY = 0.6  # a library may begin with a few exchanges of its own


def action_spans(table: pd.DataFrame) -> pd.DataFrame:
    """The spans, such as F3, with which collab's Pipeline marks its actions."""
    return table[(table["op"] == SPAN) & table["label"].str.fullmatch(_ACTION)]


def find(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """For each pipeline, by rank: `seconds` of work, the number of `passes`, and `slow_at`."""
    spans, everything = action_spans(table), messages(table)
    everything = everything[everything["rank_send"] != everything["rank_recv"]]
    for _, sent in everything.groupby("group_send"):
        for chain in _chains(sent):
            own = spans[spans["rank"].isin(chain)].groupby("rank")["seconds"]
            if own.ngroups == len(chain):
                yield pd.DataFrame(
                    {"seconds": own.sum(), "passes": own.size(), "slow_at": _SLOW_BY_SPANS}
                )
            elif (stages := _from_gaps(table, sent, chain)) is not None:
                yield stages


def _chains(sent: pd.DataFrame) -> Iterator[list[int]]:
    """Ranks in a row, or in a ring, of which each gets replies from the next."""
    ways: dict[Any, pd.DataFrame] = dict(
        list(sent.sort_values("start_send").groupby(["rank_send", "rank_recv"]))
    )
    forward = [pair for pair in ways if _is_forward(ways[pair], ways.get(pair[::-1]))]
    seen: set[int] = set()
    for first, _ in sorted(forward, key=lambda pair: ways[pair]["start_send"].iloc[0]):
        chain = [first]
        while following := [b for a, b in forward if a == chain[-1] and b not in chain]:
            chain.append(following[0])
        neighbours = {frozenset(pair) for pair in zip(chain, [*chain[1:], first], strict=True)}
        touching = {frozenset(pair) for pair in ways if set(pair) & set(chain)}
        if touching <= neighbours and seen.isdisjoint(chain):
            seen.update(chain)
            yield chain


def _is_forward(there: pd.DataFrame, back: pd.DataFrame | None) -> bool:
    """In an exchange both ranks send at once. A reply leaves only after its message has come."""
    if there["label_send"].str.fullmatch(r"F\d+(\.\d+)?").any():
        return True
    if back is None:
        return False
    n = min(len(there), len(back))
    replies = back["start_send"].to_numpy()[:n] > there["matched_recv"].to_numpy()[:n]
    return bool(replies.mean() > _MOSTLY)


def _from_gaps(table: pd.DataFrame, sent: pd.DataFrame, chain: list[int]) -> pd.DataFrame | None:
    """Without spans, work is the time between a rank's waits while the pipeline is not empty."""
    out, back = (sent[sent[end] == chain[0]] for end in ("rank_send", "rank_recv"))
    changes = pd.concat([pd.Series(1, out["start_send"]), pd.Series(-1, back["end_recv"])])
    in_flight = changes.sort_index().cumsum()
    if len(chain) == 2 and in_flight.max() < 2:  # as with any client and its server
        return None
    moments, is_empty = in_flight.index.to_numpy(), in_flight.to_numpy() == 0
    empty = moments[is_empty]
    calls, work = table[table["op"] != SPAN], {}
    for rank in chain:
        own = calls[calls["rank"] == rank]
        issues = pd.Series(own["start"].to_numpy(), own["start"])
        waits = pd.Series(own["end"].to_numpy(), own["start"] + own["awaited"].fillna(0))
        stops = pd.concat([issues, waits]).sort_index()  # until when, by since when
        begins, ends = (
            stops.clip(lower=stops.index.to_numpy()).cummax().to_numpy()[:-1],
            stops.index[1:],
        )
        # While the pipeline is empty, a rank may be between steps, or between cells.
        was_empty = np.concatenate([[True], is_empty])[np.searchsorted(moments, ends)]
        empties = np.searchsorted(empty, ends, "right") - np.searchsorted(empty, begins)
        work[rank] = (ends.to_numpy() - begins).clip(0)[~was_empty & (empties == 0)].sum()
    # That leaves out the first rank's first forward and last backward pass of each step.
    counted = len(out) - len(empty)
    work[chain[0]] *= len(out) / counted if counted > 0 else np.nan
    return pd.DataFrame({"seconds": work, "passes": len(out) + len(back), "slow_at": _SLOW_BY_GAPS})
