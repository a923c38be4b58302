"""Messages that tell their own shape, and barriers that carry notes: what a pipeline is made of."""

from contextlib import nullcontext

import numpy as np
import pytest

import collab
from collab.communication.call.transfers import LATE_CARGO_BYTES

SHAPES = [(), (0, 3), (2, 3), (LATE_CARGO_BYTES // 4,), (LATE_CARGO_BYTES // 4 + 1,), (5,)]
BLOCKS = {
    "plain": lambda comm: nullcontext(),
    "paced": lambda comm: comm.link("100 Gbit/s", warn=False),
    "lockstep": lambda comm: comm.lockstep(),
    "timeout": lambda comm: comm.using(timeout=60),
    "uninterrupted": lambda comm: comm.uninterrupted(),
}


def exchange(comm):
    """Both send all before either receives."""

    def arrays(rank):
        xp = comm.xp
        return [
            xp.arange(np.prod(s), dtype="float32").reshape(s) * xp.float32(rank) for s in SHAPES
        ]

    peer, before = 1 - comm.rank, comm.bytes_sent
    own = list(map(comm.xp.asarray, arrays(comm.rank)))
    handles = [comm._send_with(x, peer, i) for i, x in enumerate(own)]
    for i, expected in enumerate(arrays(peer)):
        x, note = comm._recv_any(peer)
        assert (note, x.shape, x.dtype) == (i, expected.shape, expected.dtype)
        assert (x == expected).all()
    for handle in handles:
        handle.wait()
    assert comm.bytes_sent - before == sum(x.nbytes for x in own)
    assert comm._barrier_with(comm.rank, None) == [0, 1]
    assert comm._barrier_with("alike", None) == ["alike", "alike"]


@pytest.mark.parametrize("block", BLOCKS)
def test_any_size_arrives_in_order_and_is_counted(cluster, block):
    def run(comm):
        if pair := comm.subgroup([3, 1]):
            with BLOCKS[block](pair):
                exchange(pair)

    cluster.run(run)


def test_over_torch(cluster):
    def run(comm):
        collab.init_torch("gloo")
        if pair := collab.from_torch().subgroup([3, 1]):
            exchange(pair)

    cluster.run(run)


@pytest.mark.gpu
def test_on_the_gpu(gpu_cluster):
    def run(comm):
        for transport in ("auto", "mpi", "nccl"):
            with comm.using(transport=transport):
                exchange(comm)

    gpu_cluster.run(run)


def test_the_receiver_needs_no_vote_of_the_senders_thread(on_ranks):
    def run(comm):
        from collab.communication.call.progress import progress

        if comm.rank == 1:
            comm.mpi.Barrier()
            x, _ = comm._recv_any(0)
            comm.mpi.Barrier()
            return x.sum()
        with progress.lock:  # which keeps the thread out
            handle = comm._send_with(np.ones(10_000), 1, None)
            comm.mpi.Barrier()
            comm.mpi.Barrier()
        return handle.wait()

    assert on_ranks(2, run) == [None, 10_000]


def test_a_withdrawn_message_is_not_received(on_ranks):
    def run(comm):
        from collab.communication.call.progress import give_up

        if comm.rank == 0:
            handle = comm._send_with(np.ones(10_000), 1, None)
            with pytest.raises(collab.CollectiveTimeout):
                handle.wait(0.01)  # it ends only when it is received
            give_up(handle._tasks, ArithmeticError("planted"))
            with pytest.raises(ArithmeticError):
                handle.wait()
        comm.barrier()
        if comm.rank == 1:
            with pytest.raises(collab.PeerError, match="planted"):
                comm._recv_any(0)
        exchange(comm)

    on_ranks(2, run)


def test_a_plain_send_is_not_taken_for_one(on_ranks):
    def run(comm):
        with pytest.raises(collab.MismatchError, match="shape"):
            comm._recv_any(0) if comm.rank else comm.send(np.ones(3), 1)

    on_ranks(2, run)
