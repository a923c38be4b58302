"""Which variables a lesson's cells hand to one another, in the notebook and on the ranks."""

import dis
import re
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from IPython.core.inputtransformer2 import TransformerManager

_FETCHED = re.compile(r'cluster\.(?:pull|ref)\("(\w+)"\)')
_PUSHED = re.compile(r"cluster\.push\((.*)\)")


class Variable(NamedTuple):
    name: str
    on_ranks: bool


class Use(NamedTuple):
    """`needs` are those whose value may come from another cell. `sets` leaves imports out."""

    needs: set[Variable]
    sets: set[Variable]
    imports: set[Variable]


def use_of(source: str) -> Use:
    on_ranks = source.startswith("%%px")
    python = source.partition("\n")[2] if on_ranks else TransformerManager().transform_cell(source)
    use, previous = Use(set(), set(), set()), ""
    for operation, name in _operations(compile(python, "<cell>", "exec")):
        variable = Variable(name, on_ranks)
        is_own = variable in use.sets or variable in use.imports
        if operation == "LOAD_LATER" or (operation in ("LOAD_NAME", "DELETE_NAME") and not is_own):
            use.needs.add(variable)
        if operation in ("STORE_NAME", "DELETE_NAME"):
            (use.imports if previous.startswith("IMPORT") else use.sets).add(variable)
        previous = operation
    use.needs.update(Variable(name, True) for name in _FETCHED.findall(source))
    pushed = re.findall(r"(\w+)=", " ".join(_PUSHED.findall(source)))
    use.sets.update(Variable(name, True) for name in pushed)
    return use


def _operations(code: CodeType) -> Iterator[tuple[str, str]]:
    """The cell's own instructions, in order, and the globals that the code inside it reads.

    A comprehension or a lambda reads them at once, and a function whenever it is called.
    """
    for instruction in dis.get_instructions(code):
        if isinstance(inner := instruction.argval, CodeType):
            when = "LOAD_NAME" if inner.co_name.startswith("<") else "LOAD_LATER"
            loads = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_LATER")
            yield from ((when, name) for what, name in _operations(inner) if what in loads)
        else:
            yield instruction.opname, str(inner)


def overwritten(sources: list[str]) -> list[str]:
    """The names that one cell relies on and several set. Rerun later, that cell would go wrong."""
    uses = [use_of(source) for source in sources]
    needed = set().union(*(use.needs for use in uses))
    return sorted(each.name for each in needed if sum(each in use.sets for use in uses) > 1)
