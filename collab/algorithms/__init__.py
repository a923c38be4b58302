"""Collectives built from `send`, `recv` and `sendrecv`.

Each takes the communicator, and then the arguments of its method for that collective.
"""

from collections.abc import Mapping

from collab.algorithms.adapters import Algorithm
from collab.algorithms.counting import count
from collab.algorithms.doubling import (
    bruck_allgather,
    rabenseifner_allreduce,
    recursive_doubling_allreduce,
    recursive_halving_reduce_scatter,
)
from collab.algorithms.levels import two_level_allreduce
from collab.algorithms.rings import (
    pairwise_alltoall,
    ring_allgather,
    ring_allreduce,
    ring_reduce_scatter,
)
from collab.algorithms.trees import (
    binomial_broadcast,
    binomial_reduce,
    direct_gather,
    parameter_server_allreduce,
    tree_allreduce,
)

#: By collective, and by the name that `collab.costs.cost` and the experiments use.
ALGORITHMS: Mapping[str, Mapping[str, Algorithm]] = {
    "allreduce": {
        "ring": ring_allreduce,
        "recursive-doubling": recursive_doubling_allreduce,
        "rabenseifner": rabenseifner_allreduce,
        "tree": tree_allreduce,
        "parameter-server": parameter_server_allreduce,
        "two-level": two_level_allreduce,
    },
    "allgather": {"ring": ring_allgather, "bruck": bruck_allgather},
    "reduce_scatter": {
        "ring": ring_reduce_scatter,
        "recursive-halving": recursive_halving_reduce_scatter,
    },
    "broadcast": {"binomial": binomial_broadcast},
    "reduce": {"binomial": binomial_reduce},
    "alltoall": {"pairwise": pairwise_alltoall},
    "gather": {"direct": direct_gather},
}

__all__ = [
    "ALGORITHMS",
    "binomial_broadcast",
    "binomial_reduce",
    "bruck_allgather",
    "count",
    "direct_gather",
    "pairwise_alltoall",
    "parameter_server_allreduce",
    "rabenseifner_allreduce",
    "recursive_doubling_allreduce",
    "recursive_halving_reduce_scatter",
    "ring_allgather",
    "ring_allreduce",
    "ring_reduce_scatter",
    "tree_allreduce",
    "two_level_allreduce",
]
