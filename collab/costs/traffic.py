"""Who sends how much to whom in a call."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from collab.costs.collectives import Collective


class Traffic(NamedTuple):
    sends: tuple[tuple[int, int], ...]  # (destination, bytes) of this rank
    sent: int
    rounds: int
    path_bytes: int  # on the critical path, which sets the time
    modelled: bool = False  # a textbook algorithm's, and not counted


def counted(rank: int, sends: Mapping[int, int], rounds: int, path_bytes: int) -> Traffic:
    real = tuple((peer, count) for peer, count in sends.items() if count and peer != rank)
    return Traffic(real, sum(count for _, count in real), rounds, path_bytes)


@lru_cache(maxsize=1024)
def of_library(row: Collective, rank: int, n: int, root: int | None, size: int) -> Traffic:
    """As the row's usual algorithm would send `size` bytes. A message's peer is its `root`."""
    if n == 1 or (row.is_message and root == rank):
        return Traffic((), 0, 0, 0, bool(size) and not row.is_message)
    root, cost = root or 0, row.usual_cost(n, size)
    path, is_rooted = int(cost.bytes), row.from_root or row.to_root
    if row.via is not None:
        sends = dict.fromkeys(row.via(rank, n, root), size if is_rooted else path)
    elif row.to_root:
        sends = {root: size if row.is_message else size // n}
    else:
        sends = {} if row.from_root and rank != root else dict.fromkeys(range(n), size // n)
    modelled = bool(size) and not row.is_message
    return counted(rank, sends, cost.rounds, path)._replace(modelled=modelled)
