"""The book's machinery, on small lessons. `make book` tries it on the real ones."""

import re
import shutil
import subprocess
import sys
import zlib

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from book import handout, lessons, runs, site
from book.lessons import BookError

ABOUT = {"label": "fig-line", "caption": "A line.", "alt": 'It rises: "steeply".'}
DRAW = "import matplotlib.pyplot as plt\nplt.plot([0, 1]);"
DRAWING = "import IPython\nIPython.display.SVG('<svg><circle r=\"5\"/></svg>')"
SLIDER = "import ipywidgets\nipywidgets.IntSlider()"


def write(path, *cells):
    nbformat.write(new_notebook(cells=list(cells)), path)
    return path


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A repository of one lesson, and that lesson's run."""
    root = tmp_path_factory.mktemp("repository")
    for name, text in {
        "README.md": "# Front\n\n[A page](docs/teaching.md), [the licence](LICENSE)\n",
        "LICENSE": "Free",
        "notebooks/README.md": "# Index\n\n[First](01-first.ipynb)\n",
        "docs/install.md": "# Installing\n\n## Colab\n",
        "docs/teaching.md": "# Teaching\n\n## Embedding a figure\n\nSee {ref}`fig-line`.\n",
    }.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    lesson = write(
        root / "notebooks/01-first.ipynb",
        new_markdown_cell("# 1. First\n\nOn $n$ ranks:\n\n$$\\frac{n-1}{n}$$"),
        new_code_cell("print(6 * 7)"),
        new_code_cell(DRAW, metadata=ABOUT),
        new_code_cell(SLIDER),
        new_code_cell(DRAWING, metadata=ABOUT | {"label": "fig-drawing"}),
        new_code_cell("import collab\ndef less(a, b): return a<b\ncollab.show_source(less)"),
    )
    runs.run(lesson, root / "runs")
    return root


@pytest.fixture
def root(original, tmp_path):
    return shutil.copytree(original, tmp_path / "repository")


@pytest.fixture
def lesson(root):
    return root / "notebooks/01-first.ipynb"


def edit(lesson, index, source):
    notebook = lessons.read(lesson)
    notebook.cells[index].source = source
    nbformat.write(notebook, lesson)


def test_site_has_outputs_formulas_and_addressable_figures_and_needs_no_network(root, lesson):
    out = root / "site"
    site.build({lesson: runs.kept(lesson, root / "runs", any_collab=True)}, out, root)

    page = (out / "notebooks/01-first.html").read_text()
    assert ">42\n" in page
    assert "<mfrac>" in page
    assert re.search(r'<span style="color[^>]*>return</span> a&lt;b</pre>', page)
    assert re.search(r'<figure[^>]* id="fig-line"', page)
    assert 'alt="It rises: &quot;steeply&quot;."' in page
    assert "IntSlider(value" not in page
    assert (out / "figures/fig-line.png").read_bytes().startswith(b"\x89PNG")
    assert "<circle" in (out / "figures/fig-drawing.svg").read_text()
    assert 'href="figures/fig-line.png"' in (out / "figures.html").read_text()
    assert "01-first.html#fig-line" in (out / "docs/teaching.html").read_text()
    inventory = zlib.decompress((out / "objects.inv").read_bytes().split(b"\n", 4)[4])
    assert b"fig-line std:label -1 notebooks/01-first.html#$ A line." in inventory
    for path in out.rglob("*.html"):
        assert not re.findall(r'<(?:script|link|img)[^>]*="(?:https?:)?//', path.read_text())


def test_site_offers_each_lesson_with_the_url_for_colab(root, lesson, monkeypatch):
    monkeypatch.setenv("COLLAB_INSTALL_URL", "git+https://example.org/collab.git")
    executed = runs.kept(lesson, root / "runs", any_collab=True)
    edit(lesson, 1, lessons.read(lessons.find()[0]).cells[1].source)
    site.build({lesson: executed}, root / "site", root)
    assert (
        f'<a href="{lesson.name}" download>' in (root / "site/notebooks/01-first.html").read_text()
    )
    offered = lessons.read(root / "site/notebooks" / lesson.name)
    assert 'url = "git+https://example.org/collab.git"\n' in offered.cells[1].source


def test_broken_link_fails_the_build_and_leaves_the_old_site(root, lesson):
    out = root / "site"
    out.mkdir()
    (out / "objects.inv").write_text("old")
    edit(lesson, 0, "# 1. First\n\n[Next](02-missing.ipynb)")
    with pytest.raises(BookError, match=r"01-first.*02-missing"):
        site.build({lesson: runs.kept(lesson, root / "runs", any_collab=True)}, out, root)
    assert (out / "objects.inv").read_text() == "old"


def test_folder_that_is_no_book_is_not_replaced(root):
    with pytest.raises(BookError, match="other than a book"):
        site.build({}, root / "docs", root)
    assert (root / "docs/teaching.md").exists()


def test_run_is_kept_through_new_prose_but_not_new_code_or_data(root, lesson):
    edit(lesson, 0, "# 1. Reworded")
    kept = runs.kept(lesson, root / "runs")
    assert (kept.cells[0].source, kept.cells[1].outputs[0].text) == ("# 1. Reworded", "42\n")

    (lesson.parent / "data").mkdir()
    (lesson.parent / "data/saved.json").write_text("{}")
    assert runs.kept(lesson, root / "runs") is None
    assert runs.kept(lesson, root / "runs", any_collab=True) is not None

    edit(lesson, 1, "print(6 * 9)")
    assert runs.kept(lesson, root / "runs", any_collab=True) is None


@pytest.mark.parametrize("damage", [b"", b"[]", b"{}", b'{"cells": [', b"\xff\xfe"])
def test_damaged_run_is_not_used(root, lesson, damage):
    (root / "runs" / lesson.name).write_bytes(damage)
    assert runs.kept(lesson, root / "runs") is None


@pytest.mark.parametrize(
    ("index", "about", "complaint"),
    [
        (2, {}, "cell 2 has a figure, so its metadata needs label, caption, alt"),
        (2, ABOUT | {"label": "../line"}, "write it like fig-"),
        (1, ABOUT, "drew 0 figures"),
        (3, ABOUT, "an earlier cell has too"),
    ],
)
def test_figure_without_an_address_of_its_own_is_refused(root, lesson, index, about, complaint):
    executed = runs.kept(lesson, root / "runs", any_collab=True)
    executed.cells[index].metadata = nbformat.from_dict(about)
    with pytest.raises(BookError, match=complaint):
        lessons.pictures(lesson, executed)


def test_two_lessons_cannot_share_a_label(root, lesson):
    executed = runs.kept(lesson, root / "runs", any_collab=True)
    with pytest.raises(BookError, match=r"01-first.ipynb and 02-second.ipynb"):
        site.build(
            {lesson: executed, lesson.with_name("02-second.ipynb"): executed}, root / "site", root
        )


@pytest.mark.parametrize(
    ("cell", "complaint"),
    [
        (new_code_cell("1 / 0"), "ZeroDivisionError"),
        (new_code_cell("1 / 1", metadata={"tags": ["raises-exception"]}), "should fail"),
    ],
    ids=["fails", "does not fail"],
)
def test_cell_that_does_not_do_as_tagged_fails_the_run(tmp_path, cell, complaint):
    with pytest.raises(BookError, match=complaint):
        runs.run(write(tmp_path / "01-bad.ipynb", cell), tmp_path / "runs")
    assert not (tmp_path / "runs").exists()


def test_handout_loses_the_solutions_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("COLLAB_INSTALL_URL", "https://example.org/collab.whl")
    handout.write(tmp_path / "handout")
    for path in lessons.find():
        whole, given = (
            lessons.read(folder / path.name) for folder in (path.parent, tmp_path / "handout")
        )
        colab, *rest = lessons.cells_of(given, "code")
        assert 'url = "https://example.org/collab.whl"\n' in colab.source
        assert rest == lessons.cells_of(whole, "code")[1:]
        before, after = ("\n".join(cell.source for cell in each.cells) for each in (whole, given))
        assert ("<details>" in before, "details>" in after) == (True, False), path.name
        numbered = re.compile(r"^(?:#+|\d\.) .*", re.MULTILINE)
        outside = re.sub(r"(?s)<details>.*?</details>", "", before)
        assert numbered.findall(after) == numbered.findall(outside)
    with pytest.raises(BookError, match="name a new folder"):
        handout.write(tmp_path / "handout")


def test_unknown_lesson_gets_one_message():
    command = [sys.executable, "-m", "book", "run", "99"]
    done = subprocess.run(command, cwd=lessons.ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.strip() == "0 lessons begin with '99'; give a number, such as 03"
