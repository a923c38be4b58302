"""A line that repeats its allreduce takes a shortcut, which must change nothing but the time."""

import time
from contextlib import nullcontext

import numpy as np
import pytest

import collab


@pytest.fixture(params=[4, 1000], ids=["with-the-vote", "by-the-library"])
def size(request):
    return request.param


@pytest.fixture(autouse=True, params=[1, 10**5], ids=["hasty", "patient"])
def _patience(request, cluster):
    """How long a rank listens for the same words decides which way a repeat goes on."""

    def swap(comm, tries):
        matcher = comm._group.matcher
        usual, matcher._patience = matcher._patience, tries
        return usual

    usual = cluster.run(swap, request.param)[0]
    yield
    cluster.run(swap, usual)


@pytest.mark.parametrize("lockstep", [False, True])
@pytest.mark.parametrize("n", [1, 2, 4])
def test_repeats_give_new_values_and_count_their_bytes(on_ranks, n, lockstep, size):
    def loop(comm):
        import torch

        makers = [
            lambda value: np.full(size, value, np.float32),
            lambda value: np.full((size, 2), value, np.int32)[:, 0],
            lambda value: torch.full((size,), float(value)),
        ]
        rng, sums, before = np.random.default_rng(comm.rank), [], comm.bytes_sent
        with comm.lockstep() if lockstep else nullcontext():
            for make in makers:
                for step in range(30):
                    time.sleep(0.002 * (rng.random() < 0.2))  # so that some answers come late
                    x = make(step + comm.rank)
                    assert comm.allreduce(x) is x
                    sums.append(x.tolist())
        return sums, comm.bytes_sent - before

    sums = [[n * step + sum(range(n))] * size for step in range(30)] * 3
    assert on_ranks(n, loop) == [(sums, 90 * 2 * 4 * size * (n - 1) // n)] * n


def test_a_repeat_is_not_described_again(on_ranks, size):
    def count(comm):
        from collab.communication import repeats

        made, make = [], repeats.Call
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(repeats, "Call", lambda *given: made.append(1) or make(*given))
            sums = [comm.allreduce(np.full(size, 1.0 * step), "mean")[0] for step in range(5)]
        return sums, len(made)

    assert on_ranks(1, count) == [([0, 1, 2, 3, 4], 1)]


@pytest.mark.parametrize(
    "odd", [{"size": 3}, {"dtype": "int64"}, {"op": "max"}, {"signature": "other"}]
)
def test_a_repeat_that_differs_on_one_rank_is_a_mismatch(cluster, odd, size):
    def loop(comm):
        def call(size=size, dtype="float64", **options):
            return comm.allreduce(np.ones(size, dtype), **options)[:2].tolist()

        first = [call() for _ in range(3)]
        with pytest.raises(collab.MismatchError):
            call(**odd if comm.rank == 1 else {})
        return [*first, call(), call()]

    assert cluster.run(loop) == [[[4, 4]] * 5] * 4


def test_a_repeat_pairs_with_any_other_form_of_the_call(cluster, size):
    def loop(comm):
        sums = []
        for step in range(24):
            x, odd = np.full(size, step + comm.rank), comm.rank == step % 4 and step // 4
            if odd == 1:
                comm.allreduce(x, async_op=True).wait()
            elif odd == 2:
                x = comm.allreduce(x, out=np.empty_like(x))
            else:
                with comm.uninterrupted() if odd == 3 else nullcontext():
                    comm.allreduce(x)
            sums.append(int(x[0]))
        return sums

    assert cluster.run(loop) == [[4 * step + 6 for step in range(24)]] * 4


def test_a_repeated_mean_is_divided(cluster, size):
    def loop(comm):
        return [comm.allreduce(np.full(size, 1.0 * comm.rank), "mean")[-1] for _ in range(20)]

    assert cluster.run(loop) == [[1.5] * 20] * 4


def test_a_repeat_follows_the_log_the_link_and_a_closed_group(cluster):
    def loop(comm):
        def call():
            group.allreduce(np.ones(2))

        group = comm.subgroup(range(comm.size))
        call(), call()
        comm.log.start()
        call()
        with comm.link("1 Gbit/s", warn=False):
            call()
        comm.log.stop()
        links = [bool(event.link) for event in comm.log.events[-2:]]
        comm.log.clear()
        group.close()
        with pytest.raises(ValueError, match="closed"):
            call()
        return links

    assert cluster.run(loop) == [[False, True]] * 4


def test_a_rank_that_leaves_a_loop_of_repeats_is_named(cluster, size):
    def loop(comm):
        for _ in range(3 if comm.rank == 2 else 4):
            comm.allreduce(np.ones(size))

    with pytest.raises(collab.RankError, match="rank 2 finished"):
        cluster.run(loop)
    assert cluster.run(lambda comm: comm.allreduce(1)) == [4] * 4
