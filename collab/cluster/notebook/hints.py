"""Hints for slips that fail in the notebook itself, before any rank has been asked."""

import re
import sys
from typing import Any

from IPython.core.error import UsageError
from IPython.core.getipython import get_ipython

_MISSING_MAGIC = re.compile(r"`%{1,2}(px|pxresult|pxconfig|autopx)` not found")


def on_engine() -> bool:
    return hasattr(getattr(get_ipython(), "kernel", None), "engine_id")


def install() -> None:
    if (shell := get_ipython()) is not None and not on_engine():
        shell.events.register("post_run_cell", _after_cell)


def _after_cell(result: Any) -> None:
    if result is not None and result.error_in_exec is not None:
        for hint in _hints(result.error_in_exec):
            print(hint, file=sys.stderr, flush=True)


def _hints(error: BaseException) -> list[str]:
    shell: Any = get_ipython()
    hints = []
    if isinstance(error, NameError) and error.name == "comm":
        hints.append("`comm` exists only on the ranks: begin the cell with a line of just %%px.")
    elif not (isinstance(error, UsageError) and _MISSING_MAGIC.search(str(error))):
        return []
    elif "Line magic function `%%px`" in str(error):
        hints.append("%%px must be the very first line of its cell: move what is above it below.")
    if shell.find_cell_magic("px") is None:
        hints.append("There are no ranks yet: first run `cluster = collab.start(4)`.")
    return hints
