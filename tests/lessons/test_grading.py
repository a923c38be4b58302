"""The assignment in docs/teaching.md, through nbgrader from release to marks."""

import csv
import os
import re
import site
import subprocess
import sys
import venv

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from book.lessons import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]
STUB = "    # YOUR CODE HERE\n    raise NotImplementedError()"
ROLES = [{"locked": True}, {"solution": True}, {"locked": True, "grade": True, "points": 5}]


@pytest.fixture
def nbgrader(tmp_path, run_job):
    """In an environment of its own, since it would add its menus to our JupyterLab."""
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join([*site.getsitepackages(), str(ROOT)]))
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", "nbgrader==0.9.6"], check=True)
    environment = {**os.environ, "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
    # So that the kernel is the Python that has the MPI.
    environment["JUPYTER_PATH"] = str(tmp_path / "share/jupyter")
    kernel = [sys.executable, "-m", "ipykernel", "install", "--prefix", tmp_path]
    subprocess.run(kernel, check=True)

    def run(*arguments):
        command = [python, "-m", "nbgrader", *arguments]
        done = run_job(command, timeout=300, cwd=tmp_path, env=environment)
        assert done.returncode == 0, done.stderr

    return run


def write(notebook, folder):
    folder.mkdir(parents=True)
    nbformat.write(notebook, folder / "doubling.ipynb")


def test_only_the_right_answer_gets_the_points(nbgrader, tmp_path):
    section = (ROOT / "docs/teaching.md").read_text().partition("## Grading with nbgrader")[2]
    sources = re.findall(r"```python\n(.*?)\n```", section, re.DOTALL)
    plain = {"schema_version": 3, "locked": False, "solution": False, "grade": False}
    cells = [
        new_code_cell(source, metadata={"nbgrader": plain | role | {"grade_id": f"cell-{index}"}})
        for index, (source, role) in enumerate(zip(sources, ROLES, strict=True))
    ]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    write(new_notebook(cells=cells, metadata=kernel), tmp_path / "source/ps1")
    nbgrader("generate_assignment", "ps1")

    released = nbformat.read(tmp_path / "release/ps1/doubling.ipynb", 4)
    blank = released.cells[1].source
    assert blank.endswith(STUB)
    answers = {
        "right": sources[1],
        "blank": blank,
        "wrong": sources[1].replace("+=", "-="),
        "deadlocked": blank.replace(STUB, "    comm.send(x, comm.rank ^ 1)"),
    }
    for student, answer in answers.items():
        released.cells[1].source = answer
        write(released, tmp_path / "submitted" / student / "ps1")
    nbgrader("autograde", "ps1", "--Execute.timeout=180")
    nbgrader("export")

    with (tmp_path / "grades.csv").open() as file:
        marks = {row["student_id"]: float(row["score"]) for row in csv.DictReader(file)}
    assert marks == {"right": 5, "blank": 0, "wrong": 0, "deadlocked": 0}
    for student, feedback in [("blank", "not attempted"), ("deadlocked", "deadlock")]:
        graded = nbformat.read(tmp_path / "autograded" / student / "ps1/doubling.ipynb", 4)
        assert feedback in graded.cells[2].outputs[0].evalue
