"""`%%px` and the cluster's life, in a real kernel."""

import re
import sys
import time
from pathlib import Path

import pytest
from kernel import Footprint, Kernel

START = "import collab\ncluster = collab.start(3, 'cpu')"


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    kernel = Kernel(folder)
    yield kernel
    footprint = Footprint(kernel)
    kernel.close()
    assert footprint.left() == []


@pytest.fixture
def kernel(shared_kernel):
    started = shared_kernel.run(START)
    assert (started.text, started.error) == ("", "")
    return shared_kernel


def assert_next_cell_works(kernel):
    assert kernel.run("%%px\ncomm.allreduce(comm.rank)").text == "[ranks 0-2] 3\n"


def test_engines_load_nothing_heavy(kernel):
    cell = kernel.run(
        "%%px\nimport sys\ncomm.allreduce(1)\n"
        "{'torch', 'pandas', 'matplotlib', 'numba', 'numpy'} & set(sys.modules)"
    )
    assert cell.text == "[ranks 0-2] {'numpy'}\n"
    assert kernel.run("%px 'collab.cluster.notebook' in sys.modules").text == "[ranks 0-2] False\n"


def test_output_is_in_rank_order_and_merged(kernel):
    cell = kernel.run(
        "%%px\nimport time\ntime.sleep(0.1 * (2 - comm.rank))\n"
        "print('odd' if comm.rank == 1 else 'even')\n"
        "comm.rank // 2"
    )
    assert cell.text == "[ranks 0, 2] even\n[rank 1] odd\n[ranks 0, 1] 0\n[rank 2] 1\n"


def test_a_long_cell_leaves_one_output(kernel):
    cell = kernel.run(
        "%%px\nimport time\nfor step in range(3):\n    print(step)\n    time.sleep(0.8)"
    )
    assert [output["text"] for output in cell.outputs] == ["[ranks 0-2]\n0\n1\n2\n"]


@pytest.mark.parametrize("end", ["\n", pytest.param(" ", marks=pytest.mark.slow)])
def test_traffic_grows_no_faster_than_the_text(kernel, end):
    cell = kernel.run(
        "%%px --targets 0\nimport time\nfor step in range(3000):\n"
        f"    print(f'{{step:099}}', end={end!r})\n    time.sleep(0.001)"
    )
    digits = re.sub(r"\[rank 0\]|\s", "", cell.text)
    assert digits == "".join(f"{step:099}" for step in range(3000))
    assert cell.traffic < 3 * len(digits)


WAIT_FOR_GO = "while not os.path.exists('go'): time.sleep(0.01)\ncomm.barrier()\n"


def test_a_running_cell_shows_plots_and_clears_and_updates_them(kernel):
    folder = Path(kernel.value("import os\nos.getcwd()"))
    cell = kernel.run(
        "%%px\nimport os, time\nfrom IPython.display import HTML, clear_output, display\n"
        "if comm.rank == 0:\n    print('old')\n"
        "    display({'text/plain': 'early plot', 'image/png': 'AAAA'}, raw=True)\n"
        "if comm.rank == 1:\n    print('kept')\n    bar = display('0%', display_id=True)\n"
        f"{WAIT_FOR_GO}"
        "if comm.rank == 0:\n    clear_output(wait=True)\n    print('new')\n"
        "if comm.rank == 1:\n    bar.update('100%')\n    clear_output(wait=True)",
        interrupt_on="early plot",
        then=(folder / "go").touch,
    )
    assert cell.text == "[rank 0] new\n[rank 1] kept\n[rank 1] '100%'\n"
    assert not any("image/png" in output for output in cell.outputs)


def test_a_short_cell_heeds_clear_output_and_carriage_returns(kernel):
    cell = kernel.run(
        "%%px\nfrom IPython.display import clear_output\nprint('old')\nclear_output()\n"
        "print('10%', end='\\r', flush=True)\nprint('99%\\r')"
    )
    assert cell.text.split() == ["[ranks", "0-2]", "99%"]


def test_the_ranks_keep_neither_a_cells_value_nor_a_failed_ones_frames(kernel):
    kernel.run("%%px\nimport gc, weakref\nx = comm.xp.ones(3)\nheld = [weakref.ref(x)]\nx")
    kernel.run(
        "%%px\ndef fail():\n    y = comm.xp.ones(3)\n    held.append(weakref.ref(y))\n    1 / 0\n"
        "fail()"
    )
    cell = kernel.run("%%px\ndel x\ngc.collect()\n[each() for each in held]")
    assert cell.text == "[ranks 0-2] [None, None]\n"


@pytest.mark.parametrize(
    ("code", "hint"),
    [
        ("comm.rank", "`comm` exists only on the ranks"),
        ("# my sum\n%%px\ncomm.rank", "%%px must be the very first line"),
    ],
)
def test_slips_in_the_notebook_get_a_hint(kernel, code, hint):
    assert hint in kernel.run(code).text
    assert kernel.run("other_name").text == ""


def test_rich_output_is_shown_once(kernel):
    cell = kernel.run("%%px\nfrom IPython.display import HTML\nHTML('<b>same</b>')")
    assert [output["text/html"] for output in cell.outputs if "text/html" in output] == [
        "<b>same</b>"
    ]


def test_the_flags_still_work(kernel):
    assert kernel.run("%%px --targets 1:\nprint(comm.rank)").text == "[rank 1] 1\n[rank 2] 2\n"
    assert kernel.run("%%px -t 1 --no-stream\ncomm.rank").text == "[rank 1] 1\n"
    assert kernel.run("%%px -e\nprint(comm.rank > 0)\n7").text.splitlines() == [
        *("[rank 0] False", "[rank 0] 7", "[ranks 1, 2] True", "[ranks 1, 2] 7")
    ]
    assert "AsyncResult" in kernel.run("%%px --noblock -o saved\nprint(comm.allreduce(1))").text
    assert kernel.run("%pxresult").text == "[ranks 0-2] 3\n"
    assert kernel.run("saved.stdout").text == "['3\\n', '3\\n', '3\\n']\n"
    kernel.run("%%px --local\nboth = 5")
    assert kernel.run("both, cluster.pull('both')").text == "(5, [5, 5, 5])\n"
    assert kernel.run("%px comm.size").text == "[ranks 0-2] 3\n"
    assert "Wall time" in kernel.run("%%px\n%%time\ncomm.barrier()").text


def test_pxconfig_sets_the_defaults_and_a_flag_overrides_them(kernel):
    kernel.value("%pxconfig --targets 2 --noblock")
    try:
        assert "AsyncResult" in kernel.run("%px print(comm.rank)").text
        assert kernel.run("%pxresult").text == "[rank 2] 2\n"
        assert kernel.run("%%px --block --targets 1\ncomm.rank").text == "[rank 1] 1\n"
        assert kernel.run("%%px --block\ncomm.rank").text == "[rank 2] 2\n"
    finally:
        kernel.value("%pxconfig --targets all --block")
    kernel.run("%autopx")
    try:
        assert kernel.run("comm.size").text == "[ranks 0-2] 3\n"
    finally:
        kernel.run("%autopx")


def test_an_error_quotes_the_cell_and_keeps_the_variables(kernel):
    cell = kernel.run(
        "%%px\nkept = comm.rank\nif comm.rank == 1:\n    1 / 0\ncomm.allreduce(kept)  # here"
    )
    assert cell.error.count("ZeroDivisionError: division by zero") == 1
    assert 'File "<cell>", line 4' in cell.error
    assert (
        "ranks 0, 2: allreduce(int64[], op=sum) at line 5: comm.allreduce(kept)  # here"
        in cell.error
    )
    assert cell.text == ""
    assert kernel.run("cluster.pull('kept')").text == "[0, 1, 2]\n"


def test_run_quotes_the_notebooks_cell(kernel):
    cell = kernel.run("def f(comm):\n    comm.allreduce(1.0 if comm.rank else 1)\ncluster.run(f)")
    assert "line 2, in f: comm.allreduce(1.0 if comm.rank else 1)" in cell.error


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("%%px --targets 0:2\ncomm.barrier()", "--targets leaves rank 2 out"),
        ("%%px\nif comm.rank:\n    comm.barrier()", "rank 0 finished the cell"),
        ("%%px\nhandle = comm.barrier(async_op=True)", "never waited for"),
        ("%%px\ncomm.barrier(", "ranks 0-2 raised SyntaxError"),
        ("%%px\nif True:\ncomm.barrier()", "ranks 0-2 raised IndentationError"),
        ("%%px\n%no_such_magic", "ranks 0-2 raised UsageError"),
        ("%%px\nif comm.rank: raise SystemExit\ncomm.barrier()", "ranks 1, 2 raised SystemExit"),
        ("%%px\nif comm.rank == 1: exit()\ncomm.barrier()", "rank 1 raised SystemExit"),
        ("%%px --targets 2\nquit()", "rank 2 raised SystemExit"),
        ("%%px\ncluster.size", "use it in a cell without %%px"),
        ("%%px\nimport collab\ncollab.start(2)", "this is a rank already"),
        ("%%px --local\nimport os\nos.environ['no such name']", "ranks 0-2 raised KeyError"),
        ("rate = 1\n%px rate", "cluster.push(rate=rate)"),
        ("import wave\n%px wave", "import it in a %%px cell"),
        ("%px there = 1\ncluster.run(lambda comm: there)", "cluster.ref('there')"),
    ],
)
def test_mistakes_are_explained(kernel, code, words):
    assert kernel.run(code).error.count(words) == 1
    assert_next_cell_works(kernel)


def test_cells_queued_behind_a_failure_still_run_on_all_ranks(kernel):
    kernel.run("%%px --noblock\nimport time\ntime.sleep(0.3)\n1 / comm.rank\ncomm.barrier()")
    assert_next_cell_works(kernel)


def test_comm_comes_back(kernel):
    kernel.run("%%px\n%reset -f")
    assert_next_cell_works(kernel)


def test_instances_of_classes_from_cells_can_be_pulled_and_pushed(kernel):
    kernel.run(
        "%%px\nclass Counter:\n    def total(self):\n        return comm.allreduce(self.n)\n"
        "counter = Counter()\ncounter.n = comm.rank + 1"
    )
    cell = kernel.run(
        "pulled = cluster.pull('counter')\n"
        "[each.n for each in pulled], cluster.run(lambda comm, each: each.total(), pulled[2])"
    )
    assert cell.text == "([1, 2, 3], [9, 9, 9])\n"


CLASSES = """%%px
import collections, enum
scale = 1
class Box:
    class Lid: pass
    def size(self):
        return scale * comm.rank
class Colour(enum.Enum):
    RED = 1
Pair = collections.namedtuple('Two', 'a b')
def unnamed():
    class Local: pass
    return Local()
things = [Box(), Box.Lid(), Colour.RED, Pair(1, 2), unnamed()]
"""


def test_a_pulled_object_returns_to_every_rank_as_an_instance_of_its_class(kernel):
    kernel.value(CLASSES)
    kernel.value("back = cluster.pull('things')[1]\ncluster.push(back=back, scale=10)")
    cell = kernel.run("%%px\n[type(a) is type(b) for a, b in zip(back, things)]")
    assert cell.text == "[ranks 0-2] [True, True, True, True, False]\n"
    kernel.value("%px sizes = back[0].size(), things[0].size()")
    assert kernel.value("cluster.pull('sizes')") == [(0, 0), (10, 10), (20, 20)]
    kernel.value("%px del Pair")
    assert kernel.value("cluster.run(lambda comm, pair: pair.b, back[3])") == [2] * 3


def test_an_object_of_the_notebooks_class_comes_home_as_one(kernel):
    kernel.value("class Mine: pass\ncluster.push(Mine=Mine, one=Mine())")
    assert kernel.run("%px isinstance(one, Mine)").text == "[ranks 0-2] True\n"
    assert kernel.value("[type(each) is Mine for each in cluster.pull('one')]") == [True] * 3


def test_targets_are_ranks_and_not_engine_ids(kernel):
    assert "the ranks are 0 to 2" in kernel.run("%%px --targets 3\npass").text
    kernel.run("usual, cluster.client.rank_of = cluster.client.rank_of, {0: 2, 1: 1, 2: 0}")
    try:
        cell = kernel.run("%%px --targets 0\nget_ipython().kernel.engine_id")
    finally:
        kernel.run("cluster.client.rank_of = usual")
    assert cell.text == "[rank 0] 2\n"


def test_the_stop_button_frees_the_engines(kernel):
    cell = kernel.run(
        "%%px\nimport time\nprint('in')\nif comm.rank == 0:\n    comm.recv(0, 1)\ntime.sleep(600)",
        interrupt_on="[ranks 0-2] in",
    )
    assert "rank 0: line 5: comm.recv(0, 1)" in cell.error
    assert "ranks 1, 2: line 6: time.sleep(600)" in cell.error
    assert_next_cell_works(kernel)


def test_the_stop_button_reaches_a_cell_in_the_background(kernel):
    kernel.run("%%px --noblock\nwhile True:\n    comm.barrier()")
    cell = kernel.run("%%px --progress-after 0\n1", interrupt_on="Still running: ranks 0-2")
    assert "the ranks were interrupted" in cell.error and "did not stop rank" not in cell.error
    assert_next_cell_works(kernel)


@pytest.mark.slow
def test_a_second_press_cuts_clean_up_short(kernel):
    cell = kernel.run(
        "%%px\nimport time\ntry:\n    print('in')\n    time.sleep(600)\n"
        "finally:\n    print('saving')\n    time.sleep(600)",
        interrupt_on=["[ranks 0-2] in", "Waiting for ranks 0-2 to clean up"],
    )
    assert cell.text == "[ranks 0-2]\nin\nsaving\n"
    assert "ranks 0-2: line 8" in cell.error
    assert_next_cell_works(kernel)


@pytest.mark.slow
def test_a_loop_that_catches_every_interrupt_gives_the_notebook_back(kernel):
    cell = kernel.run(
        "%%px --targets 1\nimport time\nwhile True:\n    try: print('in'); time.sleep(600)\n"
        "    except KeyboardInterrupt: pass",
        interrupt_on=["in", "interrupt again"],
    )
    assert "did not stop rank 1" in cell.error
    assert cell.text.split().count("in") == 3


@pytest.mark.parametrize("here", ["pass", "print('in'); time.sleep(600)"])
def test_the_stop_button_reaches_a_local_cell(kernel, here):
    cell = kernel.run(
        "%%px --local\nimport time\nif 'comm' in globals():\n    print('in'); time.sleep(600)\n"
        f"else:\n    {here}",
        interrupt_on="in",
    )
    assert "the ranks were interrupted" in cell.error
    assert_next_cell_works(kernel)


def test_a_raw_call_is_reported_as_beyond_rescue_until_a_restart(kernel):
    cell = kernel.run(
        "%%px\n1 / (comm.rank - 1)\ncomm.mpi.Barrier()",
        interrupt_on="rank 1 raised ZeroDivisionError",
    )
    assert "did not stop ranks 0, 2" in cell.error
    assert "line 3: comm.mpi.Barrier()" in cell.error
    assert "were interrupted" not in cell.error
    assert "cluster.restart()" in kernel.run("%%px\n1").error
    footprint = Footprint(kernel)
    assert kernel.run("cluster.restart()").error == ""
    assert footprint.left() == []
    assert_next_cell_works(kernel)


def test_a_crash_is_reported_and_starting_again_works(kernel):
    footprint = Footprint(kernel)
    cell = kernel.run(
        "%%px\nimport ctypes\nif comm.rank == 2:\n    ctypes.string_at(0)\ncomm.barrier()"
    )
    assert "rank 2 died: it crashed with SIGSEGV" in cell.error
    assert "Segmentation fault" in cell.error
    assert "cluster.restart()" in kernel.run("cluster.pull('x')").error
    assert footprint.left() == []
    kernel.run(START)
    assert_next_cell_works(kernel)


def test_a_stopped_cluster_says_so_and_can_be_restarted(kernel):
    kernel.value("cluster.stop()\ncluster.stop()")
    for code in ("%%px\n1", "%%px --targets 1\n1", "cluster.pull('x')"):
        assert "the cluster has been stopped" in kernel.run(code).error
    kernel.value("cluster.restart()")
    assert_next_cell_works(kernel)


def test_a_crash_report_does_not_depend_on_the_launcher(kernel):
    kernel.run("cluster._engines._engine_processes[0].parent().parent().suspend()")
    cell = kernel.run("%%px --targets 2\nimport ctypes\nctypes.string_at(0)")
    assert "Segmentation fault" in cell.error
    kernel.run(START)
    assert_next_cell_works(kernel)


def kill(process, name):
    """From the notebook, a second into a cell."""
    return (
        "import psutil, signal, threading\n"
        f"threading.Timer(1, {process}.send_signal, [signal.{name}]).start()\n"
        "%px __import__('time').sleep(600)"
    )


ENGINE = "cluster._engines._engine_processes[1]"
CONTROLLER = f"next(p for p in {ENGINE}.parents()[2].children() if '--nodb' in p.cmdline())"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "words"),
    [
        (
            "%%px\nimport os\nif comm.rank == 1: os.kill(os.getpid(), 15)",
            "rank 1 died: it was killed by SIGTERM.",
        ),
        (
            "%%px --local\nimport os\nif 'comm' in globals() and comm.rank == 2: os._exit(3)",
            "rank 2 died: it exited with status 3.",
        ),
        (kill(ENGINE, "SIGKILL"), "rank 1 died: it was killed by SIGKILL, as happens when memory"),
        (kill(CONTROLLER, "SIGKILL"), "The controller was killed by SIGKILL"),
        (kill(f"{ENGINE}.parents()[1]", "SIGKILL"), "The MPI launcher was killed by SIGKILL"),
    ],
    ids=["SIGTERM", "exit status", "SIGKILL", "controller", "launcher"],
)
def test_what_ended_is_named_and_how(kernel, code, words):
    footprint = Footprint(kernel)
    error = kernel.run(code).error
    assert words in error
    assert ("died" in error) == ("died" in words)
    assert footprint.left() == []
    kernel.value(START)


def test_importing_collab_is_enough_for_a_hint_to_start_the_ranks(tmp_path):
    kernel = Kernel(tmp_path)
    try:
        kernel.value("import collab")
        for code in ("%%px\n1", "%px 1", "# my sum\n%%px\n1", "comm.rank"):
            assert kernel.run(code).text.count("first run `cluster = collab.start(4)`") == 1
        assert not kernel.value("import sys\n{'numpy', 'ipyparallel'} & set(sys.modules) or None")
    finally:
        kernel.close()


def test_an_interrupted_start_leaves_nothing(tmp_path):
    kernel = Kernel(tmp_path)
    try:
        request = kernel.client.execute(START)
        while len(kernel.process.children(recursive=True)) < 6:
            time.sleep(0.01)
        footprint = Footprint(kernel)
        kernel.manager.interrupt_kernel()
        while (reply := kernel.client.get_shell_msg(timeout=60))["parent_header"][
            "msg_id"
        ] != request:
            pass
        assert reply["content"]["ename"] == "KeyboardInterrupt"
        assert footprint.left() == []
        assert kernel.process.children() == []
    finally:
        kernel.close()


STOP_IN_A_FINALISER = """
import signal, sys, collab

class Finaliser:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

class Finder:
    def find_spec(self, name, *_):
        if name == "ipyparallel":
            Finaliser()

sys.meta_path.insert(0, Finder())
try:
    collab.start(1, "cpu")
except KeyboardInterrupt:
    print("interrupted")
"""


def test_an_interrupt_is_not_lost_while_ipyparallel_loads(run_job):
    job = run_job([sys.executable, "-c", STOP_IN_A_FINALISER])
    assert job.stdout == "interrupted\n", job.stderr


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo no licence for you >&2; exit 3", ["status 3", "no licence for you"]),
        (
            # Two processes that know nothing of each other, as from another MPI's launcher.
            f'while [ "$1" != "{sys.executable}" ]; do shift; done; "$@" & "$@"',
            ["they are 0 of 1, 0 of 1"],
        ),
    ],
    ids=["fails", "foreign"],
)
def test_a_bad_launcher_is_named(tmp_path, run_job, monkeypatch, script, words):
    launcher = tmp_path / "other-mpiexec"
    launcher.write_text(f"#!/bin/sh\n{script}\n")
    launcher.chmod(0o755)
    monkeypatch.setenv("COLLAB_MPIEXEC", str(launcher))
    job = run_job([sys.executable, "-c", "import collab; collab.start(2, 'cpu')"])
    for word in [*words, str(launcher), "libmpi", "collab doctor"]:
        assert word in job.stderr
