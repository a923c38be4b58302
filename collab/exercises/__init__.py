"""What the lessons' exercises need: checks of a learner's answers on real ranks, and diagrams."""

from collab.exercises.answers import check_answer
from collab.exercises.catalogue import NAMES, solution
from collab.exercises.checker import check
from collab.exercises.diagrams import diagram
from collab.exercises.exercise import Exercise
from collab.exercises.key_file import load_keys

__all__ = ["NAMES", "Exercise", "check", "check_answer", "diagram", "load_keys", "solution"]
