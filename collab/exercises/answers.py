"""Judging an answer to an exercise of lessons 1 to 3."""

from typing import Any

from collab.algorithms.limits import TooSlow
from collab.errors import ClusterLost, CollectiveError, RankError
from collab.exercises import hints, programs
from collab.exercises.examiner import UNWRITTEN, on_the_ranks, require_arguments
from collab.exercises.programs import PROGRAMS
from collab.exercises.questions import QUESTIONS
from collab.exercises.verdict import Verdict


def check_answer(cluster: Any, exercise: str, answer: Any, *, timeout: float = 20.0) -> Verdict:
    """Judge a number, a choice, or code: a function, or the name that a `%%px` cell gave one.

    As with `check`, a wrong answer raises nothing, and `...` counts as not attempted.
    """
    require_arguments(cluster, timeout)
    names = [*QUESTIONS, *PROGRAMS]
    if not isinstance(exercise, str) or exercise not in names:
        raise ValueError(f"there is no exercise {exercise!r}; there are {', '.join(names)}")
    if exercise in PROGRAMS:
        return _check_program(cluster, exercise, answer, timeout)
    question = QUESTIONS[exercise]
    if answer is ... or answer is None:
        return Verdict(exercise, "not attempted", f"The answer is {question.form}.")
    if question.is_right(answer):
        return Verdict(exercise, "passed", question.why)
    return Verdict(exercise, "failed", f"It is not {answer!r:.60}.", question.hint_for(answer))


def _check_program(cluster: Any, exercise: str, answer: Any, timeout: float) -> Verdict:
    try:
        function = on_the_ranks(cluster, answer)
    except NotImplementedError as missing:
        return Verdict(exercise, "not attempted", str(missing))
    try:
        faults = cluster.run(programs.attempt, exercise, function, timeout)
    except ClusterLost:
        raise
    except RankError as error:
        if isinstance(error.cause, NotImplementedError):
            return Verdict(exercise, "not attempted", UNWRITTEN)
        what, hint = "raises an error", "The traceback shows the line."
        if isinstance(error.cause, TooSlow):
            what, hint = hints.for_error(error)
        elif isinstance(error.cause, CollectiveError):
            what, hint = hints.OUT_OF_STEP
        return Verdict(exercise, "failed", f"It {what}.", hint, hints.learners_part(error))
    if fault := next(filter(None, faults), None):
        return Verdict(exercise, "failed", *fault)
    return Verdict(exercise, "passed", PROGRAMS[exercise].praise)
