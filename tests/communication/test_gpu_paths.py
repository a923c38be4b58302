import numpy as np
import pytest

import collab
from collab.communication import devices

TRANSPORTS = pytest.mark.parametrize("transport", ["nccl", "mpi"])


def test_ranks_share_a_gpu_only_if_host_and_device_are_the_same():
    assert devices.any_shared([("a", "GPU-1"), ("a", "GPU-1")])
    assert not devices.any_shared([("a", "GPU-1"), ("b", "GPU-1"), ("a", "GPU-2")])
    assert not devices.any_shared([("a", None), ("a", None)])


def test_the_nccl_id_arrives_unchanged(on_ranks):
    unique_id = bytes(range(128, 256))[:-3] + b"\0\1\0"

    def check(comm):
        from collab.communication.transports.nccl import share_id

        received = []

        def exchange(*args):
            received.append((yield from share_id(comm._group.host, *args)))

        list(exchange(unique_id if comm.rank == 0 else None))
        list(exchange(unique_id[::-1] if comm.rank == 1 else None, 1 - comm.rank))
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
        group._group.device_transport = Noting()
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
        return {f"cuda:{piece.device.id}" for piece in handle.wait()} == {comm.device}

    assert gpu_cluster.run(check) == [True] * 2


@pytest.mark.gpu
@TRANSPORTS
@pytest.mark.parametrize("async_op", [False, True])
def test_a_call_waits_for_the_stream_that_fills_its_input(gpu_cluster, transport, async_op):
    def check(comm):
        import cupy
        import torch

        def total(x):
            result = comm.allreduce(x, async_op=async_op)
            return float((result.wait() if async_op else result).min())

        with comm.using(transport):
            total(cupy.ones(1))
            with torch.cuda.stream(torch.cuda.Stream(comm.device)):
                x = torch.zeros(1 << 20, device=comm.device)
                torch.cuda._sleep(200_000_000)
                from_torch = total(x.fill_(1))
            with cupy.cuda.Stream(non_blocking=True):
                x = cupy.zeros(1 << 26, "float32")
                for _ in range(200):
                    x += 1
                return from_torch, total(x[:1000])

    assert gpu_cluster.run(check) == [(2, 400)] * 2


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
