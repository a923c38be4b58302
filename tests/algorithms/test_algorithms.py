import inspect
from pathlib import Path

import numpy as np
import pytest
from algorithm_checks import (
    EVERY,
    REDUCTIONS,
    agrees,
    bits,
    check_costs,
    check_same_bits,
    check_shapes,
    values,
)

import collab
from collab import algorithms
from collab.algorithms import ALGORITHMS, count, ring_allreduce, two_level_allreduce
from collab.communication.dtypes import FLOATS, OPS, STORAGE


@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_results_rounds_and_bytes(on_ranks, n):
    assert on_ranks(n, check_shapes) == [len(EVERY)] * n
    assert on_ranks(n, check_costs) == [len(EVERY)] * n
    assert all(on_ranks(n, check_same_bits))


@pytest.mark.slow
def test_five_to_seven_ranks(mpiexec):
    job = mpiexec(
        7,
        f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        import collab
        from algorithm_checks import check_costs, check_same_bits, check_shapes

        for n in (5, 6, 7):
            if comm := collab.world().subgroup(range(n)):
                check_shapes(comm, [(2,), (23,)]), check_costs(comm), check_same_bits(comm)
                if comm.rank == 0:
                    print(n)
        """,
    )
    assert (job.returncode, job.stdout.split()) == (0, ["5", "6", "7"]), job.stderr


def every_op_and_dtype(comm, kind, dtypes):
    reductions = [entry for entry in EVERY if entry[0] in REDUCTIONS]
    cases = [(d, op) for d in dtypes for op in OPS if op != "mean" or d in FLOATS]
    # The arithmetic is shared, so the algorithms take turns at the cases.
    for number, (dtype, op) in enumerate(cases):
        collective, _, algorithm = reductions[number % len(reductions)]
        agrees(comm, collective, algorithm, values(comm, collective, (9,), dtype, kind), op=op)
    for number, (collective, _, algorithm) in enumerate(EVERY):
        x = values(comm, collective, (3, 4), dtypes[number % len(dtypes)], kind)
        agrees(comm, collective, algorithm, x, lambda x: x[..., 1::2])
    return len(cases)


def test_every_op_and_dtype(on_ranks):
    dtypes = [dtype for dtype in STORAGE if dtype != "bfloat16"]
    assert on_ranks(4, every_op_and_dtype, "numpy", dtypes) == [51] * 4


def test_torch_tensors(on_ranks):
    def version_is_bumped(comm):
        x = values(comm, "allreduce", (5,), kind="torch")
        before = x._version
        return ring_allreduce(comm, x)._version > before

    assert on_ranks(2, every_op_and_dtype, "torch", ["bfloat16", "float32", "int64"]) == [14] * 2
    assert on_ranks(2, version_is_bumped) == [True] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["mpi", "nccl"])
def test_on_a_gpu(gpu_cluster, transport):
    def check(comm):
        with comm.using(transport):
            every_op_and_dtype(comm, "cupy", ["float32", "float16", "int32"])
            every_op_and_dtype(comm, "torch", ["float32", "bfloat16"])
            return check_shapes(comm), check_costs(comm)

    assert gpu_cluster.run(check) == [(len(EVERY), len(EVERY))] * 2


def test_out_numbers_and_lists(on_ranks):
    def check(comm):
        for collective, _, algorithm in EVERY:
            if "out" in inspect.signature(algorithm).parameters and collective != "reduce":
                x = values(comm, collective, (4,))
                before, expected = bits(x), getattr(comm, collective)(x.copy())
                out = np.zeros((*expected.shape, 2), "float32")[..., 0]
                assert algorithm(comm, x, out=out) is out
                assert (bits(out), bits(x)) == (bits(expected), before)
        rows = algorithms.pairwise_alltoall(comm, [np.array([comm.rank])] * 3)
        halves = ring_allreduce(comm, np.full(2, 60000, "float16"), "mean")
        return ring_allreduce(comm, comm.rank, "mean"), rows.tolist(), halves.tolist()

    for mean, rows, halves in on_ranks(3, check):
        assert (mean, rows) == (1.0, [[0], [1], [2]])
        assert halves == pytest.approx([60000] * 2, rel=2e-3)


def test_ranks_that_disagree_all_get_an_error_and_keep_their_data(on_ranks):
    def check(comm):
        odd, x = comm.rank == 2, np.ones(6)
        mistakes = {
            "shape": lambda: ring_allreduce(comm, x.reshape(2, 3) if odd else x),
            "op": lambda: algorithms.tree_allreduce(comm, x, "max" if odd else "sum"),
            "root": lambda: algorithms.binomial_broadcast(comm, x, int(odd)),
            "dtype": lambda: algorithms.bruck_allgather(comm, x.view("int64") if odd else x),
            "collective": lambda: comm.allreduce(x) if odd else ring_allreduce(comm, x),
            "details": lambda: two_level_allreduce(comm, x, ranks_per_node=1 + odd),
        }
        for field, mistake in mistakes.items():
            with pytest.raises(collab.MismatchError, match=f"disagree on the {field}"):
                mistake()
        with pytest.raises(ValueError, match="root must be a rank"):
            algorithms.direct_gather(comm, x, 3)
        with pytest.raises(ValueError, match="ranks_per_node must be"):
            two_level_allreduce(comm, x, ranks_per_node=0)
        return ring_allreduce(comm, x).tolist()

    assert on_ranks(3, check) == [[3.0] * 6] * 3


def test_two_levels_make_their_subgroups_once(cluster):
    def check(comm):
        comm.log.clear()
        comm.log.start("split")
        sums = [two_level_allreduce(comm, 1, ranks_per_node=3) for _ in range(3)]
        comm.log.stop()
        splits = len(comm.log.events)
        comm.log.clear()
        return sums, splits

    assert cluster.run(check) == [([4, 4, 4], 2)] * 4


def test_count_follows_waits_and_not_arrivals(cluster):
    def gather(comm, pause, wait_each):
        import time

        x = np.zeros(10, "uint8")
        if comm.rank:
            return comm.send(x, 0)
        handles = []
        for source in range(1, comm.size):
            handles.append(comm.recv(x.copy(), source, async_op=True))
            time.sleep(pause)  # so that the message arrives before the next is asked for
            if wait_each:
                handles[-1].wait()
        for handle in handles:
            handle.wait()

    together, in_turn = (cluster.run(count, gather, 0.03, each)[0] for each in (False, True))
    assert (together.rounds, together.bytes, together.sent) == (1, 30, (0, 10, 10, 10))
    assert (in_turn.rounds, in_turn.bytes) == (3, 30)
    assert cluster.run(count, lambda comm: comm.allreduce(1))[0].library_calls == ("allreduce",)


def test_the_communicator_inside_count_is_one(cluster):
    def send_if_real(comm):
        if isinstance(comm, collab.Communicator):
            comm.sendrecv(
                np.zeros(1), (comm.rank + 1) % 4, out=np.zeros(1), source=(comm.rank - 1) % 4
            )

    assert cluster.run(count, send_if_real)[0].sent == (8,) * 4


def test_each_is_short_and_shows_the_arguments_of_the_method():
    for collective, _, algorithm in EVERY:
        assert len(inspect.getsource(algorithm).splitlines()) <= 18
        assert getattr(algorithms, algorithm.__name__) is algorithm
        ours = list(inspect.signature(algorithm).parameters)[1:]
        theirs = inspect.signature(getattr(collab.Communicator, collective)).parameters
        expected = [name for name in theirs if name not in ("self", "async_op", "signature")]
        assert ours[: len(expected)] == expected
    assert len(ALGORITHMS["allreduce"]) == 6
