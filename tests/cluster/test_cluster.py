import os
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import collab
from collab.communication.device.hardware import usable_cores


def test_run_returns_results_in_rank_order(cluster):
    def add(comm, a, fn=0):
        return comm.rank + a + fn

    assert cluster.run(add, 10, fn=100) == [110, 111, 112, 113]


def test_ranks_are_not_taken_for_engine_ids(cluster, monkeypatch):
    # As if the engines had registered in another order: results follow this map and not the ids.
    monkeypatch.setattr(cluster.client, "rank_of", {0: 3, 1: 2, 2: 1, 3: 0})
    assert cluster.run(lambda comm: comm.mpi.rank) == [3, 2, 1, 0]


def test_starting_again_reuses_a_matching_cluster_and_refuses_another(cluster):
    assert collab.start(4, "cpu") is cluster
    with pytest.raises(collab.ClusterError, match="replace=True"):
        collab.start(2, "cpu")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [((0,), "n must"), ((2.5,), "n must"), ((True,), "n must"), ((2, "gpu"), "device must")],
)
def test_bad_arguments_leave_the_running_cluster_alone(cluster, arguments, words):
    with pytest.raises(ValueError, match=words):
        collab.start(*arguments, replace=True)
    assert cluster.run(lambda comm: comm.size) == [4] * 4


def test_more_ranks_than_fit_in_memory_are_refused(cluster):
    n = psutil.virtual_memory().total // 50_000_000 + 5
    with pytest.raises(collab.ClusterError, match=rf"{n} ranks need at least .* at most \d+ fit"):
        collab.start(n, "cpu", replace=True, timeout=0.01)
    assert cluster.run(lambda comm: comm.size) == [4] * 4


def test_a_librarys_output_goes_on_after_a_byte_beyond_ascii(cluster):
    def write(comm):
        import os
        import time

        os.write(1, "█\n".encode())
        time.sleep(0.2)
        return os.write(1, b"after\n")  # a launcher that had stopped reading would break the pipe

    assert cluster.run(write) == [6] * 4


def test_a_script_prints_each_line_of_a_long_call_once(cluster, capsys):
    def work(comm):
        for step in range(5):
            if comm.rank == 1:
                print(f"0%\rstep {step}", flush=True)
            time.sleep(0.45)

    cluster.run(work)
    words = capsys.readouterr().out.replace("[rank 1]", "").split()
    assert " ".join(words) == " ".join(f"step {step}" for step in range(5))


def test_pushed_arrays_are_writable_copies(cluster):
    x = np.ones(100_000)
    x.flags.writeable = False
    cluster.push(x=x, order={"z": 1, "a": 2})
    cluster.run(lambda comm, x: comm.allreduce(x).size, cluster.ref("x"))
    pulled = cluster.pull("x")
    assert [each[-1] for each in pulled] == [4] * 4
    assert pulled[0].flags.writeable
    assert list(cluster.pull("order")[0]) == ["z", "a"]


def test_what_cannot_travel_is_refused(cluster):
    with pytest.raises(TypeError, match="cannot be sent to the ranks"):
        cluster.push(lock=threading.Lock())
    with pytest.raises(collab.RankError, match="cannot be sent to the notebook"):
        cluster.run(lambda comm: (number for number in ()))
    with pytest.raises(collab.RankError, match="'nowhere' is not defined"):
        cluster.ref("nowhere")
    with pytest.raises(TypeError, match="name as a string"):
        cluster.pull(np.ones(2))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process's cores")
def test_ranks_may_use_every_core_and_share_them_out(cluster):
    cores = sorted(os.sched_getaffinity(0))
    threads = int(os.environ.get("OMP_NUM_THREADS") or max(usable_cores() // 4, 1))

    def look(comm):
        import torch

        return sorted(os.sched_getaffinity(0)), torch.get_num_threads()

    assert cluster.run(look) == [(cores, threads)] * 4
    about = cluster.environment
    assert (about["affinity"], about["threads_per_rank"]) == ([cores] * 4, threads)
    assert about["oversubscribed"] == (usable_cores() < 4)


def test_nothing_listens_beyond_loopback(cluster):
    cluster.run(lambda comm: collab.init_torch())
    is_open_mpi = cluster.environment["mpi"].startswith("Open MPI")
    addresses = {
        connection.laddr.ip
        for process in psutil.Process().children(recursive=True)
        if not (is_open_mpi and "-n" in process.cmdline())  # its launcher cannot be stopped from it
        for connection in process.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    }
    assert addresses == {"127.0.0.1"}


def test_importing_collab_loads_nothing_heavy(run_job):
    job = run_job([sys.executable, "-c", "import sys, collab; print(*sys.modules)"])
    assert "collab" in job.stdout.split()
    assert not {"torch", "cupy", "numba", "pandas", "mpi4py", "numpy"} & set(job.stdout.split())


def test_patches_are_undone_at_exit(run_job):
    script = """
import atexit, importlib.metadata, types
owner, find = types.SimpleNamespace(value="usual"), importlib.metadata.entry_points
atexit.register(lambda: print(owner.value))
from collab.cluster.ipyparallel_private import ipyparallel, patch
assert importlib.metadata.entry_points is find
assert "mpi" in ipyparallel.Cluster.engine_launcher_class.load_entry_points()
patch(owner, "value", "patched")
print(owner.value)
"""
    job = run_job([sys.executable, "-c", script])
    assert job.stdout.split() == ["patched", "usual"], job.stderr


def test_start_finds_engines_whose_registration_the_notebook_missed(cluster, monkeypatch):
    # Without its subscription the client is as one that is still connecting when they register.
    from collab.cluster.ipyparallel_private import Client

    start_listening = Client._start_io_thread

    def without_news(client):
        client._notification_socket.unsubscribe(b"")
        start_listening(client)

    monkeypatch.setattr(Client, "_start_io_thread", without_news)
    cluster.stop()
    late = collab.start(2, "cpu", timeout=30)
    try:
        assert late.run(lambda comm: comm.allreduce(1)) == [2, 2]
    finally:
        late.stop()
