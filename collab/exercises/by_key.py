"""Judging an answer to an `Exercise` by its key. The right results never go to the ranks."""

from collections.abc import Iterator
from typing import Any

from collab.algorithms.counting import longest_chain
from collab.exercises import hints, runs
from collab.exercises.examiner import Examiner, Failure
from collab.exercises.key import Case, Key
from collab.exercises.runs import Outcome
from collab.exercises.trials import MESSAGES
from collab.exercises.values import difference
from collab.exercises.verdict import Costs


class KeyExaminer(Examiner):
    def __init__(self, cluster: Any, key: Key, timeout: float) -> None:
        self.rules = rules = key.rules
        super().__init__(cluster, rules.name, timeout)
        self.fewer_rounds, self.fewer_bytes = rules.fewer_rounds, rules.fewer_bytes
        self.only_messages = rules.allowed is not None and set(rules.allowed) <= MESSAGES
        self.cases = [case for case in key.cases if len(case.arguments) <= cluster.size]
        remedy = f"collab.start({rules.ranks[-1]}, replace=True)"
        if not self.cases:
            raise ValueError(f"{rules.name} needs {rules.ranks[0]} ranks or more: {remedy}")
        if key.device != cluster.device:
            raise ValueError(
                f"the key to {rules.name} is for ranks on {key.device}: "
                f"collab.start({rules.ranks[-1]}, {key.device!r}, replace=True)"
            )
        if rules.ranks[-1] > cluster.size:
            self.caveat = f"It is also meant for more ranks than these: try it after {remedy}."

    def try_cases(self, answer: Any) -> None:
        for case in self.cases:
            n = len(case.arguments)
            where = f"On {n} ranks in case {case.number}"
            outcomes = self.run(where, runs.attempt, answer, self.rules, case.arguments)[:n]
            self._require_allowed(outcomes)
            for rank, found, expected, path in _comparisons(case, outcomes):
                if fault := difference(found, expected, self.rules.tolerance, path):
                    raise Failure(f"{where}, rank {rank} is wrong: {fault}.", self.rules.hint, "")
            rounds, nbytes = longest_chain([outcome.traffic for outcome in outcomes])
            self.costs.append(Costs(n, case.size, rounds, case.rounds, nbytes, case.bytes))
        needs_data = all(case.communicates and case.bytes for case in self.cases)
        if needs_data and not any(costs.bytes for costs in self.costs):
            raise Failure("Its data went by some way other than comm.", self.hint_for_ban(), "")

    def _require_allowed(self, outcomes: list[Outcome]) -> None:
        """The log has the calls that went round `comm` too, as those of `collab.world()` do."""
        if self.rules.allowed is not None:
            used = {half.op for outcome in outcomes for half in outcome.traffic if half.bytes}
            if banned := ", ".join(sorted(used - MESSAGES - set(self.rules.allowed))):
                raise Failure(
                    f"It uses a ready-made collective: {banned}.", self.hint_for_ban(), ""
                )

    def hint_for_ban(self) -> str:
        if self.only_messages:
            return hints.ONLY_MESSAGES
        if self.rules.allowed is None:
            return "Use only the calls of the comm that your function is given."
        return f"Build it from {', '.join(self.rules.allowed)} and messages alone."


def _comparisons(case: Case, outcomes: list[Outcome]) -> Iterator[tuple[int, Any, Any, str]]:
    """Every rank's result comes first, since a wrong one spoils all ranks' gradients."""
    pairs = list(enumerate(zip(outcomes, case.expected, strict=True)))
    for rank, (found, expected) in pairs:
        for name, value in expected.arguments.items():
            yield rank, found.arguments[name], value, f"afterwards, {name}"
        if expected.result is not None:
            yield rank, found.result, expected.result, "the result"
    for rank, (found, expected) in pairs:
        for path, gradient in expected.gradients.items():
            yield rank, found.gradients[path], gradient, f"the gradient of {path}"
