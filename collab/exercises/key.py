"""An exercise's key: its cases, their right results and their targets, but not its reference."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from collab.algorithms.counting import longest_chain
from collab.exercises import runs, values
from collab.exercises.runs import Outcome, Rules, Solved

REFERENCE_SECONDS = 300.0  # its first run may import much


class Case(NamedTuple):
    """The lists have an entry for each rank."""

    number: int
    size: int
    arguments: list[bytes]
    expected: list[Outcome]
    rounds: float
    bytes: float
    communicates: bool


@dataclass(frozen=True)
class Key:
    rules: Rules
    cases: list[Case]
    device: str  # where the arguments lie

    def __repr__(self) -> str:
        return f"<Key to {self.rules.name!r}: {len(self.cases)} cases>"


def make_key(cluster: Any, exercise: Any, seed: int) -> Key:
    """Run the reference. A mistake in it or in the cases is the author's, and is raised."""
    rules = cluster.run(runs.rules_of, exercise)[0]
    cases = []
    for n in reversed(rules.ranks):
        if n > cluster.size:
            continue
        by_rank = cluster.run(runs.solve, exercise, n, seed, REFERENCE_SECONDS)[:n]
        counts = list(map(len, by_rank))
        if not min(counts) or min(counts) != max(counts):
            raise ValueError(
                f"{rules.name}: cases must yield one case or more, and as many on every rank, "
                f"but the {n} ranks have {counts}"
            )
        cases += [_case(rules, i, parts) for i, parts in enumerate(zip(*by_rank, strict=True), 1)]
    return Key(rules, cases, cluster.device)


def _case(rules: Rules, number: int, parts: tuple[Solved, ...]) -> Case:
    expected = [part.expected for part in parts]
    if thing := values.opaque_part([outcome.result for outcome in expected]):
        raise TypeError(
            f"{rules.name}: the reference returns a {thing.kind}, which cannot be compared. "
            "Return arrays, numbers or text, alone or in lists and dicts"
        )
    if rules.backward and not any(g.any() for o in expected for g in o.gradients.values()):
        raise ValueError(
            f"{rules.name}: backward=True, but no gradient reaches the arguments of case {number}. "
            "Pass a module, or tensors that require a gradient"
        )
    rounds, nbytes = longest_chain([outcome.traffic for outcome in expected])
    in_place = all(outcome.result is None for outcome in expected)
    return Case(
        number,
        max(part.size for part in parts),
        [part.arguments for part in parts],
        # Not the reference's traffic, nor what it left in its arguments: they show how it works.
        [o._replace(traffic=[], arguments=o.arguments if in_place else {}) for o in expected],
        _target([part.rounds for part in parts], rounds),
        _target([part.bytes for part in parts], nbytes),
        communicates=nbytes > 0,
    )


def _target(given: list[Any], reference: int) -> float:
    target = reference if given[0] is None else max(given)
    return target if target == math.inf else round(target)
