"""Where the lessons are, and what their cells say about their figures."""

import base64
import re
from pathlib import Path
from typing import NamedTuple

import nbformat
from nbformat import NotebookNode

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "notebooks"


class BookError(Exception):
    """The message names the lesson, and says what to do."""


class Picture(NamedTuple):
    suffix: str
    content: bytes


def find(folder: Path = FOLDER) -> list[Path]:
    return sorted(folder.glob("*.ipynb"))


def read(path: Path) -> NotebookNode:
    try:
        return nbformat.reads(path.read_text("utf-8-sig"), as_version=4)
    except (ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        raise BookError(f"{path} is not a notebook: {error}") from None


def cells_of(notebook: NotebookNode, kind: str) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == kind]


def picture_in(output: NotebookNode) -> Picture | None:
    """A plot, a drawing, or the still picture inside an interactive figure."""
    data = output.get("data", {})
    if "image/svg+xml" in data:
        return Picture("svg", data["image/svg+xml"].encode())
    still = re.search(r'"data:image/png;base64,([^"]*)', data.get("text/html", ""))
    png = data.get("image/png") or (still and still[1])
    return Picture("png", base64.b64decode(png)) if png else None


def pictures(lesson: Path, executed: NotebookNode) -> dict[str, Picture]:
    """Each figure by its label. A label is an address, so it names exactly one."""
    found: dict[str, Picture] = {}
    for cell in cells_of(executed, "code"):
        drawn = list(filter(None, map(picture_in, cell.outputs)))
        if not drawn and "label" not in cell.metadata:
            continue
        where = f"{lesson.name}, cell {cell.execution_count}"
        if missing := [key for key in ("label", "caption", "alt") if not cell.metadata.get(key)]:
            raise BookError(f"{where} has a figure, so its metadata needs {', '.join(missing)}")
        label = cell.metadata.label
        if not re.fullmatch(r"fig(-[a-z0-9]+)+", label):
            raise BookError(f"{where} has the label {label!r}; write it like fig-some-words")
        if label in found:
            raise BookError(f"{where} has the label {label}, which an earlier cell has too")
        if len(drawn) != 1:
            raise BookError(f"{where} is labelled {label}, and drew {len(drawn)} figures, not one")
        found[label] = drawn[0]
    return found
