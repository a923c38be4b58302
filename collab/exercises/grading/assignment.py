"""From an instructor's file of exercises to their keys."""

import math
import runpy
import sys
import traceback
import warnings
from dataclasses import replace
from pathlib import Path

import cloudpickle

from collab.cluster import start
from collab.exercises.by_key import KeyExaminer
from collab.exercises.exercise import Exercise
from collab.exercises.key import REFERENCE_SECONDS, Key, make_key


def read_exercises(path: Path) -> list[Exercise]:
    """Those that the file's variables hold, alone or in lists.

    Code from the file and its neighbours is later pickled whole, so no rank has to import them.
    """
    folder, known = path.resolve().parent, set(sys.modules)
    path.stat()
    sys.path.append(str(folder))
    try:
        variables = runpy.run_path(str(path), run_name="assignment")
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        where = "".join(f", line {f.lineno}" for f in frames[::-1] if f.filename == str(path))
        raise ValueError(f"{path}{where}: {type(error).__name__}: {error}") from None
    finally:
        sys.path.remove(str(folder))
    for name in sys.modules.keys() - known:
        file = getattr(sys.modules[name], "__file__", None) or ""
        if file.startswith(str(folder / name.partition(".")[0])):
            cloudpickle.register_pickle_by_value(sys.modules[name])

    found: dict[str, Exercise] = {}
    for value in variables.values():
        for thing in value if isinstance(value, list | tuple) else [value]:
            if isinstance(thing, Exercise) and found.setdefault(thing.name, thing) is not thing:
                raise ValueError(f"{path} has two exercises called {thing.name!r}")
    if not found:
        raise ValueError(f"{path} has no variable that holds a collab.exercises.Exercise")
    return list(found.values())


def make_keys(path: Path, seed: int, device: str) -> list[Key]:
    """The ranks that have seen the references end here, before any submission is run."""
    exercises = read_exercises(path)
    with start(max(max(exercise.ranks) for exercise in exercises), device, replace=True) as cluster:
        keys = [make_key(cluster, exercise, seed) for exercise in exercises]
        for exercise, key in zip(exercises, keys, strict=True):
            # Otherwise a whole class could fail for the instructor's mistake.
            free = [case._replace(rounds=math.inf, bytes=math.inf) for case in key.cases]
            lenient = replace(key, rules=key.rules._replace(allowed=None), cases=free)
            again = KeyExaminer(cluster, lenient, REFERENCE_SECONDS).verdict(exercise.reference)
            if not again:
                raise ValueError(
                    f"{exercise.name}: the reference does not repeat its own results, so no answer "
                    f"could. {again.summary} Draw random numbers in cases, or seed them"
                )
            own = KeyExaminer(cluster, key, REFERENCE_SECONDS).verdict(exercise.reference)
            if not own:
                words = f"{exercise.name}: the reference itself would not pass. {own.summary}"
                warnings.warn(words, stacklevel=2)
    return keys
