"""The output of the OSU micro-benchmarks: collectives, latency and bandwidth."""

import math
import re
from collections.abc import Iterator

from collab.costs.bandwidth import PIECEWISE
from collab.results.logs.text import Line, LogTable, collective_named, is_number
from collab.results.provenance import OSU

_TITLE = re.compile(r"#?\s*OSU\s+(\S+)\s+(.*?)\s*Test\b")
_HEADER = re.compile(r"#?\s*(Size\s.*(\(us\)|MB/s)|Avg Latency\s?\(us\))")
_HEADING = re.compile(
    r"Size|Iterations|Validation|Messages/s|MB/s|Transmit Size|[A-Z][\w .-]*?\((?:us|%|MB/s)\)"
)
_TIMES = ("Pure Comm.(us)", "Avg Latency(us)", "Latency(us)")
_DATATYPE = re.compile(r"#?\s*Datatype: MPI_(\w+)")
_POINT_TO_POINT = {"latency": "send", "bandwidth": "send", "bi-directional bandwidth": "sendrecv"}
_MANNER = re.compile(r"non-blocking|persistent")
_BY_PIECE = tuple(name for name in PIECEWISE if name != "reduce_scatter")


def _start(header: Line, title: re.Match[str] | None) -> LogTable:
    table = LogTable(OSU, header.number, sized_by_piece=_BY_PIECE)
    if title is None:
        return table
    test = " ".join(title[2].lower().split())
    if title[1].startswith("MPI_"):  # one-sided, as in "OSU MPI_Put Latency Test"
        test = f"{title[1]} {test}"
    elif test in _POINT_TO_POINT:
        table.collective, table.world_size = _POINT_TO_POINT[test], 2
    else:
        name = re.sub(r"personalized exchange|latency", "", _MANNER.sub("", test))
        table.collective = collective_named(name)
    if table.collective is None:
        table.problems.append(f"line {header.number}: OSU's {test} test is not supported")
    if "bandwidth" in test:
        table.meta["notes"] = ["OSU's bandwidth test keeps many messages in flight"]
    return table


def _settings(title: re.Match[str] | None) -> dict[str, str]:
    """What a title such as "OSU NCCL-CUDA Non-blocking Allreduce Latency Test" says of its rows."""
    if title is None:
        return {"transport": "mpi"}
    manner = _MANNER.search(title[2].lower())
    library = title[1].partition("-")[0].lower()
    return {"transport": library} | ({"manner": manner[0]} if manner else {})


def _row(line: Line, headings: list[str], table: LogTable, decimals: int) -> dict[str, float]:
    words = line.text.split()
    # A file that stops inside the last number would otherwise give a wrong value.
    clipped = not line.ended and headings[-1].endswith(")") and _decimals(words[-1]) < decimals
    if len(words) < len(headings) or clipped:
        raise line.error("this OSU row is cut short")
    cells = dict(zip(headings, words, strict=False))
    column = next(name for name in (*_TIMES, "Bandwidth(MB/s)") if name in cells)
    if not is_number(cells[column]) or (words[len(headings) :] and is_number(words[len(headings)])):
        raise line.error("this row does not match the columns of its OSU table")
    if cells.get("Validation") == "Fail":
        table.problems.append(f"line {line.number}: OSU's validation failed")
    size, value = int(cells.get("Size", 0)), float(cells[column])
    if column in _TIMES:
        row = {"bytes": size, "seconds": value / 1e6}
        for name, end in (("Min Latency(us)", "seconds_low"), ("Max Latency(us)", "seconds_high")):
            if is_number(cells.get(name, "")):
                row[end] = float(cells[name]) / 1e6
        return row
    directions = 2 if table.collective == "sendrecv" else 1  # OSU adds up both
    return {"bytes": size, "seconds": directions * size / (value * 1e6) if value else math.nan}


def _decimals(word: str) -> int:
    return len(word.partition(".")[2])


def _is_row(line: Line, headings: list[str]) -> bool:
    first, *rest = line.text.split()
    starts_like_one = (
        first.isascii() and first.isdigit() if "Size" in headings else is_number(first)
    )
    return starts_like_one and (not rest or rest[0][0].isdigit() or is_number(rest[0]))


def tables(lines: list[Line]) -> Iterator[LogTable]:
    """Every OSU table in the lines."""
    found: list[LogTable] = []
    headings: list[str] = []
    title, decimals, settings = None, 2, _settings(None)
    for line in lines:
        if new_title := _TITLE.match(line.text):
            title, headings, settings = new_title, [], _settings(new_title)
        elif datatype := _DATATYPE.match(line.text):
            settings["dtype"] = datatype[1].lower()
        elif _HEADER.match(line.text):
            found.append(_start(line, title))
            spaced = " ".join(line.text.split())
            headings = _HEADING.findall(spaced.replace(" (", "("))
            if not found[-1].problems and not {*_TIMES, "Bandwidth(MB/s)"} & {*headings}:
                found[-1].problems.append(f"line {line.number}: these OSU columns are unknown")
            if found[-1].problems:
                headings = []
        elif headings and "algbw" in line.text:  # another tool's table follows
            headings = []
        elif headings and _is_row(line, headings):
            row = _row(line, headings, found[-1], decimals)
            found[-1].rows.append({**row, **settings})
            decimals = _decimals(line.text.split()[len(headings) - 1])
    for table in found:
        if not table.rows and not table.problems:
            table.problems.append(f"line {table.line}: the table is cut short, 0 rows in")
        yield table
