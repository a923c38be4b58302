"""`collab grade`: mark a folder of submissions, or write the keys that students check against."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from collab.cli.common import plain_warnings

if TYPE_CHECKING:
    from collab.exercises.key import Key

# Marks rest on other cases than the students have seen, so stored results do not pass.
_SEED_FOR_STUDENTS, _SEED_FOR_MARKS = 0, 1


def _keys(exercises: Path, seed: int | None, usual_seed: int, device: str) -> "list[Key]":
    from collab.exercises import load_keys
    from collab.exercises.grading.assignment import make_keys

    if exercises.suffix.lower() == ".py":
        with plain_warnings():
            return make_keys(exercises, usual_seed if seed is None else seed, device)
    if seed is not None:
        raise ValueError(f"--seed needs the .py file: the cases in {exercises} are made already")
    return list(load_keys(exercises).values())


def grade(
    exercises: Annotated[
        Path, typer.Argument(help="A .py file that defines exercises, or a file of their keys.")
    ],
    submissions: Annotated[
        Path | None,
        typer.Argument(help="A folder with a script, notebook or folder for each; or one file."),
    ] = None,
    out: Annotated[Path, typer.Option("--out", "-o", help="The marks.")] = Path("marks.csv"),
    keys: Annotated[
        Path | None,
        typer.Option(help="Mark nothing, and write the cases and their results to this file."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0.1, max=3600, help="Seconds for one case, or one statement.")
    ] = 20.0,
    seed: Annotated[
        int | None, typer.Option(min=0, help="For the cases: by default 1, or 0 with --keys.")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
) -> None:
    """Mark submissions into a CSV file. They run as you, so use a container for strangers' code."""
    from collab.exercises import key_file
    from collab.exercises.grading import marking, sheet, submissions as handed_in

    os.environ.pop("COLLAB_PROFILE", None)  # each submission needs new ranks, on this host
    if keys is not None and submissions is None:
        key_file.require_replaceable(keys)
        typer.echo(key_file.save_keys(keys, _keys(exercises, seed, _SEED_FOR_STUDENTS, device)))
        return
    if keys is not None or submissions is None:
        raise ValueError("give either a folder of submissions to mark, or --keys FILE")

    partial = out.with_suffix(".partial.csv")  # so that half a run does not replace a whole one
    for file in (out, partial):
        sheet.require_replaceable(file)
    found = handed_in.find(submissions, apart_from=[exercises, out, partial])
    answers = _keys(exercises, seed, _SEED_FOR_MARKS, device)
    rows: list[dict[str, Any]] = []
    sheet.write(partial, rows)
    for submission in found:
        rows.append(
            row := sheet.row(submission, answers, marking.mark(submission, answers, timeout))
        )
        sheet.write(partial, rows)
        words = f"{row['submission']!r}: {row['total']:g} of {row['out of']:g}"
        typer.echo(f"[{len(rows)}/{len(found)}] {words}", err=True)
    sheet.write(out, rows)
    partial.unlink()
    typer.echo(out)
