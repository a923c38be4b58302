"""Algorithms with a root: binomial trees, and stars in which the root talks to everyone."""

from collections.abc import Iterator

from collab.algorithms.adapters import (
    Combine,
    as_allreduce,
    as_broadcast,
    as_gather,
    as_reduce,
    empty_like,
)
from collab.communication import Communicator
from collab.communication.dtypes import Array


def branches(comm: Communicator, root: int) -> Iterator[tuple[int, int]]:
    """This rank's (parent, child) edges of a binomial tree, in the order of a broadcast."""
    n = comm.size
    place = (comm.rank - root) % n
    for step in range((n - 1).bit_length()):
        reached = 1 << step  # so many ranks have the data, and each passes it to one more
        if place < reached and place + reached < n:
            yield comm.rank, (comm.rank + reached) % n
        elif reached <= place < 2 * reached:
            yield (comm.rank - reached) % n, comm.rank


def down_the_tree(comm: Communicator, x: Array, root: int) -> None:
    for parent, child in branches(comm, root):
        if comm.rank == parent:
            comm.send(x, child)
        else:
            comm.recv(x, parent)


def up_the_tree(comm: Communicator, x: Array, root: int, combine: Combine) -> None:
    theirs = empty_like(x)
    for parent, child in reversed([*branches(comm, root)]):
        if comm.rank == parent:
            combine(x, comm.recv(theirs, child))
        else:
            comm.send(x, parent)


@as_broadcast
def binomial_broadcast(comm: Communicator, x: Array, root: int) -> None:
    """Every rank that has the data passes it on, so their number doubles in each round."""
    down_the_tree(comm, x, root)


@as_reduce
def binomial_reduce(comm: Communicator, x: Array, root: int, combine: Combine) -> None:
    """The binomial broadcast run backwards."""
    up_the_tree(comm, x, root, combine)


@as_allreduce
def tree_allreduce(comm: Communicator, x: Array, combine: Combine) -> None:
    """Reduce up a binomial tree to rank 0, and broadcast down it."""
    up_the_tree(comm, x, 0, combine)
    down_the_tree(comm, x, 0)


@as_allreduce
def parameter_server_allreduce(comm: Communicator, x: Array, combine: Combine) -> None:
    """Rank 0 combines everyone's array and sends the result back. All bytes cross its link."""
    if comm.rank != 0:
        comm.send(x, 0)
        comm.recv(x, 0)
        return
    workers = range(1, comm.size)
    for arrival in [comm.recv(empty_like(x), worker, async_op=True) for worker in workers]:
        combine(x, arrival.wait())
    for departure in [comm.send(x, worker, async_op=True) for worker in workers]:
        departure.wait()


@as_gather
def direct_gather(comm: Communicator, x: Array, rows: Array, root: int) -> None:
    """A gather from non-blocking messages, which is how DeepSpeed makes up for NCCL having none."""
    if comm.rank == root:
        rows[root] = x
        others = [rank for rank in range(comm.size) if rank != root]
        handles = [comm.recv(rows[rank], rank, async_op=True) for rank in others]
    else:
        handles = [comm.send(x, root, async_op=True)]
    for handle in handles:
        handle.wait()
