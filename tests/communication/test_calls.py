"""What the conformance suite leaves out: numbers, special values, bytes, handles and groups."""

import gc
import time

import numpy as np
import pytest

import collab


def test_numbers_come_back_as_numbers(cluster):
    def calls(comm):
        return [
            comm.allreduce(comm.rank),
            comm.allreduce(comm.rank, "mean"),
            comm.allreduce(comm.rank > 0),
            comm.allreduce(comm.rank > 0, "min"),
            comm.allreduce(np.float32(0.5)),
            comm.broadcast(comm.rank * 1.5, root=2),
            comm.allgather(comm.rank).tolist(),
        ]

    for results in cluster.run(calls):
        assert results == [6, 1.5, 3, False, 2.0, 3.0, [0, 1, 2, 3]]
        assert [*map(type, results[:5])] == [int, float, int, bool, np.float32]


def test_half_precision_is_summed_in_float32_and_sent_as_two_bytes(cluster):
    def calls(comm):
        import torch

        before = comm.bytes_sent
        total = comm.allreduce(np.full(8, 2048 if comm.rank == 0 else 1, np.float16))
        sent = comm.bytes_sent - before
        mean = comm.allreduce(np.full(6, 60000, np.float16), "mean")
        brain = comm.allreduce(torch.full((6,), 256 if comm.rank == 0 else 1, dtype=torch.bfloat16))
        return float(total[0]), sent, float(mean[0]), brain[0].item()

    # One addition at a time in half precision would give 2048, infinity and 256.
    assert cluster.run(calls) == [(2052, 24, 60000, 260)] * 4


def test_nan_and_overflow_behave_as_in_numpy_on_every_rank(cluster):
    def calls(comm):
        x = np.arange(4.0)
        x[comm.rank] = np.nan
        return np.isnan(comm.allreduce(x, "max")).all(), comm.allreduce(np.full(64, 100, np.int8))[
            0
        ]

    assert cluster.run(calls) == [(True, -112)] * 4


def test_bytes_sent_are_those_of_the_ring_or_tree(cluster):
    def count(comm):
        x, sent = np.zeros((4, 25), np.float32), {}
        for name in ("allreduce", "reduce_scatter", "alltoall", "allgather", "broadcast", "reduce"):
            before = comm.bytes_sent
            getattr(comm, name)(x)
            sent[name] = comm.bytes_sent - before
        before = comm.bytes_sent
        comm.split(comm.rank % 2).allreduce(x)
        return {**sent, "subgroup": comm.bytes_sent - before}

    sent = cluster.run(count)
    by_call = {name: [each[name] for each in sent] for name in sent[0]}
    assert by_call == {
        "allreduce": [600] * 4,
        "reduce_scatter": [300] * 4,
        "alltoall": [300] * 4,
        "allgather": [1200] * 4,
        "broadcast": [800, 400, 0, 0],
        "reduce": [0, 400, 400, 400],
        "subgroup": [400] * 4,
    }


def test_writing_into_a_tensor_is_noticed_by_autograd(on_ranks):
    def check(comm):
        import torch

        x = torch.ones(3, requires_grad=True)
        loss = (x * x).sum()
        comm.allreduce(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        return x.tolist()

    assert on_ranks(2, check) == [[2, 2, 2]] * 2


def test_an_input_may_be_part_of_the_output(cluster):
    def check(comm):
        out = np.full((4, 3), comm.rank)
        return comm.allgather(out[comm.rank], out=out)[:, 0].tolist()

    assert cluster.run(check) == [[0, 1, 2, 3]] * 4


def read_only():
    x = np.ones(3)
    x.flags.writeable = False
    return x


BAD_CALLS = [
    (lambda c: c.allreduce([1, 2]), TypeError, "not list"),
    (lambda c: c.allreduce(None), TypeError, "not NoneType"),
    (lambda c: c.allreduce(np.ones(2), "avg"), ValueError, "op must be one of"),
    (lambda c: c.allreduce(np.ones(2, int), "mean"), TypeError, "does not fit in int64"),
    (lambda c: c.allreduce(np.ones(2, complex)), TypeError, "complex128"),
    (lambda c: c.allreduce(np.array(["a"])), TypeError, "cannot be sent"),
    (lambda c: c.allreduce(np.ones(2, ">f4")), TypeError, "cannot be sent"),
    (lambda c: c.allreduce(np.ma.ones(2)), TypeError, "masked"),
    (lambda c: c.allreduce(read_only()), ValueError, "x is read-only"),
    (lambda c: c.allreduce(np.ones(3), out=read_only()), ValueError, "out is read-only"),
    (lambda c: c.allreduce(np.ones(2), out=np.ones(3)), ValueError, r"needs shape \(2,\)"),
    (lambda c: c.allreduce(np.ones(2), out=np.ones(2, "f4")), TypeError, "needs dtype float64"),
    (lambda c: c.allreduce(np.ones(2), signature=np.ones(2)), TypeError, "signature must"),
    (lambda c: c.broadcast(np.ones(2), root=4), ValueError, "root must be a rank from 0 to 3"),
    (lambda c: c.reduce(np.ones(2), "sum"), TypeError, "root must be an integer"),
    (lambda c: c.alltoall(np.ones((3, 2))), ValueError, "one row for each of the 4 ranks"),
    (lambda c: c.reduce_scatter([np.ones(2)] * 3), ValueError, "is a list of 3"),
    (lambda c: c.alltoall([np.ones(n) for n in (1, 1, 1, 2)]), ValueError, r"x\[3\] has shape"),
    (lambda c: c.allgather(np.ones(2), out=[np.ones(2)]), ValueError, r"needs shape \(4, 2\)"),
    (lambda c: c.allgatherv(np.ones(())), ValueError, "0-d"),
    (lambda c: c.alltoallv(np.ones((4, 2))), TypeError, "must be a list"),
    (lambda c: c.alltoallv([np.ones(2)] * 3), ValueError, "one array for each of the 4 ranks"),
    (lambda c: c.alltoallv([np.ones((1, n)) for n in (1, 1, 1, 2)]), ValueError, r"parts\[3\]"),
    (lambda c: c.alltoallv([np.ones(())] * 4), ValueError, "0-d"),
    (lambda c: c.send(np.ones(2), c.rank), ValueError, "this rank"),
    (lambda c: c.recv(np.ones(2), -1), ValueError, "source must be a rank"),
    (lambda c: c.subgroup([0, 0]), ValueError, "none twice"),
    (lambda c: c.subgroup([0, 9]), ValueError, "from 0 to 3"),
    (lambda c: c.split("red"), TypeError, "color must be an integer"),
    (lambda c: c.using(transport="tcp"), ValueError, "transport must be"),
    (lambda c: c.using(transport="nccl"), ValueError, "needs a GPU"),
    (lambda c: c.using(timeout=-1), ValueError, "positive number"),
]


def test_a_bad_argument_is_named_before_anything_is_sent(cluster):
    def check(comm):
        import torch

        before = comm.bytes_sent
        tensors = [
            (lambda c: c.allreduce(torch.ones(1).expand(3)), ValueError, "expanded"),
            (lambda c: c.allreduce(torch.eye(2).to_sparse()), TypeError, "sparse"),
            (lambda c: c.allreduce(torch.ones(2, device="meta")), TypeError, "meta"),
        ]
        if comm.rank == 1:  # alone, so anything sent would put the ranks out of step
            for call, error, words in BAD_CALLS + tensors:
                with pytest.raises(error, match=words):
                    call(comm)
        return comm.bytes_sent - before, comm.allreduce(read_only(), out=np.empty(3))[0]

    assert cluster.run(check) == [(0, 4)] * 4


def test_cuda_aware_is_refused_unless_the_library_is(on_ranks):
    def check(comm):
        from collab.communication.backends.mpi import is_cuda_aware

        try:
            comm.using(cuda_aware=True)
        except ValueError as error:
            return is_cuda_aware(), "CUDA-aware MPI" in str(error)
        return is_cuda_aware(), False

    assert on_ranks(1, check)[0] in [(True, False), (False, True)]


def test_async_calls_finish_in_the_background_and_in_any_order_of_waiting(cluster):
    def check(comm):
        arrays = [np.full(200_000, float(i)) for i in range(5)]
        handles = [comm.allreduce(x, async_op=True) for x in arrays]
        between = comm.allreduce(1)
        last = comm.allreduce(np.ones(1), async_op=True)
        while not last.done():  # which only looks
            time.sleep(0.001)
        return between, [handle.wait()[-1] for handle in reversed(handles)], last.wait()[0]

    assert cluster.run(check) == [(4, [16, 12, 8, 4, 0], 4)] * 4


def test_blocking_and_async_calls_pair_up(cluster):
    def check(comm):
        x = np.ones(100_000)
        return (comm.allreduce(x, async_op=True).wait() if comm.rank else comm.allreduce(x))[0]

    assert cluster.run(check) == [4] * 4


def test_messages_pass_an_unfinished_collective_and_keep_their_order(on_ranks):
    def check(comm):
        if comm.rank == 0:
            total = comm.allreduce(1, async_op=True)
            inbox = [comm.recv(0, 1, async_op=True) for _ in range(3)]
            return [handle.wait() for handle in inbox], total.wait()
        for number in (7, 8, 9):
            comm.send(number, 0)
        return None, comm.allreduce(1)

    assert on_ranks(2, check) == [([7, 8, 9], 2), (None, 2)]


def test_a_send_ends_only_when_matched_and_a_wait_can_be_repeated(on_ranks):
    def check(comm):
        if comm.rank == 1:
            comm.barrier()
            return comm.recv(0, 0)
        handle = comm.send(5, 1, async_op=True)
        with pytest.raises(collab.CollectiveTimeout, match=r"send\(int64\[\]\) to rank 1"):
            handle.wait(timeout=0.2)
        assert not handle.done()
        comm.barrier()
        return handle.wait()

    assert on_ranks(2, check) == [None, 5]


def test_subgroups_have_the_ranks_and_order_asked_for(cluster):
    def check(comm):
        chosen = comm.subgroup([3, 1], name="odd")
        halves = comm.split(comm.rank // 2, key=-comm.rank)
        nested = halves.subgroup([1])
        return (
            chosen and (chosen.allgather(comm.rank).tolist(), chosen.mpi.allgather(comm.rank)),
            halves.allgather(comm.rank).tolist(),
            nested and nested.size,
            comm.split(None),
        )

    odd = ([3, 1], [3, 1])
    assert cluster.run(check) == [
        (None, [1, 0], 1, None),
        (odd, [1, 0], None, None),
        (None, [3, 2], 1, None),
        (odd, [3, 2], None, None),
    ]


def test_a_group_can_be_made_closed_and_made_again(cluster):
    def check(comm):
        collab.init_torch()
        collab.init_torch()
        totals = []
        for make in [lambda: comm.split(0), collab.from_torch] * 2:
            group = make()
            totals.append(group.allreduce(1))
            group.close()
            group.close()
            with pytest.raises(ValueError, match="closed"):
                group.barrier()
        comm.close()
        return [*totals, comm.allreduce(1)]

    assert cluster.run(check) == [[4] * 5] * 4


def test_forgotten_groups_do_not_use_up_the_librarys_communicators(on_ranks):
    def check(comm):
        if comm.rank == 0:
            gc.collect()
        return sum(comm.split(0).size for _ in range(1100))  # MPICH has room for 1023

    assert on_ranks(1, check) == [1100]


def test_from_torch_compares_calls_and_recovers_from_a_timeout(cluster):
    def check(world):
        collab.init_torch()
        comm = collab.from_torch()
        with pytest.raises(collab.MismatchError, match="shape"):
            comm.allreduce(np.ones(1 + comm.rank), signature="long" * 200)
        assert comm.allreduce(1) == 4
        x = np.ones(3)
        with pytest.raises(collab.CollectiveTimeout), comm.using(timeout=0.2):
            comm.recv(x, (comm.rank + 1) % 4)
        with pytest.raises(collab.CollectiveError, match=r"close\(\)"):
            comm.barrier()
        comm.close()
        return collab.from_torch().allreduce(1)

    assert cluster.run(check) == [4] * 4


def test_from_torch_follows_a_torch_subgroup(cluster):
    def check(world):
        import torch.distributed as dist

        collab.init_torch()
        group = dist.new_group([1, 3])
        if world.rank in (1, 3):
            comm = collab.from_torch(group)
            return comm.rank, comm.sendrecv(world.rank, 1 - comm.rank, out=0, source=1 - comm.rank)
        with pytest.raises(ValueError, match="not a member"):
            collab.from_torch(group)

    assert cluster.run(check) == [None, (0, 3), None, (1, 1)]


@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_a_reduction_by_hand_takes_little_memory(on_ranks, dtype):
    def extra_share(comm):
        import tracemalloc

        x = np.ones(32 << 20, dtype)
        tracemalloc.start()
        comm.allreduce(x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return (x == 2).all(), peak / x.nbytes < 0.25

    assert on_ranks(2, extra_share) == [(True, True)] * 2


@pytest.mark.parametrize("length", [1, 5000])
def test_a_new_row_of_the_table_is_a_working_collective(cluster, length):
    def gatherv(comm):
        from collab.costs import collectives as table, formulas

        row = table.Collective(
            "gatherv", table.ONE, table.RAGGED, {"direct": formulas.direct}, to_root=True
        )
        before = comm.bytes_sent
        parts = comm._call(row, False, np.ones(length * comm.rank, np.int8), root=1)
        return parts and [int(part.sum()) for part in parts], comm.bytes_sent - before

    at_root = [length * rank for rank in range(4)], 0
    assert cluster.run(gatherv) == [(None, 0), at_root, (None, 2 * length), (None, 3 * length)]


def test_alltoallv_counts_the_bytes_that_leave(cluster):
    def exchange(comm):
        before = comm.bytes_sent
        got = comm.alltoallv([np.full((peer, 2), comm.rank, np.int32) for peer in range(4)])
        return [part.tolist() for part in got], comm.bytes_sent - before

    for rank, (got, sent) in enumerate(cluster.run(exchange)):
        assert got == [[[sender] * 2] * rank for sender in range(4)]
        assert sent == 8 * (6 - rank)
