"""One run of a learner's function. This is the part that runs on the ranks."""

import dis
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from collab.algorithms.cases import COLLECTIVES, Case, granule
from collab.algorithms.counting import Digest, Watched, digest, own_log
from collab.algorithms.limits import time_limit
from collab.communication import Communicator
from collab.communication.arrays import Operand
from collab.communication.call.progress import progress
from collab.communication.log import Event

# Rank r contributes BASE**r, so the digits of a wrong sum say who was counted how often.
BASE = 8
MESSAGES = frozenset({"send", "recv", "sendrecv"})
_DOES_NOTHING = {"RESUME", "NOP", "LOAD_CONST", "RETURN_CONST", "RETURN_VALUE", "POP_TOP"}


class NotAllowed(Exception):
    """The function reached for a ready-made collective."""


class NotWaitedFor(Exception):
    """The function returned with async calls outstanding."""


class Outcome(NamedTuple):
    fault: str | None
    traffic: Digest


class _Counted(Watched):
    """Without the one way to communicate that leaves no trace in the log."""

    def __getattr__(self, name: str) -> Any:
        if name == "mpi":
            raise NotAllowed("comm.mpi")
        return super().__getattr__(name)


class _MessagesOnly(_Counted):
    def __getattr__(self, name: str) -> Any:
        if name in COLLECTIVES and name not in MESSAGES:
            raise NotAllowed(f"comm.{name}")
        if name.startswith("_") and not name.startswith(("__", "_split")):  # only collab asks
            raise NotAllowed("a function of collab.algorithms")
        return super().__getattr__(name)


def is_blank(world: Communicator, function: Any) -> bool:
    """Whether its body is only `...`, `pass` or a docstring."""
    if not callable(function):
        raise TypeError(f"the answer must be a function (comm, x), not {function!r:.60}")
    code = getattr(function, "__code__", None)
    return code is not None and {op.opname for op in dis.get_instructions(code)} <= _DOES_NOTHING


def logged(
    comm: Communicator,
    step: Callable[[Any], Any],
    allowed: Collection[str] | None,
    timeout: float,
) -> tuple[Any, tuple[Event, ...]]:
    """The result of `step(comm)` and its calls, which stay out of the learner's own log."""
    guard = _MessagesOnly if allowed is not None and set(allowed) <= MESSAGES else _Counted
    with own_log(comm) as log, time_limit(timeout):
        log.start()
        try:
            result = step(guard(comm))
            if progress.unclaimed:
                raise NotWaitedFor("\n".join(map(str, progress.unclaimed)))
        except Exception as error:
            progress.settle(error)  # or its async calls would finish into the learner's log
            raise
        return result, log.events


def first_ranks(world: Communicator, n: int) -> Communicator | None:
    with own_log(world):
        return world if n == world.size else world.subgroup(range(n))


def attempt(
    world: Communicator, function: Any, collective: str, n: int, length: int, timeout: float
) -> Outcome | None:
    """On the first `n` ranks. They make no call afterwards, which could pair with a stray one."""
    if (comm := first_ranks(world, n)) is None:
        return None
    case = Case(comm, collective, length * granule(collective, n))
    x = case.new_input()
    result, events = logged(comm, lambda comm: function(comm, x), MESSAGES, timeout)
    return Outcome(case.fault(result, x), digest(events))


def marked_sum(
    world: Communicator, function: Any, n: int, length: int, timeout: float
) -> list[float] | None:
    """What an allreduce makes of arrays that are full of their rank's mark."""
    if (comm := first_ranks(world, n)) is None:
        return None
    x = comm.xp.full(length, BASE**comm.rank, np.float32)
    result, _ = logged(comm, lambda comm: function(comm, x), MESSAGES, timeout)
    return Operand(x if result is None else result).array.ravel().tolist()
