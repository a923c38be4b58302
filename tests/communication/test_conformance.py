from contextlib import nullcontext

import conformance
import numpy as np
import pytest
import simulated_gpu

import collab

SIZES = (1, 2, 3, 4)
BY_THE_LIBRARY = {"CARGO_BYTES": -1}


def conform(comm, n, through_torch, kinds, on_gpu=False, limits=None, lockstep=False, **options):
    """`limits` replace those of `transfers`, so that small arrays take the ways of large ones."""
    from collab.communication.call import transfers

    if through_torch:
        collab.init_torch(through_torch)
        comm = collab.from_torch()
    group = comm if n == comm.size else comm.subgroup(range(comm.size)[: -n - 1 : -1])
    if group is None:
        return None
    few = lockstep or "CHUNK_BYTES" in (limits or ()) or not options.get("check", True)
    with pytest.MonkeyPatch.context() as patch, group.using(**options):
        for name, value in (limits or {}).items():
            patch.setattr(transfers, name, value)
        patch.setattr(transfers, "_choose", transfers._choose.__wrapped__)  # without its cache
        with group.lockstep() if lockstep else nullcontext():
            return conformance.run(group, kinds, on_gpu, ("int64",) if few else conformance.DTYPES)


def members_passed(counts, n):
    return len([count for count in counts if count]) == n


@pytest.mark.parametrize("n", [1, 2, 3, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("backend", "limits"),
    [(None, None), (None, BY_THE_LIBRARY), ("gloo", None)],
    ids=["with-the-vote", "mpi", "torch"],
)
def test_every_call_on_the_host(cluster, backend, limits, n):
    assert members_passed(cluster.run(conform, n, backend, ("numpy", "torch"), limits=limits), n)


@pytest.mark.parametrize("backend", [None, "gloo"], ids=["mpi", "torch"])
def test_every_call_in_lockstep(cluster, backend):
    assert members_passed(cluster.run(conform, 2, backend, ("numpy",), lockstep=True), 2)


@pytest.mark.parametrize("backend", [None, "gloo"], ids=["mpi", "torch"])
def test_every_call_without_checks(cluster, backend):
    assert members_passed(cluster.run(conform, 3, backend, ("numpy",), check=False), 3)


@pytest.mark.parametrize("backend", [None, "gloo"], ids=["mpi", "torch"])
def test_every_call_in_chunks_of_seven_bytes(cluster, backend):
    limits = {"CHUNK_BYTES": 7, **BY_THE_LIBRARY}
    assert members_passed(cluster.run(conform, 3, backend, ("numpy",), limits=limits), 3)


@pytest.mark.gpu
@pytest.mark.timeout(600)  # ranks that share a GPU take turns on it
@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize(
    ("backend", "options"),
    [
        (None, {"transport": "nccl"}),
        (None, {"transport": "nccl", "check": False}),
        (None, {"transport": "mpi"}),
        (None, {"transport": "mpi", "cuda_aware": True}),
        ("gloo", {}),
        ("nccl", {}),
    ],
    ids=["nccl", "nccl-unchecked", "staged", "cuda-aware", "torch-gloo", "torch-nccl"],
)
def test_every_call_on_gpus(backend, options, n):
    cluster = collab.start(4, "cuda", replace=True)
    if options.get("cuda_aware") and not cluster.run(is_cuda_aware)[0]:
        pytest.skip("this MPI is not CUDA-aware")
    if backend == "nccl" and simulated_gpu.is_on():
        pytest.skip("torch's own NCCL backend is not simulated")
    limits = BY_THE_LIBRARY if n % 2 else None
    counts = cluster.run(conform, n, backend, ("cupy", "torch"), True, limits, **options)
    assert members_passed(counts, n)


def is_cuda_aware(comm):
    from collab.communication.backends import mpi

    return mpi.is_cuda_aware()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_counts_past_two_to_the_31(on_ranks):
    def check(comm):
        count = 2**31 + 11
        x = np.full(count, comm.rank + 1, np.uint8)
        x[-1] = 100 + comm.rank
        comm.allreduce(x)
        seen = [int(x[:-1].min()), int(x[:-1].max()), int(x[-1])]
        x[-1] = comm.rank
        rows = comm.gather(x)
        seen.append(None if rows is None else rows[:, -2:].tolist())
        del rows
        comm.broadcast(x, root=1)
        return [*seen, int(x[-1])]

    assert on_ranks(2, check) == [[3, 3, 201, [[3, 0], [3, 1]], 1], [3, 3, 201, None, 1]]
