import sys
from types import SimpleNamespace

import numpy as np
import pytest
import simulated_gpu

import collab
from collab.communication.device import device_of, hardware

TRANSPORTS = pytest.mark.parametrize("transport", ["nccl", "mpi"])


def test_ranks_share_a_gpu_only_if_host_and_device_are_the_same():
    assert hardware.any_shared([("a", "GPU-1"), ("a", "GPU-1")])
    assert not hardware.any_shared([("a", "GPU-1"), ("b", "GPU-1"), ("a", "GPU-2")])
    assert not hardware.any_shared([("a", None), ("a", None)])


def test_the_nccl_id_arrives_unchanged(on_ranks):
    unique_id = bytes(range(128, 256))[:-3] + b"\0\1\0"

    def check(comm):
        from collab.communication.backends.nccl import share_id

        received = []

        def exchange(*args):
            received.append(
                (yield from share_id(comm._group.host, *args, SimpleNamespace(group=comm)))
            )

        list(exchange(unique_id if comm.rank == 0 else None, (0, 1)))
        list(exchange(unique_id[::-1] if comm.rank == 1 else None, (1, 0)))
        return received

    assert on_ranks(2, check) == [[unique_id, unique_id[::-1]]] * 2


def test_a_dropped_groups_gpu_transport_is_closed_only_by_all_its_ranks_together(cluster):
    def check(comm):
        import gc

        closed = []

        class Noting:
            def close(self):
                closed.append(comm.rank)

        group = comm.subgroup(range(comm.size))
        group._group.device_backend = Noting()
        seen = []
        for ranks in ([0, 1, 2], [3]):
            if comm.rank in ranks:
                del group
            gc.collect()
            comm.subgroup(range(comm.size)).close()
            seen.append(len(closed))
        return seen

    assert cluster.run(check) == [[0, 1]] * 4


@pytest.mark.gpu
@TRANSPORTS
def test_a_call_leaves_the_callers_stream_current(gpu_cluster, transport):
    def check(comm):
        cuda = comm.xp.cuda
        mine = cuda.Stream(non_blocking=True).use()
        try:
            with comm.using(transport):
                comm.allreduce(comm.xp.ones((4, 4)).T)
            return cuda.get_current_stream() == mine
        finally:
            cuda.Stream.null.use()

    assert gpu_cluster.run(check) == [True] * 2


@pytest.mark.gpu
def test_a_result_that_the_background_thread_allocates_is_on_the_ranks_gpu(gpu_cluster):
    def check(comm):
        import time

        handle = comm.allgatherv(comm.xp.ones(comm.rank + 1), async_op=True)
        while not handle.done():
            time.sleep(0.01)
        return {device_of(piece).name for piece in handle.wait()} == {comm.device}

    assert gpu_cluster.run(check) == [True] * 2


def smallest_sum(comm, x, async_op):
    result = comm.allreduce(x, async_op=async_op)
    return float((result.wait() if async_op else result).min())


@pytest.mark.gpu
@TRANSPORTS
@pytest.mark.parametrize("async_op", [False, True])
def test_a_call_waits_for_the_stream_that_fills_its_input(gpu_cluster, transport, async_op):
    def check(comm, size, steps):
        with comm.using(transport):
            smallest_sum(comm, comm.xp.ones(1), async_op)
            with comm.xp.cuda.Stream(non_blocking=True):
                x = comm.xp.zeros(size, "float32")
                for _ in range(steps):
                    x += 1
                return smallest_sum(comm, x[:1000], async_op) / steps

    work = (1000, 20) if simulated_gpu.is_on() else (1 << 26, 200)  # a real GPU must be kept busy
    assert gpu_cluster.run(check, *work) == [2] * 2


@pytest.mark.gpu(needs="torch's streams")
@TRANSPORTS
@pytest.mark.parametrize("async_op", [False, True])
def test_a_call_waits_for_torchs_stream(gpu_cluster, transport, async_op):
    def check(comm):
        import torch

        with comm.using(transport):
            smallest_sum(comm, comm.xp.ones(1), async_op)
            with torch.cuda.stream(torch.cuda.Stream(comm.device)):
                x = torch.zeros(1 << 20, device=comm.device)
                torch.cuda._sleep(200_000_000)
                return smallest_sum(comm, x.fill_(1), async_op)

    assert gpu_cluster.run(check) == [2] * 2


@pytest.mark.gpu
def test_the_log_names_the_path(gpu_cluster):
    def check(comm):
        comm.log.clear()
        comm.log.start("allreduce")
        for transport in ("auto", "mpi", "nccl"):
            with comm.using(transport):
                comm.allreduce(comm.xp.arange(10))
        comm.log.stop()
        with pytest.raises(ValueError, match="only arrays on a GPU"), comm.using("nccl"):
            comm.allreduce(np.ones(2))
        return [event.transport for event in comm.log.events]

    staged, shared = "mpi (host-staged)", gpu_cluster.environment["shared_gpu"]
    expected = [staged, staged, "nccl (shared GPU)"] if shared else ["nccl", staged, "nccl"]
    assert gpu_cluster.run(check) == [expected] * 2


@pytest.mark.gpu
@TRANSPORTS
@pytest.mark.parametrize("check", [True, False])
def test_the_next_call_works_after_a_rank_raised(gpu_cluster, transport, check):
    def work(comm, fail):
        with comm.using(transport, check=check):
            comm.allreduce(comm.xp.ones(5))
            if fail and comm.rank == 1:
                raise KeyError("boom")
            return comm.allreduce(comm.xp.full(5, 1.0 + fail))

    with pytest.raises(collab.RankError, match="boom"):
        gpu_cluster.run(work, True)
    assert [x.tolist() for x in gpu_cluster.run(work, False)] == [[2] * 5] * 2


@pytest.mark.gpu
@TRANSPORTS
def test_views_of_one_tensor_may_overlap(gpu_cluster, transport):
    def check(comm):
        import torch

        x = torch.arange(1 << 22, device=comm.device)
        expected = 2 * x[:-1]
        with comm.using(transport):
            return torch.equal(comm.allreduce(x[:-1], out=x[1:]), expected)

    assert gpu_cluster.run(check) == [True] * 2


@pytest.mark.gpu
def test_a_deadlock_is_found_in_the_cell_that_connects_nccl(gpu_cluster):
    def work(comm):
        group = comm.subgroup(range(comm.size))
        with group.using("nccl"):
            group.send(group.allreduce(comm.xp.ones(5)), 1 - comm.rank)

    with pytest.raises(collab.RankError, match=r"(?i)deadlock"):
        gpu_cluster.run(work)


@pytest.mark.gpu
def test_two_groups_first_alltoalls_may_start_in_any_order(gpu_cluster):
    def check(comm):
        groups = [comm.subgroup(range(comm.size)) for _ in range(2)]
        x = comm.xp.full((2, 3), comm.rank)
        with comm.using("nccl"):
            for group in groups:
                group.allreduce(comm.xp.ones(1))
            order = groups[::-1] if comm.rank else groups
            handles = [group.alltoall(x, async_op=True) for group in order]
            return [handle.wait()[:, 0].tolist() for handle in handles]

    assert gpu_cluster.run(check) == [[[0, 1]] * 2] * 2


@pytest.mark.gpu
@TRANSPORTS
def test_a_ring_of_large_messages(transport):
    def check(comm):
        rank, n = comm.rank, comm.size
        x, got = comm.xp.full(1 << 22, rank, "float32"), comm.xp.empty(1 << 22, "float32")
        group, seen = comm.subgroup(range(n)), []
        with comm.using(transport):
            for _ in range(2):  # before the group has an NCCL communicator, and after
                group.sendrecv(x, (rank + 1) % n, out=got, source=(rank - 1) % n)
                seen += [float(got.min()), float(got.max())]
                sent = group.send(x + 10, (rank + 1) % n, async_op=True)
                group.recv(got, (rank - 1) % n)
                sent.wait()
                seen += [float(got.min()) - 10, float(got.max()) - 10]
                group.allreduce(comm.xp.ones(1))
        group.close()
        return set(seen)

    assert collab.start(4, "cuda", replace=True).run(check) == [{3}, {0}, {1}, {2}]


@pytest.mark.gpu
def test_a_sendrecv_pairs_with_a_recv_that_comes_before_the_send(gpu_cluster):
    def check(comm):
        x, got = comm.xp.full(1 << 20, comm.rank + 1.0), comm.xp.empty(1 << 20)
        with comm.using("nccl"):
            if comm.rank == 0:
                return float(comm.sendrecv(x, 1, out=got, source=1).min())
            comm.send(x + float(comm.recv(got, 0).min()), 0)

    assert gpu_cluster.run(check)[0] == 3


@pytest.mark.gpu
@TRANSPORTS
def test_a_mean_neither_underflows_nor_overflows_and_nan_survives(gpu_cluster, transport):
    def check(comm):
        import torch

        xp, found = comm.xp, []
        with comm.using(transport):
            for dtype in ("float16", "float32"):
                tiniest = float(np.finfo(dtype).smallest_subnormal if "16" in dtype else 2**-126)
                found.append(float(comm.allreduce(xp.full(9, tiniest, dtype), "mean")[0]) / tiniest)
            found.append(float(comm.allreduce(xp.full(9, 60000, "float16"), "mean")[0]))
            brain = torch.full((9,), 3.0 + comm.rank, dtype=torch.bfloat16, device=comm.device)
            found.append(comm.allreduce(brain, "mean")[0].item())
            for op in ("min", "max"):
                x = xp.arange(2.0)
                x[comm.rank] = np.nan
                found.append(bool(xp.isnan(comm.allreduce(x, op)).all()))
        return found

    assert gpu_cluster.run(check) == [[1, 1, 60000, 3.5, True, True]] * 2


@pytest.mark.parametrize(
    ("cupy", "cuda", "words"),
    [
        ("14.2.0", "'13.0'", None),
        ("13.6.0", "'13.0'", "CuPy 13.6.0 is older than 14"),
        ("14.2.0", "None", "torch 2.13.0 is not built for CUDA"),
    ],
)
def test_builds_that_cannot_use_the_gpu_fall_back_or_refuse(tmp_path, run_job, cupy, cuda, words):
    files = {"cupy/_version.py": f"__version__ = '{cupy}'", "cupy/__init__.py": ""}
    files |= {"torch/version.py": f"__version__, cuda = '2.13.0', {cuda}", "torch/__init__.py": ""}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    script = """
from collab.communication.device import hardware
hardware.visible_gpus = lambda: ["one"]
print(hardware.resolve("auto"), flush=True)
hardware.resolve("cuda")
"""
    job = run_job([sys.executable, "-E", "-c", script], cwd=tmp_path)
    if words is None:
        assert (job.stdout, job.stderr) == ("cuda\n", "")
    else:
        assert job.stdout == "cpu\n"
        assert f"the ranks use the CPU because {words}" in job.stderr
        assert f"ValueError: device='cuda' was asked for, but {words}" in job.stderr
