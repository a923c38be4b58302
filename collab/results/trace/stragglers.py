"""Who kept whom waiting. Only durations are compared, so the ranks' clocks need not agree."""

from collections.abc import Sequence

import pandas as pd

from collab.costs import format_seconds
from collab.costs.units import name_ranks
from collab.results.provenance import count
from collab.results.trace.events import MESSAGES, SPAN
from collab.results.trace.summary import trimmed_mean

# No rank can finish one of these before the last has joined.
_ALL_WAIT = ("allreduce", "allgather", "allgatherv", "alltoall", "reduce_scatter", "barrier")
_NOISE_MS = 1.0


def comparable_calls(table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """The calls that all their ranks logged, with each rank's `wait`; and notes on the rest."""
    calls = table[(table["op"] != SPAN) & (table["group_size"] > 1)]
    calls = calls[calls["peer"] != calls["rank"]]
    expected = calls["group_size"].where(~calls["op"].isin(MESSAGES), 2)
    whole = calls.groupby("call")["rank"].transform("size") == expected
    # Without checks the wait is not measured, and NCCL does its waiting on the GPU.
    hidden = calls["waited"].isna() | calls["transport"].str.contains("nccl")
    inferred = hidden & calls["op"].isin(_ALL_WAIT)
    calls = calls.assign(wait=calls["latency"].where(inferred, calls["waited"]) * 1e3)
    known = calls["wait"].notna().groupby(calls["call"]).transform("all")
    reasons = {
        "Left out, because some rank did not log them: {}.": ~whole,
        "Left out, because checks were off: {}.": whole & ~known,
        "Waits inferred from how long each rank took: {}.": whole & known & inferred,
    }
    notes = [
        words.format(count(calls["call"][chosen].nunique(), "call"))
        for words, chosen in reasons.items()
        if chosen.any()
    ]
    return calls[whole & known], notes


def by_rank(calls: pd.DataFrame, ranks: Sequence[int]) -> pd.DataFrame:
    """The last rank to reach a call is the one that waits least in it."""
    waits = calls.groupby("call")["wait"]
    waited, late = calls["wait"] - waits.transform("min"), waits.transform("max") - calls["wait"]
    rank = calls["rank"]
    rows = pd.DataFrame(
        {
            "calls": waited.groupby(rank).size(),
            "times_last": ((waited == 0) & (late > 0)).groupby(rank).sum(),
            "late_ms": late.groupby(rank).sum(),
            "waited_ms": waited.groupby(rank).sum(),
            "mean_waited_ms": waited.groupby(rank).agg(trimmed_mean),
        }
    )
    return rows.reindex(pd.Index(ranks, name="rank"), fill_value=0).reset_index()


def late_ranks(rows: pd.DataFrame) -> list[int]:
    """Those far more often waited for than waiting. One that only passes a delay on is neither."""
    excess = rows["late_ms"] - rows["waited_ms"]
    stands_out = (excess > rows["waited_ms"]) & (excess > max(_NOISE_MS, excess.max() / 2))
    return [int(rank) for rank in rows["rank"][stands_out]]


def finding(rows: pd.DataFrame, late: Sequence[int]) -> str:
    if not late:
        longest = format_seconds(rows["waited_ms"].max() / 1e3)
        words = f"No rank stands out as late. The most that any rank waited in all is {longest}."
        lateness = rows.set_index("rank")["late_ms"].nlargest(2)
        if (lead := lateness.iloc[0] - lateness.iloc[-1]) > _NOISE_MS:
            by = format_seconds(lead / 1e3)
            words += f" The latest is rank {lateness.index[0]}, by {by} more than the next."
        return words
    chosen = rows[rows["rank"].isin(late)]
    behind = format_seconds(chosen["late_ms"].max() / 1e3)
    who = name_ranks(late, " and ").capitalize()
    if len(late) > 1:
        return f"{who} are late: they reached their calls up to {behind} in all after the first."
    calls = count(int(chosen["calls"].iloc[0]), "call")
    waited = format_seconds(chosen["waited_ms"].iloc[0] / 1e3)
    return f"{who} is late: over {calls} it was {behind} behind the first, and waited {waited}."
