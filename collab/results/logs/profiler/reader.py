"""From files and folders to one trace: whose each file is, and which belong together."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from collab.costs.units import name_ranks
from collab.results.logs.profiler import recording as recordings, timeline
from collab.results.logs.profiler.recording import Recording
from collab.results.logs.profiler.stream import is_trace
from collab.results.trace import TraceResult
from collab.results.trace.events import SPAN

_MOST_RANKS = 2**20


def read_traces(paths: Sequence[Path]) -> TraceResult:
    """`paths` are the files of one run, or folders that hold them."""
    name = f"{paths[0]}{f' and {len(paths) - 1} more' if paths[1:] else ''}"
    with _about(name):
        files = [file for path in paths for file in _files(path)]
    found = []
    for file in files:
        with _about(file):
            found.append(recordings.read(file))
    with _about(name):
        trace, problems = _joined(found)
    trace.meta |= {"file": paths[0].name, "tool": "torch.profiler"}
    if problems := list(dict.fromkeys(problems)):
        trace.meta["problems"] = problems
        shown = problems[:5] + [f"{len(problems) - 5} more are in meta['problems']"] * (
            len(problems) > 5
        )
        trace.meta["notes"] += shown
        warnings.warn(f"{name}: {'. '.join(shown)}", stacklevel=3)
    return trace


@contextmanager
def _about(name: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    except (TypeError, LookupError, AttributeError, OverflowError) as error:
        raise ValueError(
            f"{name}: it is not as torch.profiler writes a trace ({error!r})"
        ) from error


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    named = (file for file in path.rglob("*") if file.name.lower().endswith((".json", ".gz")))
    if not (files := sorted(filter(is_trace, named))):
        raise ValueError("this folder holds no trace of torch.profiler (.json or .json.gz)")
    return files


def _joined(found: list[Recording]) -> tuple[TraceResult, list[str]]:
    problems = [p for r in found if r.start > r.end for p in r.problems]
    if not (found := [recording for recording in found if recording.start <= recording.end]):
        raise ValueError(problems[0] if problems else "it has no events")
    by_rank = _by_rank(found, problems)
    sizes = {int(r.job["world_size"]): r.path.name for r in found if r.job.get("world_size")}
    if len(sizes) > 1:
        held = ", ".join(f"{file} of {size} ranks" for size, file in sizes.items())
        raise ValueError(f"these traces are of different runs: {held}. Give each run a folder")
    world_size = next(iter(sizes), max(by_rank) + 1)
    if not 0 <= min(by_rank) <= max(by_rank) < world_size <= _MOST_RANKS:
        raise ValueError(f"a job of {world_size} ranks cannot have {name_ranks(sorted(by_rank))}")
    if absent := [rank for rank in range(world_size) if rank not in by_rank]:
        who = name_ranks(absent) if len(absent) <= 16 else f"{len(absent):,} of the ranks"
        problems.append(f"There is no trace of {who}, so waits in calls with them are unknown")

    environment = _environment(found, world_size)
    traces = []
    for stretch in _stretches(by_rank):
        trace, faults = timeline.join(stretch, world_size, environment)
        problems += faults
        if len(stretch) < len(by_rank):
            problems.append("Some stretches of time lack a rank's trace, and so their waits")
        traces += [trace] if len(trace.table) else []
    if not traces:
        raise ValueError(". ".join(["it has neither calls nor annotations", *problems[:3]]))
    trace = _one_after_another(traces)
    if (trace.table["op"] == SPAN).all():
        problems.append("It has no calls of Gloo or NCCL")
    else:
        trace.meta["notes"].append("Waits are inferred from when the last rank began each call")
    return trace, problems


def _by_rank(found: list[Recording], problems: list[str]) -> dict[int, list[Recording]]:
    by_rank: dict[int, list[Recording]] = defaultdict(list)
    for recording in sorted(found, key=lambda r: (r.base + r.start, not r.is_whole)):
        name, rank = recording.path.name, recording.job.get("rank")
        if rank is None:
            named = re.search(r"rank[-_]?(\d+)", name, re.IGNORECASE)
            if not named and len(found) > 1:
                raise ValueError(
                    f"{name} does not say its rank: put it in the name, as in rank3.json"
                )
            rank = named[1] if named else 0
            problems.append("A trace that does not say its rank was given its name's, or else 0")
        earlier = by_rank[int(rank)]
        if earlier and earlier[-1].base + earlier[-1].end > recording.base + recording.start:
            if earlier[-1].start != recording.start and recording.is_whole:
                raise ValueError(
                    f"{earlier[-1].path.name} and {name} are both rank {rank} at the same time, "
                    "so they are of different runs. Give each run a folder"
                )
            problems.append(f"{name} repeats {earlier[-1].path.name}, and is left out")
        else:
            earlier.append(recording)
    return dict(sorted(by_rank.items()))


def _stretches(by_rank: dict[int, list[Recording]]) -> list[dict[int, Recording]]:
    """A schedule that repeats writes a file for each rank each time."""
    if len(set(map(len, by_rank.values()))) == 1:  # then the hosts' clocks do not matter
        return [
            dict(zip(by_rank, each, strict=True)) for each in zip(*by_rank.values(), strict=True)
        ]
    stretches: list[dict[int, Recording]] = []
    everything = [(rank, recording) for rank, own in by_rank.items() for recording in own]
    for rank, recording in sorted(everything, key=lambda pair: pair[1].base + pair[1].start):
        latest = stretches[-1] if stretches else {}
        overlaps = any(r.base + r.end > recording.base + recording.start for r in latest.values())
        if rank in latest or not overlaps:
            stretches.append({})
        stretches[-1][rank] = recording
    return stretches


def _environment(found: list[Recording], world_size: int) -> dict[str, Any]:
    environment: dict[str, Any] = {"world_size": world_size}
    if hosts := {recording.header.get("host_name") for recording in found} - {None}:
        environment["hosts"] = len(hosts)
    if gpus := found[0].header.get("deviceProperties"):
        environment["gpu"] = gpus[0].get("name")
    return environment


def _one_after_another(traces: list[TraceResult]) -> TraceResult:
    started, tables, calls = min(trace.meta["started"] for trace in traces), [], 0
    for trace in traces:
        table = trace.table
        numbers = table["call"].where(table["op"] == SPAN, table["call"] + calls)
        tables.append(
            table.assign(start=table["start"] + (trace.meta["started"] - started), call=numbers)
        )
        calls += int(table["call"].max()) + 1
    notes = list(dict.fromkeys(note for trace in traces for note in trace.meta["notes"]))
    if len(traces) > 1:
        notes.append(f"The profiler recorded {len(traces)} stretches, and nothing in between")
    meta = traces[0].meta | {"started": started, "notes": notes}
    return TraceResult(pd.concat(tables, ignore_index=True), meta)
