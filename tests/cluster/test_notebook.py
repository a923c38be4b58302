"""`%%px` and the cluster's life, in a real kernel."""

import sys
import time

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
    assert footprint.processes and footprint.left() == []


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
    assert "intact" in cell.error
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
    assert "died" in cell.error
    assert "Segmentation fault" in cell.error
    assert "cluster.restart()" in kernel.run("cluster.pull('x')").error
    assert footprint.left() == []
    kernel.run(START)
    assert_next_cell_works(kernel)


def test_a_crash_report_does_not_depend_on_the_launcher(kernel):
    kernel.run("cluster._engines._engine_processes[0].parent().suspend()")
    cell = kernel.run("%%px --targets 2\nimport ctypes\nctypes.string_at(0)")
    assert "Segmentation fault" in cell.error
    kernel.run(START)
    assert_next_cell_works(kernel)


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
