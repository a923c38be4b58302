"""The table of collectives. The communicator, the log, the link and the formulas all read it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from collab.arguments import require_count
from collab.costs import formulas as f
from collab.costs.formulas import Cost, Formula
from collab.costs.units import as_bytes

# What a rank gives to a call, or gets from it.
NOTHING = "nothing"
ONE = "one array"
ROWS = "a row for each rank"
RAGGED = "an array of any length for each rank"

#: (rank, n, root) -> the ranks that it sends to, among which its bytes are split equally.
Destinations = Callable[[int, int, int], list[int]]


def _successor(rank: int, n: int, root: int) -> list[int]:
    return [(rank + 1) % n]


def _children(rank: int, n: int, root: int) -> list[int]:
    """In a binomial tree, a position's parent is itself without its highest bit."""
    position = (rank - root) % n
    below = (position + (1 << bit) for bit in range(position.bit_length(), n.bit_length()))
    return [(child + root) % n for child in below if child < n]


def _parent(rank: int, n: int, root: int) -> list[int]:
    position = (rank - root) % n
    return [(position - (1 << position.bit_length() - 1) + root) % n] if position else []


@dataclass(frozen=True, slots=True, eq=False)
class Collective:
    """One row. Ranks must agree on its name, and on the shape, dtype, op and root if it has them.

    A library does not say which algorithm it uses, so the first of `algorithms` stands in for it.
    That one passes data on along `via`; with no `via`, each part goes straight to its receiver.
    """

    name: str  # also that of the backend's method, where the library has this collective
    gives: str = NOTHING
    gets: str = NOTHING
    algorithms: dict[str, Formula] = field(default_factory=dict)
    via: Destinations | None = None
    reduces: bool = False
    from_root: bool = False  # only the root gives
    to_root: bool = False  # only the root gets
    is_message: bool = False  # between two ranks, of which the other one counts as the root
    # These follow from the rest, and are stored because every call asks.
    in_place: bool = field(init=False)
    is_ragged: bool = field(init=False)
    is_late: bool = field(init=False)  # a rank learns from the others how much it gets

    def __post_init__(self) -> None:
        object.__setattr__(self, "in_place", self.gives == self.gets == ONE)
        object.__setattr__(self, "is_ragged", self.gets == RAGGED)
        object.__setattr__(
            self, "is_late", self.is_ragged or (self.from_root and not self.in_place)
        )

    def usual_cost(self, n: int, size: float) -> Cost:
        """A call with no data, such as a barrier, costs a tree's rounds."""
        return next(iter(self.algorithms.values()), f.tree)(n, size)


ALLREDUCE = Collective(
    "allreduce", ONE, ONE, reduces=True, via=_successor,
    algorithms={
        "ring": f.then(f.ring, f.ring),
        "recursive-doubling": f.folded(f.tree),
        "rabenseifner": f.folded(f.then(f.doubling_pieces, f.doubling_pieces)),
        "tree": f.then(f.tree, f.tree),
        "parameter-server": f.then(f.through_root, f.through_root),
        "two-level": f.two_level,
    },
)  # fmt: skip
ALLGATHER = Collective(
    "allgather", ONE, ROWS, via=_successor,
    algorithms={"ring": f.ring, "bruck": f.doubling_pieces, "recursive-doubling": f.folded_pieces},
)  # fmt: skip
ALLGATHERV = Collective("allgatherv", ONE, RAGGED, {"pairwise": f.ring, "ring": f.ring})
REDUCE_SCATTER = Collective(
    "reduce_scatter", ROWS, ONE, reduces=True, via=_successor,
    algorithms={"ring": f.ring, "pairwise": f.ring, "recursive-halving": f.folded_pieces},
)  # fmt: skip
BROADCAST = Collective(
    "broadcast", ONE, ONE, from_root=True, via=_children,
    algorithms={"binomial": f.tree, "scatter-ring": f.then(f.doubling_pieces, f.ring)},
)  # fmt: skip
REDUCE = Collective("reduce", ONE, ONE, {"binomial": f.tree}, _parent, reduces=True, to_root=True)
ALLTOALL = Collective("alltoall", ROWS, ROWS, {"pairwise": f.ring})
ALLTOALLV = Collective("alltoallv", RAGGED, RAGGED, {"pairwise": f.ring})
_ROOTED: dict[str, Formula] = {"direct": f.direct, "binomial": f.doubling_pieces}
GATHER = Collective("gather", ONE, ROWS, _ROOTED, to_root=True)
SCATTER = Collective("scatter", ROWS, ONE, _ROOTED, from_root=True)
SEND = Collective("send", ONE, ONE, {"direct": f.one_message}, to_root=True, is_message=True)
RECV = Collective("recv", ONE, ONE, {"direct": f.one_message}, from_root=True, is_message=True)
SENDRECV = Collective("sendrecv", ONE, ONE, {"direct": f.one_message})  # is made as its two halves
BARRIER, SPLIT, CLOSE = Collective("barrier"), Collective("split"), Collective("close")

COLLECTIVES = {row.name: row for row in list(globals().values()) if isinstance(row, Collective)}
FORMULAS = {name: row.algorithms for name, row in COLLECTIVES.items() if row.algorithms}


def cost(collective: str, algorithm: str | None, size: str | float, world_size: int) -> Cost:
    """The cost of one call. `size` is the larger of a rank's send and receive buffers.

    It is in bytes, or such as "14 GB". `algorithm=None` gives the usual one: a ring for
    allreduce, a binomial tree for broadcast.
    """
    if collective not in FORMULAS:
        raise ValueError(f"no cost formula for {collective!r}; there are {', '.join(FORMULAS)}")
    formulas = FORMULAS[collective]
    formula = formulas.get(algorithm or next(iter(formulas)))
    if formula is None:
        raise ValueError(
            f"no cost formula for {collective} by {algorithm!r}; there are {', '.join(formulas)}"
        )
    if isinstance(world_size, float) and world_size % 1 == 0:  # such as 1e5
        world_size = int(world_size)
    world_size = require_count("world_size", world_size)
    size = as_bytes(size)
    if not size >= 0:
        raise ValueError(f"size must be zero or more bytes, not {size!r}")
    return formula(world_size, size) if world_size > 1 else Cost(0, 0.0)
