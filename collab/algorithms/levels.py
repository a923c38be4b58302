"""An allreduce for machines whose links are faster within a node than between nodes."""

from typing import Any
from weakref import WeakKeyDictionary

from collab.algorithms.adapters import Combine, as_allreduce, cut
from collab.algorithms.rings import pass_round_the_ring, reduce_round_the_ring
from collab.algorithms.trees import down_the_tree, up_the_tree
from collab.arguments import require_count
from collab.communication import Communicator
from collab.communication.dtypes import Array
from collab.costs.formulas import usual_node_size

# Making a group costs far more than an allreduce, so they last as long as their parent.
_made: WeakKeyDictionary[Any, dict[int, tuple[Any, Any]]] = WeakKeyDictionary()


def node_and_leaders(comm: Communicator, ranks_per_node: int | None) -> tuple[Any, Any]:
    """This rank's node, and the group of the nodes' first ranks if it is one of them."""
    count = usual_node_size(comm.size) if ranks_per_node is None else ranks_per_node
    count = require_count("ranks_per_node", count)
    known = _made.setdefault(comm._group, {})
    if count not in known:
        with comm.uninterrupted(), comm.link(None):  # so that all ranks keep them, or none does
            node = comm.split(comm.rank // count)
            known[count] = node, comm.subgroup(range(0, comm.size, count), "leaders")
    return known[count]


@as_allreduce
def two_level_allreduce(
    comm: Communicator, x: Array, combine: Combine, *, ranks_per_node: int | None = None
) -> None:
    """Reduce to each node's leader, run a ring among the leaders, and broadcast in each node.

    A node is `ranks_per_node` consecutive ranks: by default the square root of n, rounded up.
    """
    node, leaders = node_and_leaders(comm, ranks_per_node)
    up_the_tree(node, x, 0, combine)
    if leaders is not None:
        pieces = cut(x, leaders.size)
        reduce_round_the_ring(leaders, pieces, combine)
        pass_round_the_ring(leaders, pieces)
    down_the_tree(node, x, 0)
