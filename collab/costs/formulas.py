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


def _ring(n: int, size: float) -> Cost:
    return Cost(n - 1, size * (n - 1) / n)


def _doubling_pieces(n: int, size: float) -> Cost:
    return Cost(_depth(n), size * (n - 1) / n)


def _tree(n: int, size: float) -> Cost:
    return Cost(_depth(n), _depth(n) * size)


def _direct(n: int, size: float) -> Cost:
    return Cost(1, size * (n - 1) / n)


def _one_message(n: int, size: float) -> Cost:
    return Cost(1, size)


def _through_root(n: int, size: float) -> Cost:
    return Cost(1, (n - 1) * size)


def _then(first: Formula, second: Formula) -> Formula:
    return lambda n, size: first(n, size) + second(n, size)


def _folded(formula: Formula) -> Formula:
    """Ranks past the largest power of two hand in their data first and get the result last."""

    def with_fold(n: int, size: float) -> Cost:
        core = 1 << (n.bit_length() - 1)
        return formula(core, size) + (Cost(2, 2 * size) if core != n else Cost(0, 0))

    return with_fold


def _folded_pieces(n: int, size: float) -> Cost:
    """A fold that moves the whole one way and a piece the other.

    A rank that stands for two holds two pieces, so the halves that it swaps are the larger ones.
    """
    depth = n.bit_length() - 1
    extra = n - (1 << depth)
    pieces = sum((1 << step) + min(1 << step, extra) for step in range(depth))
    return Cost(depth + 2, (pieces + n + 1) * size / n) if extra else _doubling_pieces(n, size)


def usual_node_size(n: int) -> int:
    """The ranks in a node of the two-level allreduce, unless it is told: the root, rounded up."""
    return math.isqrt(n - 1) + 1


def _two_level(n: int, size: float) -> Cost:
    node = usual_node_size(n)
    one_way = _tree(node, size) + _ring(-(-n // node), size)
    return one_way + one_way


# The first algorithm of each collective stands in for a library's, whose choice is unknown.
FORMULAS: dict[str, dict[str, Formula]] = {
    "allreduce": {
        "ring": _then(_ring, _ring),
        "recursive-doubling": _folded(_tree),
        "rabenseifner": _folded(_then(_doubling_pieces, _doubling_pieces)),
        "tree": _then(_tree, _tree),
        "parameter-server": _then(_through_root, _through_root),
        "two-level": _two_level,
    },
    "allgather": {
        "ring": _ring,
        "bruck": _doubling_pieces,
        "recursive-doubling": _folded_pieces,
    },
    "allgatherv": {"ring": _ring},
    "reduce_scatter": {
        "ring": _ring,
        "pairwise": _ring,
        "recursive-halving": _folded_pieces,
    },
    "broadcast": {"binomial": _tree, "scatter-ring": _then(_doubling_pieces, _ring)},
    "reduce": {"binomial": _tree},
    "alltoall": {"pairwise": _ring},
    "gather": {"direct": _direct, "binomial": _doubling_pieces},
    "scatter": {"direct": _direct, "binomial": _doubling_pieces},
    "send": {"direct": _one_message},
    "recv": {"direct": _one_message},
    "sendrecv": {"direct": _one_message},
}


def cost(collective: str, algorithm: str | None, size: float, world_size: int) -> Cost:
    """The cost of one call. `size` is the larger of a rank's send and receive buffers, in bytes.

    `algorithm=None` gives the usual one: a ring for allreduce, a binomial tree for broadcast.
    """
    if collective not in FORMULAS:
        raise ValueError(f"no cost formula for {collective!r}; there are {', '.join(FORMULAS)}")
    formulas = FORMULAS[collective]
    formula = formulas.get(algorithm or next(iter(formulas)))
    if formula is None:
        raise ValueError(
            f"no cost formula for {collective} by {algorithm!r}; there are {', '.join(formulas)}"
        )
    if world_size < 1 or world_size != int(world_size):
        raise ValueError(f"world_size must be a whole number from 1 up, not {world_size!r}")
    if not size >= 0:
        raise ValueError(f"size must be zero or more bytes, not {size!r}")
    return formula(int(world_size), size) if world_size > 1 else Cost(0, 0.0)
