"""Marking one submission. Whatever it does ends with its ranks, and costs only its own marks."""

import ast
import contextlib
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from collab.algorithms.limits import TooSlow
from collab.cluster import Cluster, start
from collab.cluster.shipping import Ref
from collab.errors import ClusterLost, RankError
from collab.exercises.by_key import KeyExaminer
from collab.exercises.grading import loading, submissions
from collab.exercises.grading.submissions import Code
from collab.exercises.key import Key
from collab.exercises.verdict import Verdict

_GRACE = 5.0  # seconds past the timeout, after which the ranks are killed
_TIMEOUTS_TO_LOAD = 5


class Marks(NamedTuple):
    verdicts: list[Verdict]
    notes: list[str]  # what went wrong outside the functions


class _Lost(Exception):
    """The ranks are gone. The argument says why."""


class _Ranks:
    """A cluster whose ranks are killed if a run ignores the interrupt at its timeout."""

    def __init__(self, cluster: Cluster, pids: list[int], timeout: float) -> None:
        self.size, self.device = cluster.size, cluster.device
        self._cluster, self._timeout = cluster, timeout
        self._processes, self._killed = list(map(psutil.Process, pids)), False

    def run(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        timer = threading.Timer(self._timeout + _GRACE, self._kill)
        timer.start()
        try:
            return self._cluster.run(function, *args)
        except ClusterLost as error:
            if self._killed:
                raise _Lost(f"hangs: after {self._timeout:g} s no interrupt stopped it") from None
            cause = str(error).partition("\n")[0].removesuffix(". MPI cannot go on without it.")
            raise _Lost(f"crashes: {cause}") from None
        finally:
            timer.cancel()

    def _kill(self) -> None:
        self._killed = True
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                process.kill()


def mark(submission: Path, keys: list[Key], timeout: float) -> Marks:
    """An exercise that costs the ranks their lives leaves the next one to new ranks."""
    verdicts: list[Verdict] = []
    notes: list[str] = []
    while left := keys[len(verdicts) :]:
        with tempfile.TemporaryDirectory(prefix="collab-", ignore_cleanup_errors=True) as folder:
            try:
                sources = submissions.copy(submission, Path(folder))
            except (ValueError, OSError) as error:
                return Marks(verdicts + _failed(left, f"{error}."), notes)
            code = submissions.read(sources)
            if not code.statements:
                return Marks(
                    verdicts + [_missing(key, code.problems) for key in left], code.problems
                )
            n = max(key.rules.ranks[-1] for key in keys)
            with start(n, keys[0].device, replace=True) as cluster:
                ranks = _Ranks(
                    cluster, cluster.run(loading.prepare, Path(folder), sources), timeout
                )
                notes = code.problems + _defined_twice(code, keys)
                try:
                    _load(ranks, code, timeout, notes)
                except _Lost as lost:
                    return Marks(verdicts + _failed(left, f"{lost}."), notes)
                for key in left:
                    try:
                        verdicts.append(_judge(ranks, key, timeout, notes))
                    except _Lost as lost:
                        verdicts += _failed([key], f"It {lost}.")
                        break
    return Marks(verdicts, notes)


def _load(ranks: _Ranks, code: Code, timeout: float, notes: list[str]) -> None:
    """A statement that fails is noted, and the rest still run, as in a student's own hands."""
    limit = _TIMEOUTS_TO_LOAD * timeout + _GRACE
    deadline = time.monotonic() + limit
    for statement in code.statements:
        place = f"{statement.place}, line {statement.node.lineno}"
        if time.monotonic() > deadline:
            raise _Lost(f"After {limit:g} s, the code outside its functions was only at {place}")
        try:
            ranks.run(loading.execute, statement, timeout)
        except _Lost as lost:
            raise _Lost(f"At {place}, it {lost}") from None
        except RankError as error:
            if not _needs_a_notebook(statement.node):
                notes.append(f"{place}: {_cause(error)}")


def _needs_a_notebook(node: ast.stmt) -> bool:
    """Shell commands and the cluster fail on a rank through no fault of the student's."""
    code = ast.unparse(node)
    return any(words in code for words in ("cluster", "collab.start(", "get_ipython("))


def _cause(error: RankError) -> str:
    if error.cause is None:
        return str(error).partition("\n")[0]
    words = str(error.cause).partition("\n")[0]
    if not isinstance(error.cause, TooSlow):
        words = f"{type(error.cause).__name__}: {words}"
    return words.rstrip(": ")


def _defined_twice(code: Code, keys: list[Key]) -> list[str]:
    notes = []
    for name in dict.fromkeys(key.rules.function for key in keys):
        files = {s.file: None for s in code.statements if getattr(s.node, "name", "") == name}
        if len(files) > 1:
            notes.append(f"{name} is defined in each of {', '.join(files)}, and one was marked")
    return notes


def _judge(ranks: _Ranks, key: Key, timeout: float, notes: list[str]) -> Verdict:
    try:
        if all(ranks.run(loading.choose, key.rules.function)):
            return KeyExaminer(ranks, key, timeout).verdict(Ref(loading.NAME))
    except RankError as error:
        return _failed([key], f"It leaves the ranks unusable: {_cause(error)}.")[0]
    return _missing(key, notes)


def _missing(key: Key, problems: list[str]) -> Verdict:
    words = f"No function {key.rules.function} was found"
    if problems:
        return _failed([key], f"{words} in the code that runs. {'; '.join(problems[:3])}")[0]
    return Verdict(key.rules.name, "not attempted", f"{words}.")


def _failed(keys: list[Key], reason: str) -> list[Verdict]:
    return [Verdict(key.rules.name, "failed", reason) for key in keys]
