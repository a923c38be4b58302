"""The exercises on DiLoCo and DeMo tell a wrong answer and a wasteful one from a right one."""

import pytest

from collab.exercises import check


def plain_momentum(comm, weights, anchor, momentum):
    momentum = 0.9 * momentum + comm.allreduce(anchor - weights, "mean")
    return anchor - 0.7 * momentum, momentum


def averages_twice(comm, weights, anchor, momentum):
    moved = anchor - comm.allreduce(weights, "mean")
    momentum = comm.allreduce(0.9 * momentum + moved, "mean")
    return anchor - 0.7 * (moved + 0.9 * momentum), momentum


def over_all_ranks(comm, values, indices, size):
    values, indices = comm.allgather(values).flatten(), comm.allgather(indices).flatten()
    return values.new_zeros(size).index_add_(0, indices, values) / comm.size


def dense(comm, values, indices, size):
    both = values.new_zeros(2, size)
    both[0, indices], both[1, indices] = values, 1
    sums, senders = comm.allreduce(both)
    return sums / senders.clamp(min=1)


@pytest.mark.parametrize(
    ("name", "answer", "hint"),
    [
        ("outer-step", plain_momentum, "Update the momentum first"),
        ("outer-step", averages_twice, "one allreduce will do"),
        ("sender-mean", over_all_ranks, "ranks that sent that index"),
        ("sender-mean", dense, "sends the zeros too"),
    ],
)
def test_each_mistake_gets_its_hint(cluster, name, answer, hint):
    verdict = check(cluster, name, answer)
    assert not verdict and hint in str(verdict)
