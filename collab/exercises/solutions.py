"""A model answer to each exercise, written with only what the lessons have shown."""

from typing import Any

from collab.communication import Communicator


def parameter_server(comm: Communicator, x: Any) -> Any:
    if comm.rank != 0:
        comm.send(x, 0)
        return comm.recv(x, 0)
    workers = range(1, comm.size)
    arrivals = [comm.recv(comm.xp.empty_like(x), worker, async_op=True) for worker in workers]
    for arrival in arrivals:
        x += arrival.wait()
    departures = [comm.send(x, worker, async_op=True) for worker in workers]
    for departure in departures:
        departure.wait()
    return x


def ring_allreduce(comm: Communicator, x: Any) -> Any:
    n, rank = comm.size, comm.rank
    right, left = (rank + 1) % n, (rank - 1) % n
    pieces = comm.xp.array_split(x, n)
    for step in range(1, n):
        leaving, arriving = pieces[(rank - step) % n], pieces[(rank - step - 1) % n]
        arriving += comm.sendrecv(leaving, right, out=comm.xp.empty_like(arriving), source=left)
    for step in range(n - 1):
        leaving, arriving = pieces[(rank - step) % n], pieces[(rank - step - 1) % n]
        comm.sendrecv(leaving, right, out=arriving, source=left)
    return x


def recursive_doubling(comm: Communicator, x: Any) -> Any:
    distance = 1
    while distance < comm.size:
        partner = comm.rank ^ distance
        x += comm.sendrecv(x, partner, out=comm.xp.empty_like(x), source=partner)
        distance *= 2
    return x


def recursive_doubling_any(comm: Communicator, x: Any) -> Any:
    core = 1 << (comm.size.bit_length() - 1)
    if comm.rank >= core:
        comm.send(x, comm.rank - core)
        return comm.recv(x, comm.rank - core)
    guest = comm.rank + core
    if guest < comm.size:
        x += comm.recv(comm.xp.empty_like(x), guest)
    distance = 1
    while distance < core:
        partner = comm.rank ^ distance
        x += comm.sendrecv(x, partner, out=comm.xp.empty_like(x), source=partner)
        distance *= 2
    if guest < comm.size:
        comm.send(x, guest)
    return x


def ring_allgather(comm: Communicator, x: Any) -> Any:
    n, rank = comm.size, comm.rank
    rows = comm.xp.empty((n, *x.shape), x.dtype)
    rows[rank] = x
    for step in range(n - 1):
        leaving, arriving = rows[(rank - step) % n], rows[(rank - step - 1) % n]
        comm.sendrecv(leaving, (rank + 1) % n, out=arriving, source=(rank - 1) % n)
    return rows


def binomial_broadcast(comm: Communicator, x: Any) -> Any:
    reached = 1
    while reached < comm.size:
        if comm.rank < reached and comm.rank + reached < comm.size:
            comm.send(x, comm.rank + reached)
        elif reached <= comm.rank < 2 * reached:
            comm.recv(x, comm.rank - reached)
        reached *= 2
    return x


def pairwise_alltoall(comm: Communicator, x: Any) -> Any:
    n, rank = comm.size, comm.rank
    received = x.copy()
    for step in range(1, n):
        ahead, behind = (rank + step) % n, (rank - step) % n
        comm.sendrecv(x[ahead], ahead, out=received[behind], source=behind)
    return received
