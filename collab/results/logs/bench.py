"""collab's own benchmark table: laid out like that of nccl-tests, written and read here."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from collab.results import provenance, storage
from collab.results.bandwidth import BandwidthResult, with_bandwidths
from collab.results.curves import TEST_SETTINGS
from collab.results.logs.text import Line, LogTable, is_number
from collab.results.result import Result

TOOL = "collab bench"
VERSION = 1
_TITLE = re.compile(r"# collab bench, format (\d+)")
_FOOTER = "# Avg bus bandwidth"
_CURVE = {"method": str, "collective": str, "world_size": int, "transport": str, "link": str}
_FLAGS = {"compressed": bool, "model": bool}
# Column, heading, unit, what one printed unit is worth, and digits.
_COLUMNS = (
    ("bytes", "size", "(B)", 1, 0),
    ("seconds", "time", "(us)", 1e-6, 3),
    ("algbw_gb_s", "algbw", "(GB/s)", 1, 6),
    ("busbw_gb_s", "busbw", "(GB/s)", 1, 6),
    ("seconds_low", "low", "(us)", 1e-6, 2),
    ("seconds_high", "high", "(us)", 1e-6, 2),
    ("codec_seconds", "codec", "(us)", 1e-6, 2),
    ("wire_bytes", "wire", "(B)", 1, 0),
    ("rounds", "rounds", "", 1, 0),
)
_SLOW = "slower-than-link"


def _cells(words: list[str]) -> str:
    return "".join(f" {word:>11}" for word in words).rstrip()


def _json(value: Any) -> str:
    return json.dumps(storage.encode(value, "meta"), ensure_ascii=False)


def format_table(result: Result) -> str:
    """A bandwidth result as text that people and `read_log` can read."""
    if not isinstance(result, BandwidthResult):
        raise ValueError(f"only a bandwidth result has this form, not {result.meta.get('kind')!r}")
    sources = provenance.sources(result.meta)
    lines = []
    previous = None
    for curve in result.curves():
        meta = sources.get(curve.key.get("source", ""), result.meta)
        if meta is not previous:
            lines.append(f"# collab bench, format {VERSION}")
            lines.append(f"# Environment: {_json(meta.get('environment') or {})}")
            previous = meta
        rows = with_bandwidths(curve.rows)
        facts = {name: kind(rows[name].iloc[0]) for name, kind in _CURVE.items()}
        facts |= {name: True for name in _FLAGS if rows[name].any()}
        facts |= {name: curve.key[name] for name in TEST_SETTINGS if pd.notna(curve.key.get(name))}
        lines += ["#", f"# Test: {_json(facts)}"]
        if facts["link"]:
            lines.append("# The link is emulated.")
        if "compressed" in facts:
            lines.append("# Bandwidths are uncompressed-equivalent.")
        lines += ["#" + _cells([str(column[part]) for column in _COLUMNS]) for part in (1, 2)]
        for row in rows.to_dict("records"):
            words = [
                "N/A" if math.isnan(row[name]) else f"{row[name] / worth:.{digits}f}"
                for name, _, _, worth, digits in _COLUMNS
            ]
            lines.append(" " + _cells(words + [_SLOW] * (not row["link_kept_up"])))
        lines.append(f"{_FOOTER} : {rows['busbw_gb_s'].mean():.4g}")
    return "\n".join(lines) + "\n"


def _object_in(line: Line, required: dict[str, type]) -> dict[str, Any]:
    try:
        found = json.loads(line.text.partition(":")[2], object_hook=storage.decode)
    except (ValueError, KeyError, TypeError, RecursionError):
        found = None
    if not isinstance(found, dict) or any(type(found.get(k)) is not t for k, t in required.items()):
        raise line.error("this line is damaged or cut short")
    return found


def _row(line: Line) -> dict[str, Any]:
    words = line.text.replace("N/A", "nan").split()
    if len(words) < len(_COLUMNS) or not all(map(is_number, words[: len(_COLUMNS)])):
        raise line.error("this row is damaged or cut short")
    row = {
        column[0]: float(word) * column[3] for column, word in zip(_COLUMNS, words, strict=False)
    }
    return row | {"bytes": int(words[0]), "link_kept_up": _SLOW not in words}


def tables(lines: list[Line]) -> Iterator[LogTable]:
    """Every table that `format_table` wrote in the lines."""
    environment: dict[str, Any] | None = None
    table, facts = None, {}
    for line in lines:
        title = _TITLE.match(line.text)
        if table and (title or line.text.startswith("# Test:")):
            raise line.error("the table before this line is cut short")
        if title:
            if int(title[1]) > VERSION:
                raise line.error("a newer collab wrote this; upgrade to read it")
            environment = {}
        elif environment is None:
            continue
        elif line.text.startswith("# Environment:"):
            environment = _object_in(line, {})
        elif line.text.startswith("# Test:"):
            stated = _object_in(line, _CURVE)
            facts = {name: stated[name] for name in _CURVE}
            facts |= {name: bool(stated.get(name)) for name in _FLAGS}
            facts |= {name: stated[name] for name in TEST_SETTINGS if name in stated}
            table = LogTable(TOOL, line.number, facts["collective"], facts["world_size"])
            table.meta = {"environment": environment} | ({"model": True} if facts["model"] else {})
        elif table and line.text.startswith(_FOOTER):
            yield table
            table = None
        elif table and re.match(r"[0-9]+(\s+(\d|N/A)|$)", line.text):
            table.rows.append(facts | _row(line))
    if table:
        raise lines[-1].error("the table is cut short after this line")
