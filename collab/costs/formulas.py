"""What each algorithm costs: time = rounds * latency + bytes / bandwidth.

Reduction time is left out, and pieces are taken to be equal.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from collab.costs.links import Link


@dataclass(frozen=True)
class Cost:
    """The messages, and their bytes, that must follow one another on the critical path."""

    rounds: int
    bytes: float

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.rounds + other.rounds, self.bytes + other.bytes)

    def seconds(self, link: Link | str) -> float:
        """The time if every message crosses `link`."""
        link = Link.parse(link)
        return self.rounds * link.latency + self.bytes / link.bandwidth


Formula = Callable[[int, float], Cost]


def _depth(n: int) -> int:
    return (n - 1).bit_length()


def ring(n: int, size: float) -> Cost:
    """Each of n - 1 rounds moves one piece, an n-th of the whole."""
    return Cost(n - 1, size * (n - 1) / n)


def doubling_pieces(n: int, size: float) -> Cost:
    """The same pieces in log n rounds, each of which moves twice as many as the last."""
    return Cost(_depth(n), size * (n - 1) / n)


def tree(n: int, size: float) -> Cost:
    """Each of log n rounds moves the whole."""
    return Cost(_depth(n), _depth(n) * size)


def direct(n: int, size: float) -> Cost:
    return Cost(1, size * (n - 1) / n)


def one_message(n: int, size: float) -> Cost:
    return Cost(1, size)


def through_root(n: int, size: float) -> Cost:
    return Cost(1, (n - 1) * size)


def then(first: Formula, second: Formula) -> Formula:
    return lambda n, size: first(n, size) + second(n, size)


def folded(formula: Formula) -> Formula:
    """An algorithm for a power of two, on any n: the rest hand in their data and get the result."""

    def with_fold(n: int, size: float) -> Cost:
        core = 1 << (n.bit_length() - 1)
        return formula(core, size) + (Cost(2, 2 * size) if core != n else Cost(0, 0))

    return with_fold


def folded_pieces(n: int, size: float) -> Cost:
    """`doubling_pieces` on any n: ranks past a power of two trade the whole for their piece.

    A rank that stands for two holds two pieces, so the halves that it swaps are the larger ones.
    """
    depth = n.bit_length() - 1
    extra = n - (1 << depth)
    pieces = sum((1 << step) + min(1 << step, extra) for step in range(depth))
    return Cost(depth + 2, (pieces + n + 1) * size / n) if extra else doubling_pieces(n, size)


def usual_node_size(n: int) -> int:
    """The ranks in a node of the two-level allreduce, unless it is told: the root, rounded up."""
    return math.isqrt(n - 1) + 1


def two_level(n: int, size: float) -> Cost:
    node = usual_node_size(n)
    one_way = tree(node, size) + ring(-(-n // node), size)
    return one_way + one_way
