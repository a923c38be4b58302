"""From the tables that the readers find to one bandwidth result."""

import warnings
from collections import Counter
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from collab.arguments import require_count
from collab.costs.collectives import FORMULAS
from collab.results import storage
from collab.results.bandwidth import BandwidthResult, with_bandwidths
from collab.results.curves import TEST_SETTINGS
from collab.results.logs import bench, deepspeed, nccl_tests, osu, profiler
from collab.results.logs.identify import from_file_name, identify
from collab.results.logs.text import Line, LogTable, collective_named, read_lines
from collab.results.provenance import TOOLS

if TYPE_CHECKING:
    from collab.results.trace import TraceResult

_READERS = {
    nccl_tests.tables: ("algbw", "nThread", "Collective test"),
    osu.tables: ("(us)", "MB/s"),
    deepspeed.tables: ("Comm.",),
    bench.tables: (bench.TOOL,),
}
# If a log has no table of the collective that the caller names, one of its relatives will do.
_RELATIVES = ({"send", "recv", "sendrecv"}, {"alltoall", "alltoallv"})
_CURVE = ("method", "collective", "world_size", "transport", "link", *TEST_SETTINGS)


def _find_tables(lines: list[Line]) -> list[LogTable]:
    if not lines:
        raise ValueError("it is empty")
    text = "\n".join(line.text for line in lines)
    if f'"{storage.FORMAT}"' in text[:200]:
        raise ValueError("it is a saved result, not a log; open it with collab.load")
    readers = [read for read, signs in _READERS.items() if any(sign in text for sign in signs)]
    tables = sorted((table for read in readers for table in read(lines)), key=lambda t: t.line)
    if not tables:
        raise lines[0].error(
            f"no table of {', '.join(TOOLS)} or {bench.TOOL} in this file, which starts"
        )
    return tables


def _select(tables: list[LogTable], collective: str | None, ranks: int | None) -> list[LogTable]:
    """The tables that state nothing against what the caller asked for."""
    chosen = [
        table for table in tables if table.collective in (None, collective or table.collective)
    ]
    for relatives in _RELATIVES:
        if not chosen and collective in relatives:
            chosen = [table for table in tables if table.collective in relatives]
    if not chosen:
        held = ", ".join(dict.fromkeys(str(table.collective) for table in tables))
        raise ValueError(f"collective={collective!r} was given, but the log holds {held}")
    sized = [table for table in chosen if table.world_size in (None, ranks or table.world_size)]
    if not sized:
        held = " and ".join(dict.fromkeys(str(table.world_size) for table in chosen))
        raise ValueError(f"world_size={ranks} was given, but the log says {held} ranks")
    return sized


def _problems(tables: list[LogTable]) -> list[str]:
    """The faults in the tables. One that recurs in a table's rows is listed once."""
    found = []
    for table in tables:
        sorts = {problem.partition(": ")[2]: problem for problem in reversed(table.problems)}
        found += [f"{p} ({table.collective or table.tool})" for p in reversed(sorts.values())]
    return found


def _assemble(tables: list[LogTable], collective: str | None, ranks: int | None) -> pd.DataFrame:
    rows = []
    runs: Counter[tuple[Any, ...]] = Counter()
    for table in tables:
        name, n = identify(table, collective, ranks)
        shared = {"method": table.tool, "transport": "", "link": ""}
        pieces = n if name in table.sized_by_piece else 1
        last_size: dict[tuple[Any, ...], int] = {}
        for stated in table.rows:
            row: dict[str, Any] = shared | stated | {"collective": name, "world_size": n}
            curve, size = tuple(row.get(column) for column in _CURVE), row["bytes"]
            if curve not in last_size or (table.ascending and size < last_size[curve]):
                runs[curve] += 1
            last_size[curve] = size
            rows.append(row | {"run": runs[curve], "bytes": size * pieces})
    return with_bandwidths(pd.DataFrame(rows))


def _meta(path: Path, tables: list[LogTable], frame: pd.DataFrame) -> dict[str, Any]:
    first, *others = [table.meta.get("environment", {}) for table in tables]
    environment = {key: v for key, v in first.items() if all(o.get(key) == v for o in others)}
    if frame["world_size"].nunique() == 1:
        environment.setdefault("world_size", int(frame["world_size"].iloc[0]))
    return {
        "kind": "bandwidth",
        "file": path.name,
        "tool": " and ".join(dict.fromkeys(table.tool for table in tables)),
        "settings": {},
        "environment": environment,
        "notes": list(dict.fromkeys(note for t in tables for note in t.meta.get("notes", ()))),
    } | ({"model": True} if all(table.meta.get("model") for table in tables) else {})


def read_log(
    path: str | PathLike[str], *, collective: str | None = None, world_size: int | None = None
) -> "BandwidthResult | TraceResult":
    """Read the output of nccl-tests, OSU, DeepSpeed or `collab bench`, up to 64 MiB of it.

    Bandwidths are worked out anew from size, time and rank count, by nccl-tests' convention.
    `collective` and `world_size` supply what the log does not say, and choose among tables
    that do say it. Without `collective`, the file's name may supply it. A failed test in an
    otherwise good log gives a warning.

    A trace of torch.profiler, or a folder with one for each rank, gives a timeline instead, like
    that of `cluster.trace()`. It may be of any size, and packed with gzip.
    """
    file = Path(path).expanduser()
    if file.is_dir() or profiler.is_trace(file):
        if collective is not None or world_size is not None:
            raise ValueError(
                f"{path}: a trace takes neither collective nor world_size; choose among its calls "
                "with trace.where(op=...)"
            )
        return profiler.read_traces([file])
    if collective is not None:
        given, collective = collective, collective_named(str(collective))
        if collective is None:
            raise ValueError(f"collective must be one of {', '.join(FORMULAS)}, not {given!r}")
    if world_size is not None:
        world_size = require_count("world_size", world_size)
    try:
        tables = _select(_find_tables(read_lines(file)), collective, world_size)
        filled = [table for table in tables if table.rows]
        if not filled:
            raise ValueError("; ".join(_problems(tables)[:5]) or "its tables have no rows")
        named = None if collective else from_file_name(file.name, filled, world_size)
        frame = _assemble(filled, collective or named, world_size)
    except ValueError as error:
        error.args = (f"{path}: {error}",)
        raise
    meta = _meta(file, filled, frame)
    if named:
        meta["collective_from_name"] = True
        meta["notes"].append(
            f"The log does not name its collective: {named} is from the file's name"
        )
    if unknown := sorted(set(frame["collective"]) - {*FORMULAS, "barrier"}):
        meta["notes"].append(f"No bus bandwidth is defined for {', '.join(unknown)}")
        warnings.warn(f"{path}: {meta['notes'][-1]}, so it is NaN there", stacklevel=2)
    if problems := _problems(tables):
        meta["problems"] = problems
        meta["notes"].append(f"The log has faults, the first at {problems[0]}")
        more = f"; and {len(problems) - 5} more, in meta['problems']" if problems[5:] else ""
        warnings.warn(f"{path}: {'; '.join(problems[:5])}{more}", stacklevel=2)
    return BandwidthResult(frame, meta)
