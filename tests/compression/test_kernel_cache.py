"""The Numba kernels load late, and are compiled once for all the processes of a machine."""

import os
import subprocess
import sys

import pytest

# A small kernel stands for the real ones, which take seconds to compile.
SCRIPT = """
import sys
from collab.compression._kernels.cpu.jit import compile_once, kernel

@kernel
def double(x):
    return 2 * x

print("ready", flush=True)
sys.stdin.read()
compile_once(double, 1)
print(double(21), len(double.stats.cache_misses), double.stats.cache_path)
"""


def test_importing_loads_nothing_heavy():
    heavy = "{'numba', 'torch', 'cupy', 'pandas', 'matplotlib', 'mpi4py.MPI'}"
    code = f"import sys, collab.compression; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("writable", [True, False], ids=["usual", "read-only package and home"])
def test_processes_that_start_together_compile_once(tmp_path, writable):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    environment = {**os.environ, "TMPDIR": str(tmp_path), "NUMBA_CACHE_DIR": ""}
    if not writable:  # a file in a folder's place stops root too
        (tmp_path / "__pycache__").touch()
        environment |= {"HOME": str(script), "XDG_CACHE_HOME": str(script)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, script], env=environment, **pipes) as one,
        subprocess.Popen([sys.executable, script], env=environment, **pipes) as two,
    ):
        ready = [process.stdout.readline() for process in (one, two)]
        one.stdin.close()
        two.stdin.close()
        answers, misses, folders = zip(*(p.stdout.read().split() for p in (one, two)), strict=True)
    assert ready == ["ready\n"] * 2 and answers == ("42", "42")
    assert sorted(misses) == ["0", "1"]
    assert ("__pycache__" if writable else "collab-numba") in folders[0]


def test_a_changed_helper_is_compiled_again(tmp_path):
    (tmp_path / "script.py").write_text(
        "from collab.compression._kernels.cpu.jit import kernel\n"
        "from helpers import factor\n"
        "print(kernel(lambda x: factor() * x)(21))\n"
    )
    for factor in (2, 10):
        (tmp_path / "helpers.py").write_text(
            f"from collab.compression._kernels.cpu.jit import helper\n"
            f"factor = helper(lambda: {factor})\n"
        )
        said = subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True)
        assert int(said) == factor * 21
