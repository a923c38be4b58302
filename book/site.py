"""Laying out executed lessons and the manual as a Sphinx project, and building it."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from html import escape
from pathlib import Path

import nbformat
from nbformat import NotebookNode

from book import lessons
from book.lessons import ROOT, BookError
from collab.cli import colab

FOLDER = ROOT / "build/book"
_HERE = Path(__file__).parent
_LINK = re.compile(r"\]\(([^)#:\s]+)[^)]*\)")
_WIDGET = "application/vnd.jupyter.widget-view+json"
_DOWNLOAD = """

To run this lesson, <a href="{name}" download>download its notebook</a> and open it in JupyterLab
or [Colab](../docs/install.md#colab).
"""
_GALLERY = """\
# Figures

Each figure keeps its label, and so its address, from build to build.
[Teaching](docs/teaching.md#embedding-a-figure) shows how to use them in other pages.
"""


def build(executed: dict[Path, NotebookNode], out: Path = FOLDER, root: Path = ROOT) -> None:
    """Write the site to `out`. If anything is amiss, the site that is there stays."""
    if out.exists() and any(out.iterdir()) and not (out / "objects.inv").exists():
        raise BookError(f"{out} holds something other than a book, and would be replaced")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".book-") as scratch:
        source, html = Path(scratch, "source"), Path(scratch, "html")
        _lay_out_manual(root, source, executed)
        _lay_out_lessons(executed, source)
        sphinx = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning"]
        sphinx += ["--conf-dir", _HERE, "--doctree-dir", Path(scratch, "trees"), source, html]
        done = subprocess.run(sphinx, capture_output=True, text=True)
        if done.returncode:
            raise BookError(f"Sphinx says:\n{done.stderr.replace(f'{source}/', '')}")
        shutil.copytree(source / "figures", html / "figures")
        _add_downloads(executed, html / "notebooks")
        (html / ".nojekyll").touch()  # or GitHub Pages would leave out _static
        if out.exists():
            out.replace(Path(scratch, "old"))
        html.replace(out)


def _add_downloads(lesson_paths: Iterable[Path], folder: Path) -> None:
    url = colab.install_url()
    for lesson in lesson_paths:
        (folder / lesson.name).write_bytes(colab.with_url(lesson.read_bytes(), url))


def _lay_out_manual(root: Path, source: Path, lesson_paths: Iterable[Path]) -> None:
    """In the repository's own layout, so that a link works in both."""
    manual = sorted(root.glob("docs/*.md"))
    for page in [root / "README.md", root / "notebooks/README.md", *manual]:
        linked = [(page.parent / link).resolve() for link in _LINK.findall(page.read_text("utf-8"))]
        for path in [page, *linked]:
            if path.is_file() and path.is_relative_to(root) and path.suffix != ".ipynb":
                target = source / path.relative_to(root)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)

    front = (root / "README.md").read_text("utf-8")
    # The README's table of pages gives their order.
    manual.sort(key=lambda page: _place_in(front, page))
    course = ["notebooks/README", *(f"notebooks/{path.stem}" for path in lesson_paths), "figures"]
    contents = _toctree("Lessons", course) + _toctree("Manual", [f"docs/{p.stem}" for p in manual])
    (source / "README.md").unlink()
    (source / "index.md").write_text(front + contents, "utf-8")


def _place_in(front: str, page: Path) -> int:
    place = front.rfind(f"](docs/{page.name})")
    return place if place >= 0 else len(front)


def _toctree(caption: str, pages: list[str]) -> str:
    return "\n".join(["\n```{toctree}", ":hidden:", f":caption: {caption}", "", *pages, "```\n"])


def _lay_out_lessons(executed: dict[Path, NotebookNode], source: Path) -> None:
    (source / "figures").mkdir()
    gallery, homes = [_GALLERY], {}
    for lesson, notebook in executed.items():
        pictures = lessons.pictures(lesson, notebook)
        for label, (suffix, content) in pictures.items():
            if homes.setdefault(label, lesson) != lesson:
                raise BookError(f"{label} labels a figure in {homes[label].name} and {lesson.name}")
            (source / "figures" / f"{label}.{suffix}").write_bytes(content)
        if pictures:
            gallery.append(f"#{notebook.cells[0].source.splitlines()[0]}\n")
        for cell in notebook.cells:
            if "label" in cell.metadata:
                gallery.append(_publish(cell, source))
        page = _for_print(notebook)
        page.cells[0].source += _DOWNLOAD.format(name=escape(lesson.name))
        nbformat.write(page, source / "notebooks" / lesson.name)
    (source / "figures.md").write_text("\n".join(gallery), "utf-8")


def _publish(cell: NotebookNode, source: Path) -> str:
    """The figure's entry in the gallery. One with sliders also gets a page, for an iframe."""
    about = cell.metadata
    addresses = [_address(cell)]
    if html := _interactive_part(cell):
        addresses.append(f"figures/{about.label}.html")
        head = '<!doctype html><meta charset="utf-8">'
        head += '<meta name="viewport" content="width=device-width">'
        head += f"<title>{escape(about.caption)}</title>"
        (source / addresses[1]).write_text(head + html, "utf-8")
    links = [f"{{ref}}`{about.label} <{about.label}>`"]
    links += [f'<a href="{address}">{address}</a>' for address in addresses]
    return _figure(cell, [], f"{about.caption}<br>{' · '.join(links)}")


def _for_print(notebook: NotebookNode) -> NotebookNode:
    """Without what needs a kernel, and with each picture as a labelled MyST figure."""
    page = nbformat.v4.new_notebook(metadata={"language_info": {"name": "python"}})
    for cell in map(nbformat.from_dict, notebook.cells):
        page.cells.append(cell)
        if "label" in cell.metadata:
            options, text = [f":name: {cell.metadata.label}"], cell.metadata.caption
            if html := _interactive_part(cell):
                options.append(":figclass: interactive")
                text += f"\n\n```{{raw}} html\n{html}\n```"
            page.cells.append(nbformat.v4.new_markdown_cell(_figure(cell, options, text)))
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if _is_static_text(output)]
    return page


def _interactive_part(cell: NotebookNode) -> str | None:
    (data,) = (output.data for output in cell.outputs if lessons.picture_in(output))
    return data["text/html"] if "<script" in data.get("text/html", "") else None


def _is_static_text(output: NotebookNode) -> bool:
    if "data" not in output:
        return True
    blank = not any(output.data.values())  # as a progress bar leaves behind
    return not (blank or _WIDGET in output.data or lessons.picture_in(output))


def _address(cell: NotebookNode) -> str:
    (picture,) = filter(None, map(lessons.picture_in, cell.outputs))
    return f"figures/{cell.metadata.label}.{picture.suffix}"


def _figure(cell: NotebookNode, options: list[str], text: str) -> str:
    alt = f":alt: {json.dumps(cell.metadata.alt, ensure_ascii=False)}"
    lines = [f"````{{figure}} /{_address(cell)}", alt, *options, "", text, "````\n"]
    return "\n".join(lines)
