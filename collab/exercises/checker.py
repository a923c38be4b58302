"""Checking a learner's function against an exercise of any kind."""

from typing import Any

from collab.cluster.shipping import Ref
from collab.exercises.by_formula import FormulaExaminer
from collab.exercises.by_key import KeyExaminer
from collab.exercises.catalogue import EXERCISES, require_known
from collab.exercises.examiner import require_arguments
from collab.exercises.exercise import Exercise
from collab.exercises.key import Key, make_key
from collab.exercises.verdict import Verdict


def check(
    cluster: Any, exercise: str | Exercise | Key | Ref, answer: Any, *, timeout: float = 20.0
) -> Verdict:
    """Run `answer(comm, ...)` on the ranks, and judge its result, its rounds and its bytes.

    `exercise` is the name of one of collab's, an `Exercise`, or the key to one.
    `answer` is a function, or the name of one that a `%%px` cell defined. A wrong or missing
    answer raises nothing: the verdict says what happened, and is true only for a pass.
    """
    require_arguments(cluster, timeout)
    if isinstance(exercise, str) and exercise in EXERCISES:
        return FormulaExaminer(cluster, exercise, timeout).verdict(answer)
    if not isinstance(exercise, Exercise | Key | Ref):
        require_known(exercise)
    key = exercise if isinstance(exercise, Key) else make_key(cluster, exercise, seed=0)
    return KeyExaminer(cluster, key, timeout).verdict(answer)
