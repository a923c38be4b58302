import subprocess
import sys

import pytest

import collab

FAILING_COMMAND = """
import collab, collab.cli

@collab.cli.app.command()
def fail():
    raise {error}

collab.cli.main()
"""


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def fail_with(error):
    return python("-c", FAILING_COMMAND.format(error=error), "fail")


def test_version():
    assert python("-m", "collab.cli", "--version").stdout == f"collab {collab.__version__}\n"


def test_the_command_line_starts_without_the_heavy_libraries():
    loaded = python("-c", "import sys, collab.cli; print(*sys.modules)").stdout.split()
    assert "collab.cli" in loaded
    heavy = {"torch", "numba", "pandas", "matplotlib", "mpi4py", "ipyparallel", "cupy"}
    assert not heavy.intersection(loaded)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("ValueError('no such method')", "no such method"),
        ("FileNotFoundError(2, 'No such file', 'a.json')", "a.json: No such file"),
        ("collab.ClusterError('no launcher')", "no launcher"),
        ("collab.RankError('rank 1 raised')", "rank 1 raised"),
        ("TimeoutError()", "TimeoutError"),
    ],
)
def test_an_expected_error_is_one_message(error, message):
    done = fail_with(error)
    assert (done.returncode, done.stdout, done.stderr) == (1, "", f"collab: {message}\n")


def test_a_bug_keeps_its_traceback():
    assert "Traceback" in fail_with("KeyError('oops')").stderr


def test_a_traceback_can_be_asked_for(monkeypatch):
    monkeypatch.setenv("COLLAB_TRACEBACK", "1")
    assert "Traceback" in fail_with("ValueError('why?')").stderr
