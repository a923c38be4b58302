"""`collab lab`: copy the lessons to a folder and open them in JupyterLab."""

import hashlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

import collab
from collab.cli import colab
from collab.files import write_atomically

_DEFAULT_FOLDER = "collab-lessons"
# Holds the digest of each file as it was copied, which tells an old copy from an edited one.
_RECORD = ".collab-lessons.json"
_RECORD_VERSION = 1
_KEPT = "kept your"
_JUPYTER_FLAGS = ("--no-browser", "--allow-root", "--debug", "-y")  # these take no value


def lab(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[DIR] [JUPYTER OPTIONS]",
            help=f"The folder for your copies ({_DEFAULT_FOLDER} if left out), then any options "
            "for JupyterLab, such as --no-browser or --port 8890.",
        ),
    ] = None,
    copy_only: Annotated[bool, typer.Option("--copy-only", help="Do not open JupyterLab.")] = False,
) -> None:
    """Copy the lessons to a folder, keeping your edits, and open the first in JupyterLab."""
    options = list(arguments or [])
    named = bool(options) and not options[0].startswith("-")
    folder = Path(options.pop(0) if named else _DEFAULT_FOLDER).expanduser().resolve()
    _refuse_stray_words(options, copy_only)

    source = _shipped_lessons()
    _report(_copy_lessons(source, folder), folder)
    if not copy_only:
        _become_jupyterlab(folder, min(source.glob("*.ipynb")).name, options)


def _refuse_stray_words(options: list[str], copy_only: bool) -> None:
    """Jupyter would take a misplaced DIR for a file to open, after we had copied elsewhere."""
    if options and copy_only:
        raise ValueError(f"--copy-only starts no JupyterLab, so {options[0]} has no use")
    for before, word in zip(["", *options], options, strict=False):
        takes_value = before.startswith("-") and "=" not in before and before not in _JUPYTER_FLAGS
        if not word.startswith("-") and not takes_value:
            raise ValueError(f"unexpected {word!r}: give one folder, before JupyterLab's options")


def _shipped_lessons() -> Path:
    package = Path(collab.__file__).resolve().parent
    # A wheel carries them inside the package; an editable install has the checkout's.
    for folder in (package / "lessons", package.parent / "notebooks"):
        if any(folder.glob("*.ipynb")):
            return folder
    raise FileNotFoundError(f"the installation in {package} has no lessons; install collab again")


def _lesson_files(source: Path) -> Iterator[str]:
    for path in sorted(source.rglob("*")):
        name = path.relative_to(source)
        if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in name.parts):
            yield name.as_posix()


def _copy_lessons(source: Path, folder: Path) -> dict[str, str]:
    """Copy what is missing, and replace only files that are still exactly as we wrote them.

    Each is written whole or not at all, as half a lesson would pass for the learner's edit.
    Returns what was done, by file name.
    """
    if folder == source:
        return {}
    if folder.is_relative_to(source):
        raise ValueError(f"{folder} is among the original lessons; choose a folder outside them")
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; the lessons need a folder")

    recorded, url = _read_record(folder), colab.install_url()
    digests, done = dict(recorded), {}
    for name in _lesson_files(source):
        original, target = colab.with_url((source / name).read_bytes(), url), folder / name
        present = _digest(target.read_bytes()) if target.is_file() else None
        if present != _digest(original):
            unedited = present and not target.is_symlink() and present == recorded.get(name)
            if os.path.lexists(target) and not unedited:
                done[name] = _KEPT
                continue
            write_atomically(target, original)
            done[name] = "updated" if unedited else "copied"
        digests[name] = _digest(original)
    if digests != recorded:
        record = {"version": _RECORD_VERSION, "sha256": digests}
        write_atomically(folder / _RECORD, json.dumps(record, indent=1).encode())
    return done


def _read_record(folder: Path) -> dict[str, str]:
    """Without a record that we can read, every file that differs counts as edited."""
    try:
        record = json.loads((folder / _RECORD).read_bytes())
        return dict(record["sha256"]) if record["version"] == _RECORD_VERSION else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _report(done: dict[str, str], folder: Path) -> None:
    typer.echo(f"The lessons are in {folder}")
    for name, action in done.items():
        typer.echo(f"  {action} {name}")
    if _KEPT in done.values():
        typer.echo("For a fresh copy of a lesson, rename yours and run this again.")


def _become_jupyterlab(folder: Path, lesson: str, options: list[str]) -> None:
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder}"]
    # As the default URL, the lesson also opens from a link pasted into another machine's browser.
    command.append(f"--LabApp.default_url=/lab/tree/{lesson}")
    if os.geteuid() == 0 and "--allow-root" not in options:
        command.append("--allow-root")
    # What activating the environment would do, and its kernel ahead of a user's own "python3".
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    environment = {**os.environ, "PATH": path, "JUPYTER_PREFER_ENV_PATH": "1"}
    sys.stdout.flush()
    os.chdir(folder)
    os.execve(sys.executable, [*command, *options], environment)
