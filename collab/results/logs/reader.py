"""From the tables that the readers find to one bandwidth result."""

import warnings
from collections import Counter
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from collab.costs.formulas import FORMULAS
from collab.results import storage
from collab.results.bandwidth import BandwidthResult, with_bandwidths
from collab.results.logs import bench, deepspeed, nccl_tests, osu
from collab.results.logs.identify import identify
from collab.results.logs.text import Line, LogTable, collective_named, read_lines

# A table from another tool has that tool's name as its method.
TOOLS = (nccl_tests.TOOL, osu.TOOL, deepspeed.TOOL)
_READERS = {
    nccl_tests.tables: ("algbw", "nThread", "Collective test"),
    osu.tables: ("(us)", "MB/s"),
    deepspeed.tables: ("Comm.",),
    bench.tables: (bench.TOOL,),
}
_POINT_TO_POINT = {"send", "recv", "sendrecv"}
_COLUMNS = (
    *("method", "collective", "world_size", "transport", "link", "bytes", "seconds"),
    *("algbw_gb_s", "busbw_gb_s", "wire_bytes", "codec_seconds"),
)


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
    if not chosen and collective in _POINT_TO_POINT:
        chosen = [table for table in tables if table.collective in _POINT_TO_POINT]
    if not chosen:
        held = ", ".join(dict.fromkeys(str(table.collective) for table in tables))
        raise ValueError(f"collective={collective!r} was given, but the log holds {held}")
    sized = [table for table in chosen if table.world_size in (None, ranks or table.world_size)]
    if not sized:
        held = " and ".join(dict.fromkeys(str(table.world_size) for table in chosen))
        raise ValueError(f"world_size={ranks} was given, but the log says {held} ranks")
    return sized


def _problems(tables: list[LogTable]) -> list[str]:
    """The first of each sort in each table, since one fault can show in every row."""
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
        curve = (name, n, *((shared | table.rows[0])[key] for key in shared))
        runs[curve] += 1
        pieces = n if name in table.sized_by_piece else 1
        known = {"collective": name, "world_size": n, "run": runs[curve]}
        rows += [shared | row | known | {"bytes": row["bytes"] * pieces} for row in table.rows]
    frame = with_bandwidths(pd.DataFrame(rows))
    return frame.reindex(columns=list(dict.fromkeys([*_COLUMNS, *frame.columns])))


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
) -> BandwidthResult:
    """Read the output of nccl-tests, OSU, DeepSpeed or `collab bench`, up to 64 MiB of it.

    Bandwidths are worked out anew from size, time and rank count, by nccl-tests' convention.
    `collective` and `world_size` supply what the log does not say, and choose among tables
    that do say it. A failed test in an otherwise good log gives a warning.
    """
    if collective is not None:
        given, collective = collective, collective_named(str(collective))
        if collective is None:
            raise ValueError(f"collective must be one of {', '.join(FORMULAS)}, not {given!r}")
    if world_size is not None and not (isinstance(world_size, Integral) and world_size >= 1):
        raise ValueError(f"world_size must be a whole number from 1 up, not {world_size!r}")
    file = Path(path).expanduser()
    try:
        tables = _select(_find_tables(read_lines(file)), collective, world_size)
        filled = [table for table in tables if table.rows]
        if not filled:
            raise ValueError("; ".join(_problems(tables)[:5]) or "its tables have no rows")
        frame = _assemble(filled, collective, world_size and int(world_size))
    except ValueError as error:
        error.args = (f"{path}: {error}",)
        raise
    meta = _meta(file, filled, frame)
    if problems := _problems(tables):
        meta["problems"] = problems
        meta["notes"].append(f"The log has faults, the first at {problems[0]}")
        more = f"; and {len(problems) - 5} more, in meta['problems']" if problems[5:] else ""
        warnings.warn(f"{path}: {'; '.join(problems[:5])}{more}", stacklevel=2)
    return BandwidthResult(frame, meta)
