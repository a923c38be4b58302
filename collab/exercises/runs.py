"""Running the reference of an `Exercise`, or an answer to it. This part runs on the ranks."""

import inspect
import io
import pickle
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from collab.algorithms.counting import Half, own_log, with_collectives
from collab.communication import Communicator
from collab.exercises import lessons, trials, values
from collab.exercises.exercise import Exercise


class Rules(NamedTuple):
    """The part of an `Exercise` that does not give its answer away."""

    name: str
    function: str
    points: float
    ranks: tuple[int, ...]
    allowed: tuple[str, ...] | None
    backward: bool
    tolerance: float
    hint: str
    fewer_rounds: str
    fewer_bytes: str
    call: bytes  # pickled, as is all that might need torch
    parameters: tuple[str, ...]  # the arguments' names, for the verdict


class Outcome(NamedTuple):
    """What a function did on one rank, as plain data."""

    result: Any
    arguments: dict[str, Any]
    gradients: dict[str, np.ndarray]
    traffic: list[Half]


class Solved(NamedTuple):
    """One rank's part of one case."""

    arguments: bytes
    size: int  # of the arrays among them
    expected: Outcome
    rounds: float | None  # None stands for what the reference takes
    bytes: float | None


def _found(exercise: Exercise | str) -> Exercise:
    found = lessons.find(exercise) if isinstance(exercise, str) else exercise
    if not isinstance(found, Exercise):
        raise TypeError(f"an Exercise is needed, not {found!r:.60}")
    return found


def _frozen(value: Any, task: Exercise) -> bytes:
    """A pickle for the ranks that run an answer, which must not bring the reference with it."""

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            if part is task.reference:
                raise ValueError(f"{task.name}: its cases or its call would hand out the reference")
            return super().reducer_override(part)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def rules_of(world: Communicator, exercise: Exercise | str) -> Rules:
    task = _found(exercise)
    signature = inspect.signature(task.call or task.reference)
    names = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
    shared = {field: getattr(task, field) for field in Rules._fields[:-2]}
    parameters = tuple(names[2 if task.call else 1 :])
    return Rules(**shared, call=_frozen(task.call, task), parameters=parameters)


def solve(
    world: Communicator, exercise: Exercise | str, n: int, seed: int, timeout: float
) -> list[Solved] | None:
    """Make the cases on the first `n` ranks, and run the reference on each."""
    task, rules = _found(exercise), rules_of(world, exercise)._replace(allowed=None)
    if (comm := trials.first_ranks(world, n)) is None:
        return None
    solved = []
    with own_log(comm):
        for case in task.cases(comm, seed):
            arguments = case if isinstance(case, tuple) else (case,)
            frozen = _frozen(arguments, task)  # so that each run gets a copy of its own
            targets = [t(comm, *arguments) if callable(t) else t for t in (task.rounds, task.bytes)]
            expected = _outcome(comm, task.reference, rules, frozen, timeout)
            solved.append(Solved(frozen, values.nbytes(arguments), expected, *targets))
    return solved


def attempt(
    world: Communicator, answer: Any, rules: Rules, arguments: list[bytes], timeout: float
) -> Outcome | None:
    """On as many ranks as there are arguments for."""
    if (comm := trials.first_ranks(world, len(arguments))) is None:
        return None
    return _outcome(comm, answer, rules, arguments[comm.rank], timeout)


def _outcome(
    comm: Communicator, function: Any, rules: Rules, frozen: bytes, timeout: float
) -> Outcome:
    arguments, call = pickle.loads(frozen), pickle.loads(rules.call)
    names = dict(enumerate(rules.parameters))
    named = {names.get(i, f"argument {i + 1}"): value for i, value in enumerate(arguments)}
    leaves = [leaf for name in named for leaf in values.differentiable(named[name], name)]

    def step(comm: Communicator) -> Any:
        result = call(function, comm, *arguments) if call else function(comm, *arguments)
        if rules.backward:
            values.run_backward(result)
        return result

    result, events = trials.logged(comm, step, rules.allowed, timeout)
    gradients = {
        path: np.zeros(tuple(x.shape)) if x.grad is None else values.plain(x.grad)
        for path, x in leaves
    }
    return Outcome(values.plain(result), values.plain(named), gradients, with_collectives(events))
