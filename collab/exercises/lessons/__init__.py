"""The exercises of the later lessons: a file for each lesson, with an `Exercise` for each."""

import importlib
import re
from pathlib import Path

from collab.exercises.exercise import Exercise


def modules() -> dict[str, str]:
    """Each exercise's module. Read from the source, as importing them would load torch."""
    return {
        name: f"{__name__}.{path.stem}"
        for path in sorted(Path(__file__).parent.glob("[!_]*.py"))
        for name in re.findall(r'\bExercise\(\s*(?:name=)?"(.+?)"', path.read_text("utf-8"))
    }


def find(name: str) -> Exercise:
    things = vars(importlib.import_module(modules()[name])).values()
    return next(thing for thing in things if isinstance(thing, Exercise) and thing.name == name)
