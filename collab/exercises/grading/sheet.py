"""The table of marks: a row for each submission."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from collab.exercises.grading.marking import Marks
from collab.exercises.key import Key
from collab.files import write_atomically
from collab.results.spreadsheet import to_csv

_START = ["submission", "total", "out of"]
_LONGEST = 1000


def row(submission: Path, keys: list[Key], marks: Marks) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    total = 0.0
    for key, verdict in zip(keys, marks.verdicts, strict=True):
        total += (points := key.rules.points if verdict else 0)
        reason = f"{verdict.summary} {verdict.hint} {verdict.details}"
        cells[f"{verdict.exercise} points"] = points
        cells[f"{verdict.exercise} status"] = verdict.status
        cells[f"{verdict.exercise} reason"] = "" if verdict else _one_line(reason)
    name = os.fsencode(submission.name).decode(errors="backslashreplace")
    first = (name, round(total, 9), round(sum(key.rules.points for key in keys), 9))
    return {
        **dict(zip(_START, first, strict=True)),
        **cells,
        "notes": _one_line("; ".join(marks.notes)),
    }


def _one_line(text: str) -> str:
    text = " ".join("".join(c if c.isprintable() else " " for c in text[: 4 * _LONGEST]).split())
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 1]}…"


def require_replaceable(path: Path) -> None:
    if path.suffix.lower() != ".csv":
        raise ValueError(f"the marks are written as CSV, so {path} must end in .csv")
    if path.exists():
        start = to_csv(pd.DataFrame(columns=_START)).rstrip()
        with path.open("rb") as file:
            if file.read(len(start)) not in (start, b""):
                raise FileExistsError(
                    f"{path} exists and is not as collab grade wrote it: choose another name"
                )


def write(path: Path, rows: list[dict[str, Any]]) -> None:
    write_atomically(path, to_csv(pd.DataFrame(rows, columns=None if rows else _START)))
