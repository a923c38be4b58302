import time

import numpy as np
import pytest

import collab
from collab.compression import CompressedAllreduce, OneBit
from collab.experiments import Recorder, watch


def loop(comm, name, steps):
    average = CompressedAllreduce(comm, OneBit())
    x = np.random.default_rng(comm.rank).standard_normal(320, np.float32)
    record = Recorder(comm, name, average, seed=7)
    began = time.perf_counter()
    for step in range(steps):
        average(x.copy())
        with record.paused():
            comm.allreduce(x.copy())
            time.sleep(0.02)
        record(np.float32(10 - step + comm.rank))
    return average.worker_error, average.server_error, time.perf_counter() - began


def test_a_loop_of_ones_own_makes_a_result(cluster):
    with watch(cluster, "my task") as runs:
        with pytest.raises(ValueError, match="nothing has been recorded"):
            runs.result()
        cluster.run(loop, "mine", 9)
        workers, servers, seconds = zip(*cluster.run(loop, "mine", 5), strict=True)
        collab.experiments.convergence(cluster, methods=["fp32"], steps=2, seeds=[0])
    cluster.run(loop, "unwatched", 2)
    assert cluster.listeners == []

    table = runs.result().table
    assert set(table["method"]) == {"mine"} and set(table["seed"]) == {7}
    assert list(table["step"]) == [1, 2, 3, 4, 5]
    assert list(table["loss"]) == [11.5, 10.5, 9.5, 8.5, 7.5]
    assert list(table["total_bytes_sent"]) == [6 * (10 + 4) * step for step in table["step"]]
    last = table.iloc[-1]
    assert last["worker_error_norm"] == pytest.approx(np.linalg.norm(workers) / 2, rel=1e-5)
    assert last["server_error_norm"] == pytest.approx(np.linalg.norm(servers), rel=1e-5)
    assert 0 < last["elapsed_seconds"] <= max(seconds) - 5 * 0.02


def test_any_named_metric_gets_a_column(cluster, tmp_path):
    def with_metrics(comm):
        record = Recorder(comm, "mine")
        for step in range(1, 6):
            rarely = {"val/bleu": 10 * step} if step % 2 == 0 and comm.rank == 0 else {}
            record(1 / step, norm=np.float32(comm.rank), **rarely)
        with pytest.raises(ValueError, match="own column 'lr'"):
            record(1.0, lr=0.1)
        with pytest.raises(TypeError, match="norm must be a single number"):
            record(1.0, norm=np.ones(2))

    with watch(cluster) as runs:
        cluster.run(with_metrics)
    result = collab.load(runs.result().save(tmp_path / "metrics.json"))
    assert list(result.table["norm"]) == [1.5] * 5
    np.testing.assert_array_equal(result.table["val/bleu"], [np.nan, 20, np.nan, 40, np.nan])
    end = result.summary(15, y="val/bleu").loc["mine"]
    assert (end["val/bleu"], end["steps_to_target"]) == (40, 2)
    assert "Final val/bleu: mine 40." in result.caption(y="val/bleu")


def test_a_link_around_only_the_calls_counts_and_a_change_of_link_is_warned_of(on_ranks):
    def loop(comm):
        record = Recorder(comm, "mine")

        def step(link):
            with comm.link(link, warn=False):
                comm.allreduce(1.0)
            record(1.0)

        for _ in range(3):
            step("1 Gbit/s")
        with pytest.warns(UserWarning, match="began on 1 Gbit/s .* moved to 2 Gbit/s"):
            step("2 Gbit/s")

    on_ranks(2, loop)


def test_a_run_keeps_its_emulated_link(cluster):
    def on_links(comm):
        before = comm.bytes_sent
        Recorder(comm, "mine")(1.0)
        with comm.link("1 Gbit/s"):
            made_inside = Recorder(comm, "mine")
        made_inside(2.0)
        made_outside = Recorder(comm, "mine")
        made_outside(3.0, step=0)
        with comm.link("2 Gbit/s"):
            made_outside(4.0)
        return comm.bytes_sent - before

    with watch(cluster) as runs:
        assert cluster.run(on_links) == [0] * 4
    result = runs.result()
    links = result.table.sort_values("loss")["link"]
    assert list(links) == ["", "1 Gbit/s", "2 Gbit/s", "2 Gbit/s"]
    assert "The link is emulated: 2 Gbit/s." in result.caption()


def test_points_before_a_failure_are_kept_and_a_new_watch_replaces_the_old(cluster):
    def failing(comm):
        record = Recorder(comm, "mine")
        record(1.0), record(2.0), record(np.ones(3))

    watch(cluster)
    with watch(cluster) as runs, pytest.raises(collab.RankError, match="loss must be a single"):
        assert cluster.listeners == [runs]
        cluster.run(failing)
    assert list(runs.result().table["loss"]) == [1, 2]


CELLS = {
    "start": """
import sys, collab
from collab.experiments import convergence, watch
from collab.experiments.live import figure
figure._LEAST_PAUSE = 0  # so that short runs are drawn while they last
cluster = collab.start(1, "cpu")
short = dict(methods=["fp32"], steps=4, seeds=[0])
runs = watch(cluster)""",
    "kept": "result = convergence(cluster, **short)",
    "plotted": "convergence(cluster, **short).plot();",
    "quiet": "result = convergence(cluster, **short, live=False)",
    "by hand": """%%px
from collab.experiments import Recorder
record = Recorder(comm, "mine")
for step in range(50):
    record(1 / (1 + step))""",
    "end": """
assert len(runs.result().table) == 50 and "torch" not in sys.modules
cluster.stop()""",
}


@pytest.mark.slow
def test_a_saved_notebook_has_one_picture_for_each_experiment(monkeypatch):
    import nbformat
    from jupyter_client import AsyncKernelManager
    from jupyter_client.kernelspec import KernelSpecManager
    from nbclient import NotebookClient

    updates = []

    class Client(NotebookClient):
        def process_message(self, msg, cell, cell_index):
            if "image/png" in msg["content"].get("data", {}):
                updates.append(list(CELLS)[cell_index])
            return super().process_message(msg, cell, cell_index)

    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.values())))
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    Client(notebook, km=manager).execute(cleanup_kc=True)

    left = {
        name: [
            "picture" if "image/png" in output.get("data", {}) else output
            for output in cell.outputs
            if output.get("data") != {"text/plain": ""}
        ]
        for name, cell in zip(CELLS, notebook.cells, strict=True)
    }
    pictured = ("kept", "plotted", "by hand")
    assert left == {name: ["picture"] if name in pictured else [] for name in CELLS}
    assert all(updates.count(name) >= 2 for name in pictured)
