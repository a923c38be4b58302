"""Who kept whom waiting. Only durations are compared, so the ranks' clocks need not agree."""

from collections.abc import Sequence

import pandas as pd

from collab.costs import format_seconds
from collab.costs.collectives import COLLECTIVES
from collab.costs.units import name_ranks
from collab.results.provenance import count
from collab.results.trace import pipelines
from collab.results.trace.events import MESSAGES, SPAN
from collab.results.trace.summary import trimmed_mean

# No rank can finish one of these before the last has joined.
_ALL_WAIT = ["barrier"] + [
    name
    for name, row in COLLECTIVES.items()
    if row.algorithms and not (row.from_root or row.to_root)
]
_NOISE_MS = 1.0
_BEYOND_CHANCE = 4  # times the scatter of the most punctual rank
_HICCUP_MS = 100  # for about as long, a busy machine can keep any process off its core
_FEW_CALLS = 3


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
        "Left out, because they ran in lockstep: {}.": whole & ~known,
        "Waits inferred from how long each rank took: {}.": whole & known & inferred,
    }
    notes = [
        words.format(count(calls["call"][chosen].nunique(), "call"))
        for words, chosen in reasons.items()
        if chosen.any()
    ]
    return calls[whole & known], notes


def _lateness(calls: pd.DataFrame) -> pd.Series:
    """How long after the first rank each one reached each call: the first waits longest."""
    return calls.groupby("call")["wait"].transform("max") - calls["wait"]


def by_rank(calls: pd.DataFrame, ranks: Sequence[int]) -> pd.DataFrame:
    waited = calls["wait"] - calls.groupby("call")["wait"].transform("min")
    late, rank = _lateness(calls), calls["rank"]
    # Some rank is last in every call, and where all arrive about together it is so by chance.
    long_wait = (late > _NOISE_MS) & (late >= late.max() / 2)
    rows = pd.DataFrame(
        {
            "calls": waited.groupby(rank).size(),
            "times_last": ((waited == 0) & long_wait).groupby(rank).sum(),
            "late_ms": late.groupby(rank).sum(),
            "waited_ms": waited.groupby(rank).sum(),
            "mean_waited_ms": waited.groupby(rank).agg(trimmed_mean),
        }
    )
    return rows.reindex(pd.Index(ranks, name="rank"), fill_value=0).reset_index()


def verdict(
    table: pd.DataFrame, calls: pd.DataFrame, ranks: Sequence[int]
) -> tuple[list[int], str, bool]:
    """The late ranks, the words for that, and whether there is a pipeline.

    Calls among the stages of a pipeline blame nobody: the stages are judged by their work.
    """
    found = list(pipelines.find(table))
    for stages in found:
        sharers = calls["rank"].isin(stages.index).groupby(calls["call"]).transform("sum")
        calls = calls[sharers < 2]
    rows = by_rank(calls, ranks)
    late = late_ranks(calls, rows)
    words = [finding(rows, late)] if late or not found else []
    if found:
        slow = pd.concat([_slow_stages(stages) for stages in found])
        late = sorted({*late, *map(int, slow.index)})
        words.append(_about_pipelines(found, slow))
    return late, " ".join(words), bool(found)


def _slow_stages(stages: pd.DataFrame) -> pd.DataFrame:
    work = stages["seconds"].dropna()
    stages = stages.assign(typical=pd.Series({r: work.drop(r).median() for r in work.index}))
    excess = stages["seconds"] - stages["typical"]
    is_slow = stages["seconds"] > stages["slow_at"] * stages["typical"]
    return stages[is_slow & (excess * 1e3 > _NOISE_MS * stages["passes"])]


def _about_pipelines(found: Sequence[pd.DataFrame], slow: pd.DataFrame) -> str:
    who = name_ranks({rank for stages in found for rank in stages.index}, " and ").capitalize()
    words = f"{who} form {'a pipeline' if len(found) == 1 else count(len(found), 'pipeline')}"
    if slow.empty:
        return (
            f"{words}, and no stage stands out as slow. The waits between stages are the bubble, "
            "which comes of filling and draining."
        )
    slowest = slow.nlargest(1, "seconds").iloc[0]
    own, typical = (format_seconds(slowest[name]) for name in ("seconds", "typical"))
    what = "is a slow stage: it worked for" if len(slow) == 1 else "are slow stages, with up to"
    who = name_ranks(slow.index, " and ").capitalize()
    return f"{words}. {who} {what} {own}, against {typical} on a typical other one."


def late_ranks(calls: pd.DataFrame, rows: pd.DataFrame) -> list[int]:
    """The ranks that kept others waiting far longer than they waited themselves.

    A rank that only passes on another's delay has waited too, and so is not among them.
    """
    excess = rows["late_ms"] - rows["waited_ms"]
    stands_out = (excess > rows["waited_ms"]) & (excess > max(_NOISE_MS, excess.max() / 2))
    return [int(rank) for rank in rows["rank"][stands_out] if _beyond_chance(calls, rank)]


def _beyond_chance(calls: pd.DataFrame, rank: int) -> bool:
    """Whether a rank's lateness far exceeds the scatter of the most punctual rank's."""
    by_rank = _lateness(calls).groupby(calls["rank"])
    own, punctual = by_rank.get_group(rank), by_rank.get_group(by_rank.sum().idxmin())
    lead = own.sum() - punctual.sum()
    if len(own) > _FEW_CALLS and own.max() < _HICCUP_MS:
        lead -= own.max()
    return bool(lead > max(_BEYOND_CHANCE * (punctual**2).sum() ** 0.5, _NOISE_MS))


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
