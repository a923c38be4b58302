"""Algorithms of about log2(n) steps, in which the distance between partners doubles or halves."""

from collab.algorithms.adapters import (
    Combine,
    as_allgather,
    as_allreduce,
    as_reduce_scatter,
    empty_like,
)
from collab.communication import Communicator
from collab.communication.dtypes import Array


class Seats:
    """Pairing ranks by the bits of their numbers needs a power of two of them.

    So the first few ranks share seats in twos: the odd rank, a guest, hands its data to the even
    one and waits for the result. With a power of two of ranks, each has a seat of its own.
    """

    def __init__(self, comm: Communicator) -> None:
        self.count = 1 << (comm.size.bit_length() - 1)
        self.distances = [1 << bit for bit in range(self.count.bit_length() - 1)]
        self._shared = comm.size - self.count
        shares = comm.rank < 2 * self._shared
        self.mine = comm.rank // 2 if shares else comm.rank - self._shared
        self.is_guest = shares and comm.rank % 2 == 1
        self.is_host = shares and not self.is_guest

    def rank_at(self, seat: int) -> int:
        return seat + min(seat, self._shared)

    def partner(self, distance: int) -> int:
        return self.rank_at(self.mine ^ distance)

    def halves(self, x: Array, edges: list[int], distance: int) -> tuple[Array, Array]:
        """The parts of `x` that belong to the `distance` seats around mine, and my partner's."""
        mine = self.mine // distance * distance
        theirs = mine ^ distance
        return x[edges[mine] : edges[mine + distance]], x[edges[theirs] : edges[theirs + distance]]


def sit_down(comm: Communicator, seats: Seats, x: Array, combine: Combine) -> None:
    if seats.is_guest:
        comm.send(x, comm.rank - 1)
    elif seats.is_host:
        combine(x, comm.recv(empty_like(x), comm.rank + 1))


def stand_up(comm: Communicator, seats: Seats, result: Array) -> None:
    if seats.is_guest:
        comm.recv(result, comm.rank - 1)
    elif seats.is_host:
        comm.send(result, comm.rank + 1)


def halve(comm: Communicator, seats: Seats, x: Array, edges: list[int], combine: Combine) -> None:
    """Give half of what is left to a partner and take over the other half, until one part is."""
    for distance in reversed(seats.distances):
        partner, (kept, given) = seats.partner(distance), seats.halves(x, edges, distance)
        combine(kept, comm.sendrecv(given, partner, out=empty_like(kept), source=partner))


@as_allreduce
def recursive_doubling_allreduce(comm: Communicator, x: Array, combine: Combine) -> None:
    """Swap whole arrays with partners 1, 2, 4, ... away: the fewest rounds."""
    seats, theirs = Seats(comm), empty_like(x)
    sit_down(comm, seats, x, combine)
    if not seats.is_guest:
        for partner in map(seats.partner, seats.distances):
            comm.sendrecv(x, partner, out=theirs, source=partner)
            # Both combine in the same order, or min(0.0, -0.0) could differ between them.
            first, second = (x, theirs) if comm.rank < partner else (theirs, x)
            combine(first, second, out=x)
    stand_up(comm, seats, x)


@as_allreduce
def rabenseifner_allreduce(comm: Communicator, x: Array, combine: Combine) -> None:
    """Reduce-scatter by halving, then allgather by doubling: a ring's bytes in 2 log2(n) rounds."""
    seats = Seats(comm)
    edges = [x.size * seat // seats.count for seat in range(seats.count + 1)]
    sit_down(comm, seats, x, combine)
    if not seats.is_guest:
        halve(comm, seats, x, edges, combine)
        for distance in seats.distances:
            partner, (complete, missing) = seats.partner(distance), seats.halves(x, edges, distance)
            comm.sendrecv(complete, partner, out=missing, source=partner)
    stand_up(comm, seats, x)


@as_reduce_scatter
def recursive_halving_reduce_scatter(comm: Communicator, rows: Array, combine: Combine) -> None:
    """Swap halves with partners n/2, n/4, ... away: a ring's bytes in log2(n) rounds."""
    seats = Seats(comm)
    edges = [seats.rank_at(seat) for seat in range(seats.count + 1)]
    sit_down(comm, seats, rows, combine)
    if not seats.is_guest:
        halve(comm, seats, rows, edges, combine)
    stand_up(comm, seats, rows[comm.rank + 1 if seats.is_host else comm.rank])


@as_allgather
def bruck_allgather(comm: Communicator, rows: Array) -> None:
    """Fetch all that the rank 1, 2, 4, ... ahead has collected. Any n takes log2(n) rounds."""
    n, rank = comm.size, comm.rank
    held = empty_like(rows)  # held[i] is the row of the rank i ahead
    held[0], have = rows[rank], 1
    while have < n:
        more, ahead, behind = min(have, n - have), (rank + have) % n, (rank - have) % n
        comm.sendrecv(held[:more], behind, out=held[have : have + more], source=ahead)
        have += more
    rows[rank:], rows[:rank] = held[: n - rank], held[n - rank :]
