"""Copies of the lessons without their folded solutions."""

import shutil
from pathlib import Path

import nbformat

from book import lessons
from book.lessons import BookError
from book.solutions import SOLUTION
from collab.cli import colab


def write(out: Path, folder: Path = lessons.FOLDER) -> None:
    if out.exists() or out.resolve().is_relative_to(folder):
        raise BookError(f"{out} exists, or is among the lessons; name a new folder")
    notebooks = {path.name: lessons.read(path) for path in lessons.find(folder)}
    url = colab.install_url()
    shutil.copytree(folder, out, ignore=shutil.ignore_patterns(".*"))
    for name, notebook in notebooks.items():
        for cell in lessons.cells_of(notebook, "markdown"):
            cell.source = SOLUTION.sub("", cell.source).strip()
        notebook.cells = [cell for cell in notebook.cells if cell.source]
        (out / name).write_bytes(colab.with_url(nbformat.writes(notebook).encode(), url))
