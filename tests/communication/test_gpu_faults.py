"""What only the simulated GPU can be made to do, or be asked about."""

from contextlib import nullcontext

import numpy as np
import pytest
import simulated_gpu

import collab
from collab.communication.symmetric import SymmetricWorkspace

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not simulated_gpu.is_on(), reason="needs --simulated-gpu"),
]


def failing_on(comm, rank, what):
    return simulated_gpu.failing(what) if comm.rank == rank else nullcontext()


def test_the_simulation_refuses_the_host_and_puts_work_off(gpu_cluster):
    def check(comm):
        xp, x = comm.xp, comm.xp.ones(4)
        for read in (np.asarray, memoryview, lambda x: x + np.ones(4), comm.mpi.Bcast):
            with pytest.raises(TypeError):
                read(x)
        with xp.cuda.Stream(non_blocking=True):
            too_early = x.tolist()
        return np.isnan(too_early).all(), x.tolist()

    assert gpu_cluster.run(check) == [(True, [1] * 4)] * 2


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize(
    ("what", "transport", "op", "words"),
    [
        ("pinned", "mpi", "sum", "out of pinned memory"),
        ("allocation", "nccl", "max", "Out of memory"),
        ("event", "mpi", "sum", "device-side assert"),
        ("event", "nccl", "sum", "device-side assert"),
    ],
)
def test_a_failure_before_the_vote_fails_only_that_call(
    gpu_cluster, what, transport, op, words, async_op
):
    def check(comm):
        x = comm.xp.ones(5000)
        with comm.using(transport):
            with failing_on(comm, 1, what), pytest.raises(Exception, match=words) as caught:
                handle = comm.allreduce(x, op, async_op=async_op)
                handle.wait()
            return caught.type is collab.PeerError, float(comm.allreduce(x).min())

    assert gpu_cluster.run(check) == [(True, 2), (False, 2)]


@pytest.mark.parametrize(("culprit", "async_op"), [(0, True), (1, False)])
@pytest.mark.parametrize("what", ["nccl-init", "nccl-launch"])
def test_a_failure_after_the_vote_frees_the_others(gpu_cluster, what, culprit, async_op):
    def work(comm, fail):
        if fail:
            comm.kept = comm.subgroup(range(comm.size))
        with comm.using("nccl"):
            if fail and what == "nccl-launch":
                comm.kept.allreduce(comm.xp.ones(5))
            with failing_on(comm, culprit if fail else None, what):
                result = comm.kept.allreduce(comm.xp.ones(5), async_op=async_op)
                return (result.wait() if async_op else result).tolist()

    with pytest.raises(collab.RankError, match="NCCL_ERROR") as caught:
        gpu_cluster.run(work, True)
    assert caught.value.ranks == (culprit,)
    assert gpu_cluster.run(work, False) == [[2] * 5] * 2


def test_a_gpu_that_fails_during_a_symmetric_call_ends_it(gpu_cluster):
    def work(comm):
        from collab.communication.symmetric import exchange

        workspace, settle = SymmetricWorkspace(comm, 64), exchange._settle

        def fail_there(*arguments):
            with failing_on(comm, 1, "event"):
                yield from settle(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(exchange, "_settle", fail_there)
            workspace.allreduce(comm.xp.ones(5))

    with pytest.raises(collab.RankError, match="device-side assert"):
        gpu_cluster.run(work)
    assert gpu_cluster.run(lambda comm: comm.allreduce(1)) == [2, 2]


@pytest.mark.parametrize(("what", "words"), [("ipc", "map the other"), ("allocation", "allocate")])
def test_symmetric_memory_that_one_rank_cannot_have_is_refused_on_all(gpu_cluster, what, words):
    def check(comm):
        with failing_on(comm, 1, what), pytest.raises(ValueError, match=f"1 could not {words}"):
            SymmetricWorkspace(comm, 64)
        with SymmetricWorkspace(comm, 64) as workspace:
            return workspace.allreduce(comm.xp.ones(2)).tolist()

    assert gpu_cluster.run(check) == [[2, 2]] * 2


def test_a_sendrecv_is_one_nccl_group_on_the_groups_one_communicator():
    def check(comm):
        from cupy.cuda import nccl

        from collab.communication.backends import nccl as backend

        group, before = comm.subgroup(range(comm.size)), len(nccl.communicators)
        group.allreduce(x := comm.xp.ones(4))
        nccl.groups.clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(backend, "HOLD_SECONDS", 60)  # on a busy machine
            for step in (1, 2, 3):
                group.sendrecv(x, (comm.rank + step) % 4, out=x, source=(comm.rank - step) % 4)
        return [*map(sorted, nccl.groups)], len(nccl.communicators) - before

    assert collab.start(4, "cuda", replace=True).run(check) == [([["recv", "send"]] * 3, 1)] * 4


def test_allgatherv_is_one_exchange(gpu_cluster):
    def check(comm):
        from cupy.cuda import nccl

        nccl.groups.clear()
        comm.allgatherv(comm.xp.ones(comm.rank + 1))
        return nccl.groups

    assert gpu_cluster.run(check) == [[["send", "recv"]]] * 2


def test_a_random_generator_is_made_only_for_a_compressor_that_draws(gpu_cluster):
    def check(comm):
        from collab.compression import QSGD, CompressedAllreduce, TopK

        made = []
        for compressor in (TopK(0.5), QSGD()):
            reducer, x = CompressedAllreduce(comm, compressor), comm.xp.ones(64, "float32")
            reducer(x)
            before = comm.xp.random.generators_made
            reducer(x)
            made.append(comm.xp.random.generators_made - before)
        return made

    assert gpu_cluster.run(check) == [[0, 1]] * 2
