import os
import re
import shutil
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import nbformat
import psutil
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[2] / "notebooks"
LESSONS = sorted(FOLDER.glob("*.ipynb"))
NOTEBOOKS = sorted(p for p in FOLDER.rglob("*.ipynb") if ".ipynb_checkpoints" not in p.parts)
MARK = "COLLAB_TEST_LESSON"
PLOT_CALL = re.compile(r"^[^#\n]*\.plot\(", re.MULTILINE)


def name_of(path):
    return str(path.relative_to(FOLDER))


def cells_of(notebook, kind):
    return [cell for cell in notebook.cells if cell.cell_type == kind]


def execute(path, mark):
    """Run every cell; an error in one that is not tagged `raises-exception` raises here."""
    notebook = nbformat.read(path, as_version=4)
    # With no folders to search, the only kernel is the one ipykernel offers for sys.executable.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    assert manager.kernel_spec.argv[0] == sys.executable
    environment = {**os.environ, MARK: mark}
    environment.pop("MPLBACKEND", None)  # the kernel then draws inline
    client = NotebookClient(notebook, km=manager, timeout=300)
    client.execute(cwd=str(path.parent), env=environment, cleanup_kc=True)
    return notebook


def processes_marked(mark):
    """The environment finds even those whose parent has died."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARK) == mark:
                found.append(process)
    return found


def end_survivors(mark):
    deadline = time.monotonic() + 15
    while (survivors := processes_marked(mark)) and time.monotonic() < deadline:
        time.sleep(0.1)
    commands = []
    for process in survivors:
        with suppress(psutil.Error):
            commands.append(" ".join(process.cmdline()))
            process.kill()
    return commands


def test_lessons_are_numbered_and_start_at_the_first():
    names = [path.name for path in LESSONS]
    assert names[:1] == ["01-ranks-and-collectives.ipynb"]
    assert all(re.fullmatch(r"\d\d-[a-z0-9-]+\.ipynb", name) for name in names), names
    assert len({name[:2] for name in names}) == len(names)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=name_of)
def test_notebook_is_valid_and_has_no_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert notebook.metadata.kernelspec.name == "python3"
    for cell in cells_of(notebook, "code"):
        assert (cell.outputs, cell.execution_count) == ([], None), cell.source


@pytest.mark.parametrize("path", LESSONS, ids=name_of)
@pytest.mark.parametrize("heading", ["goals", "exercises"])
def test_lesson_has_heading(path, heading):
    prose = "\n".join(cell.source for cell in cells_of(nbformat.read(path, 4), "markdown"))
    assert re.search(rf"^#+ .*\b{heading}\b", prose, re.MULTILINE | re.IGNORECASE)


@pytest.mark.timeout(330)
@pytest.mark.parametrize(
    "path",
    [*LESSONS[:3], *(pytest.param(path, marks=pytest.mark.slow) for path in LESSONS[3:])],
    ids=name_of,
)
def test_lesson_runs_top_to_bottom(path, tmp_path):
    copy = shutil.copytree(FOLDER, tmp_path / "lessons") / path.name
    mark = uuid.uuid4().hex
    try:
        notebook = execute(copy, mark)
    finally:
        survivors = end_survivors(mark)
    assert survivors == []

    code = cells_of(notebook, "code")
    for cell in code:
        raised = any(output.output_type == "error" for output in cell.outputs)
        assert raised == ("raises-exception" in cell.metadata.get("tags", [])), cell.source
    if any(PLOT_CALL.search(cell.source) for cell in code):
        shown = {kind for cell in code for out in cell.outputs for kind in out.get("data", {})}
        assert shown & {"image/png", "image/svg+xml"}
