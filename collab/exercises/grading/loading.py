"""Running a submission's statements, to get at its functions. This part runs on the ranks."""

import __future__

import ast
import builtins
import linecache
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from collab.algorithms.limits import time_limit
from collab.cluster import shipping
from collab.communication import Communicator
from collab.exercises.grading.submissions import Statement

NAME = "submission"
# The variables of ordinary cells, and those of %%px cells, which fall back on the former: that
# stands in for `cluster.push`.
_notebook = ModuleType(NAME)
_px = ModuleType(NAME)
_flags: dict[str, int] = {}


def _no_magics() -> NoReturn:
    raise RuntimeError("magics and shell commands are not run")


def prepare(world: Communicator, folder: Path, sources: list[Path]) -> int:
    """Move into the submission's folder, and return this rank's process id."""
    os.chdir(folder)
    sys.path += {str(source.parent): None for source in sources}
    os.environ["MPLBACKEND"] = "agg"
    sys.stdout = sys.stderr = Path(os.devnull).open("w", encoding="utf-8")  # noqa: SIM115
    vars(_notebook).update(vars(builtins), exit=sys.exit, quit=sys.exit, get_ipython=_no_magics)
    vars(_notebook).update(__name__=NAME, __spec__=None)
    vars(_px).update(comm=world, __builtins__=vars(_notebook))
    sys.modules[NAME] = _px
    return os.getpid()


def execute(world: Communicator, statement: Statement, timeout: float) -> None:
    lines = statement.source.splitlines(keepends=True)
    linecache.cache[statement.place] = (len(statement.source), None, lines, statement.place)
    module, flags = ast.Module([statement.node], []), _flags.get(statement.file, 0)
    code = compile(module, statement.place, "exec", flags)
    _flags[statement.file] = code.co_flags & __future__.annotations.compiler_flag
    _notebook.__file__ = statement.file
    with time_limit(timeout):
        exec(code, vars(_px if statement.in_px else _notebook))


def choose(world: Communicator, name: str) -> bool:
    """Make the function so named the rank's variable `NAME`. Returns whether there is one."""
    found = getattr(_px, name, getattr(_notebook, name, None))
    shipping.namespace()[NAME] = found
    return callable(found) and found is not getattr(builtins, name, None)
