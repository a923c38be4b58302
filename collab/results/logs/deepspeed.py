"""The summary that DeepSpeed's communication logger prints. The average latency is the one read."""

import re
from collections.abc import Iterator

from collab.results.logs.text import Line, LogTable, collective_named, is_number
from collab.results.provenance import DEEPSPEED

_OPERATION = re.compile(r"([A-Za-z_]\w*)?\s*(?:\|?\s*\[Caller Func: ([^\]]*)\])?")
_ROW = re.compile(r"(\d+(?:\.\d+)?)\s?([KMGTP]?)B(?:\s+|$)(.*)")
_POWERS = ("", "K", "M", "G", "T", "P")
_COLUMNS = 5  # count, total latency, average latency and two bandwidths
_BY_PIECE = ("allgather", "gather", "scatter")


def tables(lines: list[Line]) -> Iterator[LogTable]:
    """One table for each operation of each summary. The straggler table is passed over."""
    reading, heading = False, None
    found: dict[str, LogTable] = {}
    header = None
    for line in lines:
        if re.search(r"Comm\. Op\s+Message Size", line.text):
            yield from found.values()
            reading, heading, found = "Straggler" not in line.text, None, {}
            header = line if reading else None
        elif not reading:
            continue
        elif row := _ROW.fullmatch(line.text):
            values = row[3].split()
            if len(values) < _COLUMNS:
                raise line.error("this DeepSpeed row is cut short")
            if heading is None or not all(map(is_number, values[:_COLUMNS])):
                raise line.error("this row does not fit a DeepSpeed summary")
            collective = collective_named(heading[1]) or heading[1]
            table = found.setdefault(
                collective, LogTable(DEEPSPEED, line.number, collective, sized_by_piece=_BY_PIECE)
            )
            table.rows.append(
                {
                    "bytes": round(float(row[1]) * 1024 ** _POWERS.index(row[2])),
                    "seconds": float(values[2]) / 1e3,
                    "operation": heading[1],
                    "caller": heading[2] or "",
                }
            )
            table.meta["notes"] = ["Its times include waiting for other ranks"]
            header = None
        elif not line.ended and re.fullmatch(r"[\d.]+\s?[KMGTP]?", line.text):
            raise line.error("this DeepSpeed row is cut short")
        elif (operation := _OPERATION.fullmatch(line.text)) and operation[1]:
            heading = operation
    yield from found.values()
    if header:
        problem = f"line {header.number}: the table is cut short, 0 rows in"
        yield LogTable(DEEPSPEED, header.number, problems=[problem])
