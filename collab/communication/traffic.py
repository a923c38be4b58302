"""Who sends how much to whom in a call.

The libraries do not say which algorithm they use, so their collectives are counted as the
textbook ring or tree would send them.
"""

from functools import lru_cache
from typing import NamedTuple


class Traffic(NamedTuple):
    sends: tuple[tuple[int, int], ...]  # (destination, bytes) of this rank
    sent: int
    rounds: int
    path_bytes: int  # on the critical path, which sets the time


@lru_cache(maxsize=1024)
def of_call(
    name: str, rank: int, n: int, other: int | None, size: int, pieces: tuple[int, ...] | None
) -> Traffic:
    """`other` is the root or the peer, and `size` the larger of the two buffers, in bytes.

    `pieces` are the ranks' shares, where those are not `size / n` or are what is really sent.
    """
    if n == 1 or (name in ("send", "recv") and other == rank):
        return Traffic((), 0, 0, 0)
    root, successor, depth = other or 0, (rank + 1) % n, (n - 1).bit_length()
    others = [peer for peer in range(n) if peer != rank]
    piece = size // n if pieces is None else pieces[0]
    rounds, path = n - 1, (n - 1) * piece
    sends: list[tuple[int, int]] = []
    if name in ("send", "recv"):
        sends, rounds, path = [(root, size)] if name == "send" else [], 1, size
    elif name == "allreduce":
        rounds, path = 2 * (n - 1), 2 * (n - 1) * size // n if pieces is None else 2 * path
        sends = [(successor, path)] if pieces is None else [(peer, 2 * piece) for peer in others]
    elif name == "alltoall" or (name == "reduce_scatter" and pieces is not None):
        sends = [(peer, piece) for peer in others]
    elif name in ("allgather", "reduce_scatter"):
        sends = [(successor, path)]
    elif name == "allgatherv" and pieces is not None:
        sends, path = [(successor, size - pieces[successor])], size - min(pieces)
    elif name == "gather":
        sends, rounds = [] if rank == root else [(root, piece)], 1
    elif name == "scatter":
        sends, rounds = [(peer, piece) for peer in others] if rank == root else [], 1
    elif name == "reduce" and pieces is not None:
        sends = [(peer, 2 * piece if peer == root else piece) for peer in others]
        rounds, path = n, 2 * path
    elif name in ("broadcast", "reduce"):
        sends, rounds, path = _tree(name, (rank - root) % n, n, root, size), depth, depth * size
    else:
        rounds, path = depth, 0
    sends = [send for send in sends if send[1]]
    return Traffic(tuple(sends), sum(count for _, count in sends), rounds, path)


def _tree(name: str, position: int, n: int, root: int, size: int) -> list[tuple[int, int]]:
    """A binomial tree: a position's parent is itself without its highest bit."""
    bits = position.bit_length()
    if name == "reduce":
        targets = [position - (1 << (bits - 1))] if position else []
    else:
        targets = [position + (1 << bit) for bit in range(bits, n.bit_length())]
    return [((target + root) % n, size) for target in targets if target < n]
