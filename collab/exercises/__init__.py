"""Checks of a learner's own collective on real ranks: its answer, its rounds and its bytes."""

from collab.exercises.catalogue import NAMES, solution
from collab.exercises.checker import check

__all__ = ["NAMES", "check", "solution"]
