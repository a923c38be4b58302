"""What every check of code does: try it on the ranks until something is wrong, and say what."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from collab.errors import ClusterLost, RankError
from collab.exercises import hints, trials
from collab.exercises.verdict import Costs, Verdict

UNWRITTEN = "Write the function, and run both cells again."


class Failure(Exception):
    """Its arguments are a verdict's summary, hint and details."""


def require_arguments(cluster: Any, timeout: float) -> None:
    if not hasattr(cluster, "ref"):
        raise TypeError(f"the first argument is the cluster from collab.start(), not {cluster!r}")
    if cluster.size < 2:
        raise ValueError("an exercise needs two ranks or more: collab.start(4, replace=True)")
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a number of seconds above zero, not {timeout!r}")


def on_the_ranks(cluster: Any, answer: Any) -> Any:
    """The function, or a handle to the one so named. NotImplementedError if it is unwritten."""
    try:
        function = cluster.ref(answer) if isinstance(answer, str) else answer
        blank = answer is None or answer is ... or all(cluster.run(trials.is_blank, function))
    except RankError as error:
        if isinstance(error.cause, NameError) and isinstance(answer, str):
            words = f"The ranks have no {answer}: run the %%px cell that defines it."
            raise NotImplementedError(words) from None
        raise (error.cause if isinstance(error.cause, TypeError) else error) from None
    if blank:
        raise NotImplementedError(UNWRITTEN)
    return function


class Examiner(ABC):
    """Results come first: the costs are held to their targets once every case is right."""

    fewer_rounds: str
    fewer_bytes: str
    only_messages = True
    caveat = ""  # added to a pass

    def __init__(self, cluster: Any, name: str, timeout: float) -> None:
        self.cluster, self.name, self.timeout = cluster, name, timeout
        self.costs: list[Costs] = []

    @abstractmethod
    def try_cases(self, answer: Any) -> None:
        """Raise `Failure` at the first that is wrong, and note the others' `costs`."""

    def verdict(self, answer: Any) -> Verdict:
        try:
            self.try_cases(on_the_ranks(self.cluster, answer))
            for costs in self.costs:
                self._hold_to_target(costs)
        except NotImplementedError as missing:
            return Verdict(self.name, "not attempted", str(missing))
        except Failure as failure:
            summary, hint, details = failure.args
            return Verdict(self.name, "failed", summary, hint, details, tuple(sorted(self.costs)))
        summary = f"The results are right, and so are the rounds and bytes. {self.caveat}".strip()
        return Verdict(self.name, "passed", summary, costs=tuple(sorted(self.costs)))

    def run(self, where: str, trial: Callable[..., Any], *args: Any, aside: str = "") -> list[Any]:
        """One trial's outcomes. `where` names it in a failure, and `aside` goes before the hint."""
        try:
            return self.cluster.run(trial, *args, self.timeout)
        except ClusterLost:
            raise
        except RankError as error:
            if isinstance(error.cause, NotImplementedError):
                raise NotImplementedError(UNWRITTEN) from None
            what, hint = hints.for_error(error, self.only_messages)
            if isinstance(error.cause, trials.NotAllowed):
                raise Failure(f"It {what}: {error.cause}.", self.hint_for_ban(), "") from None
            details = hints.learners_part(error)
            raise Failure(f"{where}, it {what}.", aside + hint, details) from None

    def hint_for_ban(self) -> str:
        return hints.ONLY_MESSAGES

    def _hold_to_target(self, costs: Costs) -> None:
        start = f"The results are right, but on {costs.ranks} ranks"
        if costs.rounds > costs.target_rounds:
            summary = f"{start} it takes {costs.rounds} rounds, and {costs.target_rounds} will do."
            raise Failure(summary, self.fewer_rounds, "")
        if costs.bytes > costs.target_bytes:
            summary = (
                f"{start} its critical path carries {costs.bytes:,} bytes, and "
                f"{costs.target_bytes:,} will do."
            )
            raise Failure(summary, self.fewer_bytes, "")
