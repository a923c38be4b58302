"""Judging a collective that is built from messages, on several rank counts and lengths."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from collab.algorithms.cases import granule
from collab.algorithms.counting import from_digests
from collab.costs import cost
from collab.errors import RankError
from collab.exercises import hints, trials
from collab.exercises.catalogue import EXERCISES
from collab.exercises.examiner import Examiner, Failure
from collab.exercises.verdict import Costs

_MOST_RANKS = 8
_FEWEST_TO_TELL_APART = 4
_PIECE = 6


class FormulaExaminer(Examiner):
    def __init__(self, cluster: Any, name: str, timeout: float) -> None:
        super().__init__(cluster, name, timeout)
        self.task = task = EXERCISES[name]
        self.fewer_rounds, self.fewer_bytes = task.fewer_rounds, task.fewer_bytes
        if cluster.size < _FEWEST_TO_TELL_APART:
            self.caveat = f"On {cluster.size} ranks many algorithms cost the same: try it on four."

    def try_cases(self, answer: Any) -> None:
        for n in self._rank_counts():
            self._try(answer, n, _PIECE * n, is_even=True)
        for n in self._rank_counts():
            for length in (_PIECE * n + 1, 1):
                self._try(answer, n, length, is_even=False)

    def _rank_counts(self) -> Iterator[int]:
        """The most first: there, a call that goes round `comm` to all ranks cannot hang."""
        for n in range(min(self.cluster.size, _MOST_RANKS), 1, -1):
            if n.bit_count() == 1 or not self.task.powers_of_two_only:
                yield n

    def _try(self, answer: Any, n: int, length: int, is_even: bool) -> None:
        collective = self.task.collective
        where = f"On {n} ranks with {length} element{'s' * (length > 1)}"
        uneven = "" if is_even or collective != "allreduce" else f"{hints.UNEVEN} "
        outcomes = self.run(where, trials.attempt, answer, collective, n, length, aside=uneven)[:n]
        counted = from_digests([outcome.traffic for outcome in outcomes])
        if counted.library_calls:
            used = ", ".join(counted.library_calls)
            raise Failure(f"It uses a ready-made collective: {used}.", hints.ONLY_MESSAGES, "")
        for rank, outcome in enumerate(outcomes):
            if outcome.fault:
                hint = uneven + self._hint_for_wrong_result(answer, n, length, counted.rounds)
                raise Failure(f"{where}, rank {rank} is wrong: {outcome.fault}.", hint, "")
        if not counted.rounds:
            raise Failure("Its data went by some way other than comm.", hints.ONLY_MESSAGES, "")
        if is_even:
            size = length * granule(collective, n)
            target = cost(collective, self.task.algorithm, size, n)
            self.costs.append(
                Costs(n, size, counted.rounds, target.rounds, counted.bytes, round(target.bytes))
            )

    def _hint_for_wrong_result(self, answer: Any, n: int, length: int, rounds: int) -> str:
        general = hints.WRONG[self.task.collective]
        if not rounds:
            return f"It sends no message. {general}"
        if self.task.collective == "allreduce":
            with suppress(RankError):
                sums = self.cluster.run(trials.marked_sum, answer, n, length, self.timeout)
                if all(len(values) == length for values in sums[:n]):
                    return hints.for_marked_sum(sums[:n]) or general
        return general
