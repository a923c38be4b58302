"""Algorithms of n - 1 steps, in which every rank sends and receives one n-th of the data."""

from collections.abc import Sequence

from collab.algorithms.adapters import (
    Combine,
    as_allgather,
    as_allreduce,
    as_alltoall,
    as_reduce_scatter,
    cut,
    empty_like,
)
from collab.communication import Communicator
from collab.communication.dtypes import Array


def reduce_round_the_ring(comm: Communicator, pieces: Sequence[Array], combine: Combine) -> None:
    """Each piece goes once round, growing at every rank, and ends complete at its owner."""
    n, rank = comm.size, comm.rank
    right, left = (rank + 1) % n, (rank - 1) % n
    room = empty_like(max(pieces, key=len))
    for step in range(1, n):
        leaving, arriving = pieces[(rank - step) % n], pieces[(rank - step - 1) % n]
        combine(arriving, comm.sendrecv(leaving, right, out=room[: len(arriving)], source=left))


def pass_round_the_ring(comm: Communicator, pieces: Sequence[Array]) -> None:
    """Each rank sends its own piece to the right, and then whichever it received last."""
    n, rank = comm.size, comm.rank
    right, left = (rank + 1) % n, (rank - 1) % n
    for step in range(n - 1):
        leaving, arriving = pieces[(rank - step) % n], pieces[(rank - step - 1) % n]
        comm.sendrecv(leaving, right, out=arriving, source=left)


@as_allreduce
def ring_allreduce(comm: Communicator, x: Array, combine: Combine) -> None:
    """A reduce-scatter and then an allgather: the fewest bytes, in 2(n - 1) rounds."""
    pieces = cut(x, comm.size)
    reduce_round_the_ring(comm, pieces, combine)
    pass_round_the_ring(comm, pieces)


@as_allgather
def ring_allgather(comm: Communicator, rows: Array) -> None:
    """The second half of the ring allreduce."""
    pass_round_the_ring(comm, rows)


@as_reduce_scatter
def ring_reduce_scatter(comm: Communicator, rows: Array, combine: Combine) -> None:
    """The first half of the ring allreduce."""
    reduce_round_the_ring(comm, rows, combine)


@as_alltoall
def pairwise_alltoall(comm: Communicator, rows: Array, received: Array) -> None:
    """At step k, send to the rank k ahead and receive from the rank k behind."""
    n, rank = comm.size, comm.rank
    received[rank] = rows[rank]
    for step in range(1, n):
        ahead, behind = (rank + step) % n, (rank - step) % n
        comm.sendrecv(rows[ahead], ahead, out=received[behind], source=behind)
