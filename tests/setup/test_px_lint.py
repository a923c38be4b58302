import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

ROOT = Path(__file__).parents[2]


def lint(folder, *options):
    command = [sys.executable, ROOT / "scripts/lint_px_cells.py", folder, *options]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def write(folder, *sources):
    cells = [new_markdown_cell("%%px is a magic"), *map(new_code_cell, sources)]
    nbformat.write(new_notebook(cells=cells), folder / "lesson.ipynb")


def test_engines_know_comm_pushed_names_and_earlier_cells(tmp_path):
    write(
        tmp_path,
        "cluster.push(\n    steps=int(3),\n    rate=0.1,\n)",
        "%px scale = 2",
        "%%px\ndef double(x):\n    return scale * x",
        "%%px --targets 0\nprint(double(comm.rank), steps, rate)",
    )
    done = lint(tmp_path)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("sources", "complaint"),
    [
        (["%%px\nprint(com.rank)"], "Undefined name `com`"),
        (["import math", "%%px\nprint(math.pi)"], "cell 3"),
        (["%px print(nothing)"], "Undefined name `nothing`"),
        (["%%px\nfor x in"], "syntax"),
        (["%%px\nx=1"], "cells [2] are not formatted"),
    ],
)
def test_a_mistake_is_caught(tmp_path, sources, complaint):
    write(tmp_path, *sources)
    done = lint(tmp_path)
    assert done.returncode == 1
    assert complaint in done.stdout


def test_formatting_touches_only_the_body_of_px_cells(tmp_path):
    write(tmp_path, "y=2", "%%px --block\nx=1")
    assert lint(tmp_path, "--format").returncode == 0
    cells = nbformat.read(tmp_path / "lesson.ipynb", 4).cells
    assert [cell.source for cell in cells] == ["%%px is a magic", "y=2", "%%px --block\nx = 1"]


def test_finding_no_notebook_fails(tmp_path):
    done = lint(tmp_path)
    assert done.returncode and "no notebooks" in done.stderr
