import inspect
import re
import sys
from itertools import pairwise
from pkgutil import resolve_name

import nbformat
import pytest
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from book import lessons, runs
from book.lessons import FOLDER, cells_of
from collab.cli import colab
from collab.cluster.launcher import find_library
from collab.communication import Communicator
from collab.communication.device import hardware

LESSONS = lessons.find()
NOTEBOOKS = sorted(p for p in FOLDER.rglob("*.ipynb") if ".ipynb_checkpoints" not in p.parts)
BINDER_BYTES = 2e9
PLOT_CALL = re.compile(r"^[^#\n]*\.plot\(", re.MULTILINE)
INDEX_ROW = re.compile(r"^\| \[(\d+)\. .*\]\((.*)\) \|.*\?.*\|([\d, ]*)\| (\d+) \|$", re.MULTILINE)
# Other people's pages point at these. Add a new figure here, and remove none.
PUBLISHED = (lessons.ROOT / "tests/lessons/published_figures.txt").read_text().split()


def name_of(path):
    return str(path.relative_to(FOLDER))


def prose_of(path):
    return "\n".join(cell.source for cell in cells_of(lessons.read(path), "markdown"))


def test_lessons_are_numbered_and_start_at_the_first():
    names = [path.name for path in LESSONS]
    assert names[:1] == ["01-ranks-and-collectives.ipynb"]
    assert all(re.fullmatch(r"\d\d-[a-z0-9-]+\.ipynb", name) for name in names), names
    assert len({name[:2] for name in names}) == len(names)


def test_index_has_every_lesson_once_with_its_prerequisites_and_time():
    rows = INDEX_ROW.findall((FOLDER / "README.md").read_text())
    assert sorted(link for _, link, _, _ in rows) == [path.name for path in LESSONS]
    for number, link, needs, _ in rows:
        assert int(number) == int(link[:2])
        earlier = [int(need) for need in re.findall(r"\d+", needs)]
        assert bool(earlier) == (number != "1")
        assert all(need < int(number) for need in earlier)


def test_figures_keep_their_labels():
    cells = [cell for path in LESSONS for cell in lessons.read(path).cells]
    labels = [cell.metadata.label for cell in cells if "label" in cell.metadata]
    assert sorted(labels) == sorted(set(PUBLISHED))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=name_of)
def test_notebook_is_valid_and_has_no_outputs(path):
    notebook = lessons.read(path)
    nbformat.validate(notebook)
    assert notebook.metadata.kernelspec.name == "python3"
    for cell in cells_of(notebook, "code"):
        assert (cell.outputs, cell.execution_count) == ([], None), cell.source


@pytest.mark.parametrize("path", LESSONS, ids=name_of)
@pytest.mark.parametrize("heading", ["goals", "exercises", "papers"])
def test_lesson_has_heading(path, heading):
    assert re.search(rf"^#+ .*\b{heading}\b", prose_of(path), re.MULTILINE | re.IGNORECASE)


@pytest.mark.slow
def test_torch_has_the_names_that_the_lessons_give():
    prose = "\n".join(map(prose_of, LESSONS))
    names = set(re.findall(r"`((?:torch|dist)(?:\.\w+)+)", prose))
    assert len(names) > 25
    for name in names:
        resolve_name(re.sub(r"^dist\.", "torch.distributed.", name))


def test_first_lesson_gives_torchs_name_for_every_call():
    methods = inspect.getmembers(Communicator, inspect.isfunction)
    calls = {name for name, f in methods if "async_op" in inspect.signature(f).parameters}
    table = prose_of(LESSONS[0]).partition("| In torch.distributed |")[2]
    public = {name for name in calls if not name.startswith("_")}
    assert "alltoallv" in public
    assert public <= set(re.findall(r"`comm\.(\w+)\(", table))


@pytest.mark.parametrize("path", LESSONS[:11] + LESSONS[12:], ids=name_of)
def test_only_the_lesson_on_gpus_uses_cuda_itself(path):
    assert not re.findall(r"\.cuda\b|\bcupy\b", path.read_text())


@pytest.mark.parametrize("path", LESSONS[1:], ids=name_of)
def test_lesson_begins_with_the_cell_for_colab(path):
    first, mine = (cells_of(lessons.read(each), "code")[0] for each in (LESSONS[0], path))
    assert "google.colab" in mine.source
    assert (mine.source, mine.metadata) == (first.source, first.metadata)
    assert b"example.org" in colab.with_url(path.read_bytes(), "https://example.org/collab.whl")


@pytest.mark.parametrize("path", LESSONS, ids=name_of)
def test_no_sentence_is_cut_off_by_a_line_that_looks_like_markup(path):
    # As when a line happens to begin with "1." or "- ", which makes it a list.
    for cell in cells_of(lessons.read(path), "markdown"):
        for node in SyntaxTreeNode(MarkdownIt().parse(cell.source)).walk():
            for above, below in pairwise(node.children):
                if above.type == "paragraph":
                    assert above.map[1] < below.map[0], cell.source.splitlines()[below.map[0]]


@pytest.mark.parametrize("path", LESSONS, ids=name_of)
def test_links_lead_to_the_next_lesson_and_work_in_a_students_copy(path):
    links = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose_of(path))
    assert [link for link in links if ".." in link or not (FOLDER / link).exists()] == []
    for following in LESSONS[LESSONS.index(path) + 1 :][:1]:
        assert following.name in links


@pytest.mark.timeout(330)
@pytest.mark.parametrize(
    "path",
    [pytest.param(p, marks=() if p.name[:2] == "01" else pytest.mark.slow) for p in LESSONS],
    ids=name_of,
)
def test_lesson_runs_top_to_bottom(path):
    # This raises for a cell that fails or should have, a figure that is missing or has no label,
    # and a process left behind. It keeps the run, so that `make book` need not repeat it.
    notebook = runs.run(path)
    if any(PLOT_CALL.search(cell.source) for cell in cells_of(notebook, "code")):
        assert lessons.pictures(path, notebook)
    if sys.platform == "linux" and hardware.resolve("auto") == "cpu":  # as on Binder
        assert 1e8 < notebook.metadata.run.peak_bytes < BINDER_BYTES


@pytest.mark.slow
@pytest.mark.timeout(330)
def test_first_lesson_runs_on_a_larger_cluster(tmp_path):
    # As it must when COLLAB_PROFILE names an ipcluster that is running already.
    lesson = tmp_path / "lessons" / LESSONS[0].name
    lesson.parent.mkdir()
    lesson.write_text(LESSONS[0].read_text().replace("collab.start(4)", "collab.start(8)"))
    assert "I am rank 7 of 8" in nbformat.writes(runs.run(lesson, tmp_path / "runs"))


@pytest.mark.slow
@pytest.mark.timeout(330)
def test_lesson_on_gpus_goes_on_without_symmetric_memory(monkeypatch):
    if find_library().vendor != "MPICH" or hardware.resolve("auto") != "cpu":
        pytest.skip("needs MPICH on the CPU, which can be told that its ranks share no memory")
    monkeypatch.setenv("MPIR_CVAR_NOLOCAL", "1")
    notebook = lessons.read(LESSONS[11])
    wanted = ("collab.start(", "def staged_allreduce", "has_symmetric_memory")
    notebook.cells = [c for c in cells_of(notebook, "code") if any(w in c.source for w in wanted)]
    runs.execute(notebook, LESSONS[11])
    assert "One-shot is left out below: symmetric memory" in notebook.cells[-2].outputs[0].text
    assert list(lessons.pictures(LESSONS[11], notebook)) == ["fig-one-shot"]
