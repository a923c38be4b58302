"""Finding what was handed in, and reading its scripts and notebooks as single statements."""

import ast
import json
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from importlib.util import decode_source
from pathlib import Path
from typing import NamedTuple

from IPython.core.inputtransformer2 import TransformerManager

from collab.costs import format_bytes

_SUFFIXES = (".py", ".ipynb")
_LARGEST, _MOST_SOURCES = 64 * 2**20, 50
_CLUTTER = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini", "venv")
_RUN_THEIR_BODY = ("px", "time", "capture")


class Statement(NamedTuple):
    node: ast.stmt
    file: str
    place: str  # such as "ps1.ipynb, cell 3"
    source: str  # of the script or cell, for tracebacks
    in_px: bool


@dataclass
class Code:
    statements: list[Statement] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.endswith("~") or name in _CLUTTER


def find(path: Path, apart_from: Collection[Path]) -> list[Path]:
    """Each file or folder in `path` is one submission. A file stands for itself."""
    if path.is_file():
        return [path]
    others = {other.resolve() for other in apart_from}
    found = [p for p in path.iterdir() if not _is_clutter(p.name) and p.resolve() not in others]
    if not found:
        raise ValueError(f"{path} holds no submissions")
    return sorted(found, key=lambda p: p.name.casefold())


def copy(submission: Path, folder: Path) -> list[Path]:
    """Copy its files into `folder`, and return the scripts and notebooks there."""
    files = [] if submission.is_dir() else [submission]
    for parent, folders, names in os.walk(submission):
        folders[:] = sorted(name for name in folders if not _is_clutter(name))
        files += [Path(parent, name) for name in sorted(names) if not _is_clutter(name)]
    files = [file for file in files if file.is_file()]
    if sum(file.stat().st_size for file in files) > _LARGEST:
        raise ValueError(f"It is larger than {format_bytes(_LARGEST)}")
    sources = []
    for file in files:
        target = folder / (file.name if file == submission else file.relative_to(submission))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(file.read_bytes())
        sources += [target] if file.suffix.lower() in _SUFFIXES else []
    if not sources:
        raise ValueError("It is not a .py file, a notebook or a folder that holds one")
    if len(sources) > _MOST_SOURCES:
        raise ValueError(f"It has more than {_MOST_SOURCES} scripts and notebooks")
    return sources


def read(sources: list[Path]) -> Code:
    """A file or a cell that cannot be read is noted, and the others still count."""
    code = Code()
    for file in sources:
        try:
            cells = _cells(file)
        except (ValueError, SyntaxError, RecursionError) as error:
            code.problems.append(f"{file.name} cannot be read: {error}")
            continue
        for place, source in cells.items():
            try:
                code.statements += list(_statements(file.name, place, source, in_px=False))
            except SyntaxError as error:
                line = f", line {error.lineno}" if error.lineno else ""
                code.problems.append(f"{place}{line}: {type(error).__name__}: {error.msg}")
            except (ValueError, RecursionError, MemoryError) as error:
                code.problems.append(f"{place} cannot be read: {error}")
    return code


def _cells(file: Path) -> dict[str, str]:
    if file.suffix.lower() == ".py":
        return {file.name: decode_source(file.read_bytes())}
    try:
        cells = enumerate(json.loads(file.read_bytes())["cells"], 1)
        return {
            f"{file.name}, cell {number}": "".join(cell["source"]).replace("\r\n", "\n")
            for number, cell in cells
            if cell["cell_type"] == "code"
        }
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not the JSON of a whole notebook ({error})") from None
    except (KeyError, TypeError):
        raise ValueError("it does not have a notebook's cells") from None


def _statements(file: str, place: str, source: str, in_px: bool) -> Iterator[Statement]:
    """IPython turns a magic into a call, which is also how an exported notebook has it."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        # It drops leading blank lines, which count in the editor's numbering.
        blank = "\n" * source[: len(source) - len(source.lstrip())].count("\n")
        tree = ast.parse(blank + TransformerManager().transform_cell(source))
    for node in tree.body:
        match node:
            case ast.Expr(ast.Call(ast.Attribute(_, "run_cell_magic" | "run_line_magic"), args)):
                match args:
                    case [ast.Constant(name), *_, ast.Constant(str(body))] if (
                        name in _RUN_THEIR_BODY
                    ):
                        body = "\n" * (node.lineno - 1 + (len(args) == 3)) + body
                        yield from _statements(file, place, body, in_px or name == "px")
            case _:
                yield Statement(node, file, place, source, in_px)
