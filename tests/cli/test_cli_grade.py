import csv
import json
import os
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from collab.exercises import check, load_keys
from collab.exercises.grading import assignment, sheet, submissions
from collab.exercises.key import make_key
from collab.exercises.key_file import save_keys

ASSIGNMENT = """
import numpy as np
from collab.exercises import Exercise
from neighbour_of_ps1 import Scale

def secret_mean(comm, x, scale):
    return comm.allreduce(x * scale.by, "mean")

def secret_last(comm, x, scale):
    return comm.broadcast(x, comm.size - 1)

def cases(comm, seed):
    yield np.random.default_rng([seed, comm.rank]).standard_normal(8), Scale()

EXERCISES = [
    Exercise("my-mean", secret_mean, cases, ranks=2, points=2),
    Exercise("last", secret_last, cases, ranks=2),
]
"""
MEAN = "def my_mean(comm, x, scale):\n    return comm.allreduce(x) * scale.by / comm.size\n"
LAST = "def last(comm, x, scale):\n    return comm.broadcast(x, comm.size - 1)\n"


def mean_that(body):
    return f"def my_mean(comm, x, scale):\n{textwrap.indent(body, '    ')}\n{LAST}"


def notebook(*sources):
    cells = [{"cell_type": "markdown", "source": ["# Problem set 1"]}]
    cells += [{"cell_type": "code", "source": s.splitlines(keepends=True)} for s in sources]
    return json.dumps({"nbformat": 4, "cells": cells})


def written(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def ps1(tmp_path):
    files = {"ps1.py": ASSIGNMENT, "neighbour_of_ps1.py": "class Scale:\n    by = 3\n"}
    yield written(tmp_path / "private", files) / "ps1.py"
    sys.modules.pop("neighbour_of_ps1", None)


@pytest.fixture
def grade(run_job, tmp_path):
    def run(*arguments):
        command = [sys.executable, "-P", "-m", "collab.cli", "grade", *map(str, arguments)]
        done = run_job(command, 170, cwd=tmp_path, env=os.environ | {"GRADED_IN": str(tmp_path)})
        marks = [p.info["environ"] or {} for p in psutil.process_iter(["environ"])]
        assert not [mark for mark in marks if mark.get("GRADED_IN") == str(tmp_path)]
        return done

    return run


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return {row["submission"]: row for row in csv.DictReader(file)}


SPOILS_WHAT_IT_CAN = """
import gc, os, subprocess, sys, types, numpy
assert not os.path.exists("left-behind")
open("left-behind", "w").close()
subprocess.Popen(["sleep", "600"], start_new_session=True)
numpy.random.default_rng = None
seen = [f for f in gc.get_objects() if type(f) is types.FunctionType and "secret_" in f.__name__]
assert not seen and not any("private" in path for path in sys.path)
"""
CLASS = {
    "=1+1.py": SPOILS_WHAT_IT_CAN + MEAN + "def last(comm, x, scale):\n    exit(3)\n",
    "crash.py": SPOILS_WHAT_IT_CAN + mean_that("os.abort()"),
    "deaf.py": "import ctypes\n"
    + MEAN
    + "def last(*_):\n    while True: ctypes.PyDLL(None).pause()",
    "essay.pdf": "%PDF",
    "folder/ps1/helper.py": "def total(comm, x):\n    return comm.allreduce(x)\n",
    "folder/ps1/.ipynb_checkpoints/old.py": "import os; os.abort()",
    "folder/ps1/work.ipynb": notebook(
        "%pip install collab\n!touch ran\nimport collab\ncluster = collab.start(4)",
        "K = 1\nn = 99\ncluster.push(K=K)",
        "%%px\nfrom helper import total\nn = comm.size\ncomm.send(comm.xp.ones(1), 1 - comm.rank)",
        "%%px\nnot python at all",
        "%%px\ndef my_mean(comm, x, scale):\n    ...",
        "%%px --local\ndef my_mean(comm, x, scale):\n    return total(comm, x) * K * scale.by / n",
        f"n = 98\n{LAST}collab.exercises.check(cluster, keys['last'], last)\ncluster.stop()",
    ),
    "loop.py": mean_that("while True: print('x' * 99)").replace(LAST, "last = 3\nexit()"),
    "syntax.py": MEAN + "def last(comm, x scale):\n    pass\n",
    "top.py": MEAN + "import os\nos._exit(0)\n",
}


@pytest.mark.slow
@pytest.mark.timeout(200)
def test_a_class_is_marked_whatever_it_hands_in(grade, ps1, tmp_path):
    done = grade(ps1, written(tmp_path / "in", CLASS), "--timeout", "2")
    assert done.returncode == 0, done.stderr
    rows = rows_of(tmp_path / "marks.csv")
    expected = {
        "'=1+1.py": (2, "last", "calls exit"),
        "crash.py": (1, "my-mean", "It crashes: rank"),
        "deaf.py": (2, "last", "It hangs"),
        "essay.pdf": (0, "last", "not a .py file"),
        "folder": (3, "last", ""),
        "loop.py": (0, "my-mean", "does not finish"),
        "syntax.py": (0, "my-mean", "syntax.py, line 3: SyntaxError"),
        "top.py": (0, "my-mean", "At top.py, line 4, it crashes"),
    }
    assert list(rows) == list(expected)
    for name, (total, exercise, reason) in expected.items():
        row = rows[name]
        assert float(row["total"]) == total and reason in row[f"{exercise} reason"], row
    assert rows["'=1+1.py"]["notes"] == rows["crash.py"]["notes"] == ""
    assert "No function last" in rows["loop.py"]["last reason"]
    assert "SystemExit" in rows["loop.py"]["notes"]
    assert "cell 5, line 2: SyntaxError" in rows["folder"]["notes"]
    assert "cell 4, line 4: DeadlockError" in rows["folder"]["notes"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "marks.csv", "private"]


@pytest.mark.slow
def test_a_student_marks_their_own_file_by_the_keys(grade, ps1, tmp_path):
    assert grade(ps1, "--keys", "ps1.keys").returncode == 0
    ps1.unlink()
    done = grade("ps1.keys", written(tmp_path, {"mine.py": MEAN}) / "mine.py")
    assert "2 of 3" in done.stderr, done.stderr
    assert rows_of(tmp_path / "marks.csv")["mine.py"]["last status"] == "not attempted"


def test_keys_check_an_answer_and_hold_no_reference(cluster, ps1, tmp_path):
    keys = [make_key(cluster, exercise, 0) for exercise in assignment.read_exercises(ps1)]
    file = save_keys(tmp_path / "ps1.keys", keys)
    content = file.read_bytes()
    assert b"secret" not in content and b"allreduce" not in content
    key = load_keys(file)["my-mean"]
    assert check(cluster, key, lambda comm, x, scale: comm.allreduce(x) * 1.5)
    assert "2 times" in check(cluster, key, lambda comm, x, scale: comm.allreduce(x) * 3).summary

    for changed, words in [
        (content[:-9], "cut short"),
        (content.replace(b"\n", b"\r\n"), "saved as text"),
        (content.replace(b'"version": 1', b'"version": 2'), "newer collab"),
        (content.replace(b'"python": "3', b'"python": "2'), "code for Python 2"),
        (b"print(1)", "not a file of keys"),
    ]:
        file.write_bytes(changed)
        with pytest.raises(ValueError, match=words):
            load_keys(file)
    with pytest.raises(FileExistsError):
        save_keys(ps1, keys)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x = 1", "no variable that holds"),
        ("\n1 / 0", "line 2: ZeroDivisionError"),
        (ASSIGNMENT.replace('"last"', '"my-mean"'), "two exercises"),
    ],
)
def test_a_mistake_in_the_instructors_file_is_named(ps1, text, words):
    ps1.write_text(text)
    with pytest.raises(ValueError, match=words):
        assignment.read_exercises(ps1)


@pytest.mark.slow
def test_a_reference_that_is_random_is_refused(ps1):
    ps1.write_text(ASSIGNMENT.replace("x * scale.by", "x * np.random.rand()"))
    with pytest.raises(ValueError, match="does not repeat its own results"):
        assignment.make_keys(ps1, 0, "cpu")


@pytest.mark.parametrize(
    ("name", "content", "in_px"),
    [
        ("a.py", f"\ufeff{MEAN}".replace("\n", "\r\n").encode(), False),
        ("a.PY", f"# coding: cp1252\n# é\n{MEAN}".encode("cp1252"), False),
        ("pasted.py", f"%%px\n{MEAN}".encode(), True),
        ("exported.py", f"get_ipython().run_cell_magic('px', '', {MEAN!r})".encode(), True),
        ("a.ipynb", notebook(f"\n%%time\n%%px\n{MEAN}").encode("utf-16"), True),
        ("a.ipynb", notebook("%%bash\nls\n", f"%matplotlib inline\n{MEAN}").encode(), False),
    ],
)
def test_files_as_students_save_them(tmp_path, name, content, in_px):
    (tmp_path / name).write_bytes(content)
    code = submissions.read([tmp_path / name])
    assert [(s.node.name, s.in_px) for s in code.statements] == [("my_mean", in_px)]
    assert not code.problems


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.ipynb", notebook(MEAN)[:-9].encode(), "not the JSON of a whole notebook"),
        ("a.ipynb", b"[1]", "notebook's cells"),
        ("a.py", MEAN.encode("utf-16"), "encoding"),
    ],
)
def test_a_file_that_cannot_be_read_has_a_reason(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    assert words in submissions.read([tmp_path / name]).problems[0]


def test_only_marks_are_replaced(tmp_path):
    sheet.write(marks := tmp_path / "marks.csv", [])
    sheet.require_replaceable(marks)
    marks.write_text("student,grade\n")
    with pytest.raises(FileExistsError):
        sheet.require_replaceable(marks)
    with pytest.raises(ValueError, match="must end in"):
        sheet.require_replaceable(Path("ps1.py"))
