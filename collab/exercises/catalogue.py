"""The exercises that collab has. Those here build a collective from messages."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from collab.exercises import lessons, solutions


@dataclass(frozen=True)
class Algorithm:
    collective: str
    algorithm: str  # whose formula sets the targets
    solution: Callable[..., Any]
    fewer_rounds: str
    fewer_bytes: str
    powers_of_two_only: bool = False


_IN_STEP = (
    "In each step all ranks should send and receive at once, with one sendrecv, and not wait for "
    "their turn."
)
_DOUBLE = "Double the distance to the partner at each step, and swap with one sendrecv."
_ONE_PIECE = "Each message should carry one rank's piece, and no piece should reach a rank twice."

EXERCISES = {
    "parameter-server": Algorithm(
        "allreduce",
        "parameter-server",
        solutions.parameter_server,
        "The server should not serve its workers in turn. Start every recv with async_op=True and "
        "only then wait for them; do the same for the sends.",
        "Each worker should send its array once, and receive the sum once.",
    ),
    "ring-allreduce": Algorithm(
        "allreduce",
        "ring",
        solutions.ring_allreduce,
        f"Each of the two phases needs n - 1 steps. {_IN_STEP}",
        "Do not pass the whole array round. Cut it into n pieces, and send one piece in each step.",
    ),
    "recursive-doubling": Algorithm(
        "allreduce",
        "recursive-doubling",
        solutions.recursive_doubling,
        _DOUBLE,
        "Send the running sum, which is no larger than x, to one partner in each step.",
        powers_of_two_only=True,
    ),
    "recursive-doubling-any": Algorithm(
        "allreduce",
        "recursive-doubling",
        solutions.recursive_doubling_any,
        f"Ranks past the largest power of two should add one round before and one after. {_DOUBLE}",
        "Each spare rank should hand its array to a different partner, once.",
    ),
    "ring-allgather": Algorithm(
        "allgather", "ring", solutions.ring_allgather, _IN_STEP, _ONE_PIECE
    ),
    "binomial-broadcast": Algorithm(
        "broadcast",
        "binomial",
        solutions.binomial_broadcast,
        "Every rank that has the data should pass it on, so that their number doubles each round.",
        "The root's link carries too much. Let the ranks that have the data pass it on too.",
    ),
    "pairwise-alltoall": Algorithm(
        "alltoall", "pairwise", solutions.pairwise_alltoall, _IN_STEP, _ONE_PIECE
    ),
}
NAMES = tuple(EXERCISES)


def require_known(name: str) -> None:
    names = [*NAMES, *lessons.modules()]
    if not isinstance(name, str) or name not in names:
        raise ValueError(f"there is no exercise {name!r}; there are {', '.join(names)}")


def solution(name: str) -> str:
    """The source of a model answer, to print or to paste into a cell."""
    require_known(name)
    if name not in EXERCISES:
        return inspect.getsource(lessons.find(name).reference)
    source = inspect.getsource(EXERCISES[name].solution)
    return re.sub(r"\(.*:\n", "(comm, x):\n", source, count=1)
