"""Trying a learner's function on several rank counts and lengths, until something is wrong."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from collab.algorithms.cases import granule
from collab.algorithms.counting import from_digests
from collab.costs import cost
from collab.errors import ClusterLost, RankError
from collab.exercises import hints, trials
from collab.exercises.catalogue import Exercise, find
from collab.exercises.verdict import Costs, Verdict

_MOST_RANKS = 8
_FEWEST_TO_TELL_APART = 4
_PIECE = 6


class _Failure(Exception):
    """Its arguments are a verdict's summary, hint and details."""


def check(cluster: Any, exercise: str, answer: Any, *, timeout: float = 20.0) -> Verdict:
    """Run `answer(comm, x)` on the ranks, and judge its result, its rounds and its bytes.

    `answer` is a function, or the name of one that a `%%px` cell defined. A wrong or missing
    answer raises nothing: the verdict says what happened, and is true only for a pass.
    """
    if not hasattr(cluster, "ref"):
        raise TypeError(f"the first argument is the cluster from collab.start(), not {cluster!r}")
    task = find(exercise)
    if cluster.size < 2:
        raise ValueError("an exercise needs two ranks or more: collab.start(4, replace=True)")
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a number of seconds above zero, not {timeout!r}")
    examiner = _Examiner(cluster, task, timeout)
    try:
        examiner.examine(answer)
    except NotImplementedError as missing:
        return Verdict(exercise, "not attempted", str(missing))
    except _Failure as failure:
        summary, hint, details = failure.args
        return Verdict(exercise, "failed", summary, hint, details, tuple(sorted(examiner.costs)))
    summary = "The results are right, and so are the rounds and bytes."
    if cluster.size < _FEWEST_TO_TELL_APART:
        summary += f" On {cluster.size} ranks many algorithms cost the same: try it on four."
    return Verdict(exercise, "passed", summary, costs=tuple(sorted(examiner.costs)))


class _Examiner:
    def __init__(self, cluster: Any, task: Exercise, timeout: float) -> None:
        self._cluster, self._task, self._timeout = cluster, task, timeout
        self._answer: Any = None
        self.costs: list[Costs] = []

    def examine(self, answer: Any) -> None:
        try:
            self._answer = self._cluster.ref(answer) if isinstance(answer, str) else answer
            blank = answer is None or all(self._cluster.run(trials.is_blank, self._answer))
        except RankError as error:
            if isinstance(error.cause, NameError) and isinstance(answer, str):
                words = f"The ranks have no {answer}: run the %%px cell that defines it."
                raise NotImplementedError(words) from None
            raise (error.cause if isinstance(error.cause, TypeError) else error) from None
        if blank:
            raise NotImplementedError("Write the function, and run both cells again.")

        for n in self._rank_counts():
            self._try(n, _PIECE * n, is_even=True)
        for n in self._rank_counts():
            for length in (_PIECE * n + 1, 1):
                self._try(n, length, is_even=False)
        for costs in self.costs:
            self._hold_to_target(costs)

    def _rank_counts(self) -> Iterator[int]:
        """The most first: there, a call that goes round `comm` to all ranks cannot hang."""
        for n in range(min(self._cluster.size, _MOST_RANKS), 1, -1):
            if n.bit_count() == 1 or not self._task.powers_of_two_only:
                yield n

    def _try(self, n: int, length: int, is_even: bool) -> None:
        collective = self._task.collective
        where = f"On {n} ranks with {length} element{'s' * (length > 1)}"
        uneven = "" if is_even or collective != "allreduce" else f"{hints.UNEVEN} "
        try:
            outcomes = self._cluster.run(
                trials.attempt, self._answer, collective, n, length, self._timeout
            )[:n]
        except ClusterLost:
            raise
        except RankError as error:
            if isinstance(error.cause, NotImplementedError):
                raise NotImplementedError("Write the function, and run both cells again.") from None
            what, hint = hints.for_error(error)
            if isinstance(error.cause, trials.NotAllowed):
                raise _Failure(f"It {what}: {error.cause}.", hint, "") from None
            details = hints.learners_part(error)
            raise _Failure(f"{where}, it {what}.", uneven + hint, details) from None

        counted = from_digests([outcome.traffic for outcome in outcomes])
        if counted.library_calls:
            used = ", ".join(counted.library_calls)
            raise _Failure(f"It uses a ready-made collective: {used}.", hints.ONLY_MESSAGES, "")
        for rank, outcome in enumerate(outcomes):
            if outcome.fault:
                hint = uneven + self._hint_for_wrong_result(n, length, counted.rounds)
                raise _Failure(f"{where}, rank {rank} is wrong: {outcome.fault}.", hint, "")
        if not counted.rounds:
            raise _Failure("Its data went by some way other than comm.", hints.ONLY_MESSAGES, "")
        if is_even:
            size = length * granule(collective, n)
            target = cost(collective, self._task.algorithm, size, n)
            self.costs.append(
                Costs(n, size, counted.rounds, target.rounds, counted.bytes, round(target.bytes))
            )

    def _hint_for_wrong_result(self, n: int, length: int, rounds: int) -> str:
        general = hints.WRONG[self._task.collective]
        if not rounds:
            return f"It sends no message. {general}"
        if self._task.collective == "allreduce":
            with suppress(RankError):
                sums = self._cluster.run(trials.marked_sum, self._answer, n, length, self._timeout)
                if all(len(values) == length for values in sums[:n]):
                    return hints.for_marked_sum(sums[:n]) or general
        return general

    def _hold_to_target(self, costs: Costs) -> None:
        start = f"The results are right, but on {costs.ranks} ranks"
        if costs.rounds > costs.target_rounds:
            summary = f"{start} it takes {costs.rounds} rounds, and {costs.target_rounds} will do."
            raise _Failure(summary, self._task.fewer_rounds, "")
        if costs.bytes > costs.target_bytes:
            summary = (
                f"{start} its critical path carries {costs.bytes:,} bytes, and "
                f"{costs.target_bytes:,} will do."
            )
            raise _Failure(summary, self._task.fewer_bytes, "")
