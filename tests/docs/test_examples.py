"""Every example in the manual is executed. `manual.py` says how a page controls that."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import manual
import pytest
import typer.main
from IPython.core.inputtransformer2 import TransformerManager

from collab.cli import app

sys.path.append(str(manual.ROOT / "tests" / "cluster"))
from kernel import Kernel

# The pages that neither train nor sweep.
QUICK = ("cluster", "communicator", "compression", "log-and-link", "mistakes", "results")

# Files that the reader is taken to have.
LOGS = {"all_reduce_perf.log": "nccl_all_reduce.log", "osu_allreduce.out": "osu_allreduce.log"}

NEW_PAGE = """\
%reset -f
import os, collab
os.chdir({folder!r})
cluster = collab.start(4, "cpu", replace=True)
"""
NEW_PAGE_ON_RANKS = """\
%%px
get_ipython().run_line_magic("reset", "-f")
import os, collab
os.chdir({folder!r})
comm = collab.world()
comm.log.stop()
comm.log.clear()
del os, collab
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One notebook and its cluster for all pages."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    inline = "module://matplotlib_inline.backend_inline"
    kernel = Kernel(tmp_path_factory.mktemp("manual"), PATH=path, MPLBACKEND=inline)
    yield kernel
    kernel.run("cluster.stop()")
    kernel.close()


def run_page(kernel, folder, examples):
    for name, sample in LOGS.items():
        shutil.copy(manual.ROOT / "tests" / "results" / "data" / sample, folder / name)
    for cell in (NEW_PAGE, NEW_PAGE_ON_RANKS):
        assert not kernel.run(cell.format(folder=str(folder))).error
    for example in examples:
        code = f"%%bash -e\n{example.code}" if example.language == "sh" else example.code
        error = re.sub(r"\x1b\[[\d;]*m", "", kernel.run(code).error)
        if example.how.startswith("raises"):
            expected = example.how.split()[1]
            named = re.search(rf"\b{expected}(:| on rank)", error)
            assert named, f"{example.place}: no {expected}\n{error}"
        elif error:
            pytest.fail(f"{example.place}\n{error}", pytrace=False)


def cells(page):
    return [example for example in manual.examples(page) if example.runs_in_notebook]


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=() if Path(page).stem in QUICK else pytest.mark.slow)
        for page in manual.PAGES
        if cells(page)
    ],
)
def test_a_page_runs_from_top_to_bottom(kernel, tmp_path, page):
    run_page(kernel, tmp_path, cells(page))


@pytest.mark.parametrize(
    ("markdown", "message"),
    [
        ("```python\n%%px\nleft_over\n```", "(?s)page:1.*NameError"),
        ("<!-- example: raises KeyError -->\n```python\n1\n```", "page:2: no KeyError"),
        ("<!-- example: run -->\n```sh\nfalse\ntrue\n```", "page:2"),
        ("<!-- example: skip -->\n```python\n1\n```", "'skip' is no way to run"),
    ],
)
def test_a_wrong_example_fails(kernel, tmp_path, markdown, message):
    run_page(kernel, tmp_path, manual.parse("```python\n%%px\nleft_over = 1\n```", "earlier"))
    with pytest.raises((pytest.fail.Exception, AssertionError, ValueError), match=message):
        run_page(kernel, tmp_path, manual.parse(markdown, "page"))


def test_an_export_before_any_plot_leaves_plots_showing(tmp_path):
    kernel = Kernel(tmp_path, MPLBACKEND="module://matplotlib_inline.backend_inline")
    try:
        first = kernel.run("import collab\nmodel = collab.results.explore_step_time()\nmodel")
        assert ["text/html" in output for output in first.outputs] == [True]
        assert ["image/png" in output for output in kernel.run("model.plot();").outputs] == [True]
    finally:
        kernel.close()


EVERY = [example for page in manual.PAGES for example in manual.examples(page)]


@pytest.mark.slow
@pytest.mark.parametrize("example", [e for e in EVERY if e.is_script], ids=lambda e: e.place)
def test_a_script_runs_under_its_launcher(
    example, mpiexec, run_job, tmp_path, monkeypatch, request
):
    launcher, _, n = example.how.split()
    monkeypatch.chdir(tmp_path)
    if launcher == "mpiexec":
        done = mpiexec(int(n), example.code)
    else:
        # torchrun's store listens on every interface, so it gets a network with only loopback.
        isolated = request.getfixturevalue("only_loopback")
        Path("job.py").write_text(example.code)
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={n}"]
        command = [*isolated, *torchrun, "--master-addr=127.0.0.1", "job.py"]
        done = run_job(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0, done.stderr


def test_examples_of_every_kind_are_found():
    """The tests that take their cases from the pages would pass on none."""
    assert [page for page in QUICK if not cells(f"docs/{page}.md")] == []
    kinds = {example.how.partition(" ")[0] for example in EVERY}
    assert kinds == {"", "raises", "mpiexec", "torchrun", "needs", "run"}


def test_all_python_compiles_even_where_it_cannot_run():
    python = [example for example in EVERY if example.language == "python"]
    assert not all(example.runs_in_notebook for example in python)
    for example in python:
        code = re.sub(r"\A%%px.*", "", example.code)
        compile(TransformerManager().transform_cell(code), example.place, "exec")


def collab_commands(script):
    """The words after each `collab`, up to a pipe or a redirection."""
    for line in script.replace("\\\n", " ").splitlines():
        for command in re.findall(r"(?:^|[\s/])collab +([^|>&;#]*)", line.partition("#")[0]):
            yield shlex.split(command)


def test_every_collab_command_has_the_options_it_is_given():
    root = typer.main.get_command(app)
    scripts = [example for example in EVERY if example.language == "sh"]
    given = [(script.place, words) for script in scripts for words in collab_commands(script.code)]
    assert given
    for place, (name, *arguments) in given:
        if name.startswith("-"):
            continue
        assert name in root.commands, f"{place}: there is no `collab {name}`"
        try:
            root.commands[name].make_context(name, arguments)
        except Exception as error:
            pytest.fail(f"{place}: {error}")
