import re
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import collab
from collab.communication.symmetric import SymmetricWorkspace

HERE = str(Path(__file__).parent)


def conform(comm, kinds, on_gpu=False):
    """The communicator's own conformance cases, with the calls sent through a workspace."""
    if HERE not in sys.path:
        sys.path.insert(0, HERE)
    import conformance

    class Case(conformance.Case):
        def call(self, name, *args, **kwargs):
            method = getattr(workspace, name, None) or getattr(comm, name)
            result = method(*args, **kwargs, async_op=self.async_op)
            return result.wait() if self.async_op else result

    with SymmetricWorkspace(comm, 64) as workspace:  # the larger arrays pass in pieces
        for kind in kinds:
            for turn, dtype in enumerate(conformance.DTYPES):
                if dtype == "bfloat16" and kind != "torch":
                    continue
                for layout in conformance.LAYOUTS:
                    case = Case(comm, kind, dtype, layout, turn % 3 == 0, on_gpu)
                    case.allreduce()
                    case.allgather()


def mapped(_=None):
    """How many shared mappings this process has."""
    return sum(line.split()[1][3] == "s" for line in Path("/proc/self/maps").open())


@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_it_answers_as_the_communicator_does(on_ranks, n):
    on_ranks(n, conform, ["numpy", "torch"] if n == 3 else ["numpy"])


@pytest.mark.gpu
def test_it_answers_as_the_communicator_does_on_gpus(gpu_cluster):
    def refusal(comm):
        try:
            SymmetricWorkspace(comm, 64).close()
        except ValueError as error:
            return str(error)

    if (reason := gpu_cluster.run(refusal)[0]) and re.search("and a peer|on one host", reason):
        pytest.skip(reason)
    gpu_cluster.run(conform, ["cupy", "torch"], True)


@pytest.mark.parametrize("mode", ["checked", "unchecked", "lockstep", "async"])
def test_a_slow_reader_is_never_overtaken(cluster, mode):
    def check(comm):
        workspace = SymmetricWorkspace(comm, "1 MiB")
        arrays = [np.full(300_001, turn + comm.rank, np.float32) for turn in range(12)]
        with comm.lockstep() if mode == "lockstep" else comm.using(check=mode != "unchecked"):
            results = [workspace.allreduce(x, async_op=mode == "async") for x in arrays]
            if mode == "async":
                results = [handle.wait() for handle in results]
        return [np.unique(x).tolist() for x in results]

    assert cluster.run(check) == [[[4 * turn + 6] for turn in range(12)]] * 4


def test_all_ranks_round_alike(cluster):
    def check(comm):
        x = np.random.default_rng(comm.rank).standard_normal(100_000, np.float32)
        return SymmetricWorkspace(comm, x.nbytes).allreduce(x, "mean").tobytes()

    assert len(set(cluster.run(check))) == 1


def test_the_log_counts_what_the_others_read(cluster):
    def check(comm):
        workspace, x = SymmetricWorkspace(comm, 4000), np.ones(1000, np.float32)
        comm.log.clear()
        comm.log.start()
        before = comm.bytes_sent
        workspace.allreduce(x)
        workspace.allgather(x, async_op=True).wait()
        comm.log.stop()
        return comm.bytes_sent - before, comm.log.events

    for rank, (sent, events) in enumerate(cluster.run(check)):
        assert sent == 2 * 3 * 4000
        assert [(e.op, e.bytes) for e in events] == [("allreduce", 4000), ("allgather", 16000)]
        for event in events:
            assert event.sends == tuple((peer, 4000) for peer in range(4) if peer != rank)
            assert (event.transport, event.modelled) == ("symmetric (shared window)", False)


def test_it_shows_in_the_timeline_with_the_wait_for_a_late_rank(cluster):
    def work(comm):
        workspace = SymmetricWorkspace(comm, 4000)
        comm.log.clear()
        comm.log.start()
        time.sleep(0.3 * (comm.rank == 2))
        workspace.allreduce(np.ones(1000, np.float32))
        comm.log.stop()

    cluster.run(work)
    trace = cluster.trace()
    table = trace.table.sort_values("rank")
    assert list(table.op) == ["allreduce"] * 4 and table.call.nunique() == 1
    assert {*table.transport} == {"symmetric (shared window)"}
    assert list(table.waited).index(table.waited.min()) == 2
    assert "allreduce" in trace.alt_text()


def test_an_emulated_link_paces_it_unless_it_emulates_several_hosts(cluster):
    def check(comm):
        workspace, x = SymmetricWorkspace(comm, 10_000), np.ones(10_000, np.uint8)
        with comm.link("1 MB/s"):
            began = time.perf_counter()
            workspace.allreduce(x)
            seconds = time.perf_counter() - began
        two_nodes = comm.link("1 Gbit/s", within_node="nvlink-4", ranks_per_node=2)
        with two_nodes, pytest.raises(ValueError, match="emulated link puts these on several"):
            workspace.allreduce(x)
        return seconds

    assert min(cluster.run(check)) >= 0.03  # three times the array; a ring would take half


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("step", ["make", "call", "close"])
def test_a_rank_that_raises_hangs_nobody_and_the_workspace_lives_on(cluster, step, check):
    def make(comm):
        sys.modules["__main__"].kept_workspace = SymmetricWorkspace(comm, 64)

    def fail(comm):
        workspace = sys.modules["__main__"].kept_workspace
        with comm.using(check=check):
            workspace.allreduce(np.ones(100))
            if comm.rank == 2:
                raise KeyError("boom")
            if step == "make":
                SymmetricWorkspace(comm, 64)
            workspace.close() if step == "close" else workspace.allreduce(np.ones(100))

    def use(comm):
        with vars(sys.modules["__main__"]).pop("kept_workspace") as workspace:
            return workspace.allreduce(np.full(100, comm.rank)).tolist()

    cluster.run(make)
    with pytest.raises(collab.RankError, match="boom"):
        cluster.run(fail)
    assert cluster.run(use) == [[6] * 100] * 4


@pytest.mark.parametrize("mistake", ["size", "workspace", "communicator", "shape"])
def test_ranks_that_differ_are_told(cluster, mistake):
    def check(comm):
        odd = comm.rank == 1
        first, second = SymmetricWorkspace(comm, 64), SymmetricWorkspace(comm, 64)
        with pytest.raises(collab.MismatchError):
            if mistake == "size":
                SymmetricWorkspace(comm, 64 << odd)
            other = {"workspace": second, "communicator": comm}.get(mistake, first)
            (other if odd else first).allreduce(np.ones(2 + (odd and mistake == "shape")))
        return first.allreduce(1)

    assert cluster.run(check) == [4] * 4


def test_bad_arguments_are_named(on_ranks):
    def check(comm):
        for nbytes, kind, words in [
            (0, ValueError, "above zero"),
            (2.5, TypeError, "must be an integer"),
            ("1 PB", ValueError, "2 buffers of .* do not fit in"),
        ]:
            with pytest.raises(kind, match=words):
                SymmetricWorkspace(comm, nbytes)
        with pytest.raises(ValueError, match="device must be"):
            SymmetricWorkspace(comm, 64, device="cuda:0")
        with SymmetricWorkspace(comm, 64) as workspace:
            pass
        workspace.close()
        with pytest.raises(ValueError, match="has been closed"):
            workspace.allgather(np.ones(1))

    on_ranks(2, check)


def test_a_torch_communicator_is_refused(cluster):
    def check(comm):
        collab.init_torch()
        with pytest.raises(ValueError, match="from_torch has none"):
            SymmetricWorkspace(collab.from_torch(), 64)

    cluster.run(check)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_closed_and_dropped_workspaces_give_their_memory_back(cluster):
    def check(comm):
        import gc

        gc.collect()
        SymmetricWorkspace(comm, 64).close()
        before = mapped()
        for _ in range(10):
            kept = SymmetricWorkspace(comm, "1 MiB")
        during = mapped()
        held = kept if comm.rank == 0 else None  # one holder is enough to keep it
        del kept
        SymmetricWorkspace(comm, 64).close()
        while_held = mapped()
        del held
        SymmetricWorkspace(comm, 64).close()
        return during - before, while_held - before, mapped() - before

    for during, while_held, after in cluster.run(check):
        assert during == 2 * while_held > 0
        assert after == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_it_has_no_file_that_a_killed_job_could_leave_and_need_not_be_closed(mpiexec):
    job = mpiexec(
        2,
        """
        import collab
        from collab.communication.symmetric import SymmetricWorkspace

        comm = collab.world()
        before = set(open("/proc/self/maps"))
        workspace = SymmetricWorkspace(comm, "32 MiB")
        assert workspace.allreduce(1) == 2
        new = [line for line in set(open("/proc/self/maps")) - before if " rw-s " in line]
        sizes = {line: [int(end, 16) for end in line.split()[0].split("-")] for line in new}
        large = [line for line, (begin, end) in sizes.items() if end - begin >= 32 << 20]
        assert large and all("(deleted)" in line for line in large), new
        """,
    )
    assert (job.returncode, job.stderr) == (0, "")


def test_ranks_on_two_nodes_are_refused(tmp_path, run_job):
    from collab.cluster.launcher import find_launcher, find_library

    if find_library().vendor != "MPICH":
        pytest.skip("only MPICH can be told to split one host into nodes")
    script = """
import collab, pytest
from collab.communication.symmetric import SymmetricWorkspace
comm = collab.world()
with pytest.raises(ValueError, match="all ranks on one host"):
    SymmetricWorkspace(comm, 64)
assert comm.allreduce(1) == 2
"""
    launcher = find_launcher()
    environment = launcher.environment(2, "cpu") | {"MPIR_CVAR_NUM_CLIQUES": "2"}
    job = run_job(launcher.command(2, sys.executable, "-c", script), env=environment)
    assert job.returncode == 0, job.stderr


def test_ranks_on_two_hosts_are_told_their_names_and_can_have_one_for_each(run_job):
    from collab.cluster.launcher import find_launcher

    if not shutil.which("unshare") or run_job(["unshare", "--uts", "true"]).returncode:
        pytest.skip("needs the right to make a UTS namespace")
    script = """
import os, socket
rank = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
import collab, pytest
from mpi4py import MPI
socket.sethostname(["east", "east", "west"][rank])  # in this rank's own namespace
from collab.communication.symmetric import SymmetricWorkspace
comm = collab.world()
with pytest.raises(ValueError, match="all ranks on one host, since .* are on east, west"):
    SymmetricWorkspace(comm, 64)
with SymmetricWorkspace(comm.split(rank // 2), 64) as workspace:
    assert workspace.allreduce(10**rank) == [11, 11, 100][rank]
"""
    launcher = find_launcher()
    command = launcher.command(3, "unshare", "--uts", sys.executable, "-c", script)
    job = run_job(command, env=launcher.environment(3, "cpu"))
    assert job.returncode == 0, job.stderr
