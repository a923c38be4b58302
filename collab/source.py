"""Showing source code in a notebook, so that a lesson's text cannot drift from what it runs."""

import inspect
import linecache
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from itertools import groupby
from typing import Any

from IPython.display import display
from pygments.lexers.python import PythonLexer
from pygments.token import Token

# Each is mixed with the colour of the page's text, which darkens it on a light page and lightens
# it on a dark one. So no theme has to be detected, and no style sheet is needed.
_COLOURS = {
    Token.Keyword: "#a64ce0",
    Token.Operator.Word: "#a64ce0",
    Token.Name.Class: "#1f7fe0",
    Token.Name.Function: "#1f7fe0",
    Token.Name.Decorator: "#1f7fe0",
    Token.Literal.String: "#14955a",
    Token.Literal.Number: "#d55e00",
    Token.Comment: "#808080",
}
_FRAME = (
    "white-space: pre; overflow-x: auto; margin: 0; padding: 0.7em 1em; line-height: 1.4; "
    "background: #8881; border-left: 3px solid #8886"
)


def show_source(thing: Any, *, helpers: bool = False) -> None:
    """Display the source of a function, a class or a module: highlighted, or as text in a script.

    With `helpers`, the functions and classes of its own file that it names come first.
    """
    thing = _unwrapped(thing)
    if not (inspect.isroutine(thing) or inspect.isclass(thing) or inspect.ismodule(thing)):
        raise TypeError(
            f"show_source takes a function, a class or a module, not a {type(thing).__name__}. "
            "For an object, pass type(it). For something defined on the ranks, call it in %%px."
        )
    shown = [*(_helpers_of(thing) if helpers else ()), thing]
    display(_Listing("\n\n\n".join(map(_source_of, shown))))


@dataclass(frozen=True, repr=False)
class _Listing:
    source: str

    def __repr__(self) -> str:
        return self.source

    def _repr_html_(self) -> str:
        tokens = PythonLexer(ensurenl=False).get_tokens(self.source)
        parts = []
        for colour, run in groupby(tokens, lambda token: _colour_of(token[0])):
            text = escape("".join(words for _, words in run))
            style = f"color: color-mix(in srgb, {colour} 70%, currentColor)"
            parts.append(f'<span style="{style}">{text}</span>' if colour else text)
        return f'<pre style="{_FRAME}">{"".join(parts)}</pre>'


def _colour_of(kind: Any) -> str | None:
    return next((colour for family, colour in _COLOURS.items() if kind in family), None)


def _unwrapped(thing: Any) -> Any:
    inner: Any = thing.fget if isinstance(thing, property) else thing
    return inspect.unwrap(inner)


def _source_of(thing: Any) -> str:
    try:
        source = inspect.getsource(thing)
    except (OSError, TypeError):
        source = _class_from_a_cell(thing) if inspect.isclass(thing) else ""
    if not source.strip():
        raise ValueError(
            f"{getattr(thing, '__qualname__', thing.__name__)} has no Python source to show: "
            "it is built in, compiled or empty, or was made by exec"
        )
    return textwrap.dedent(source).rstrip()


def _helpers_of(thing: Any) -> list[Any]:
    names = dict.fromkeys(re.findall(r"\w+", _source_of(thing)))
    module = sys.modules.get(getattr(thing, "__module__", ""))
    return [
        other
        for other in (vars(module).get(name) for name in names if module)
        if inspect.isfunction(other) or inspect.isclass(other)
        if other.__module__ == thing.__module__ and inspect.unwrap(other) is not thing
    ]


def _class_from_a_cell(cls: type) -> str:
    """inspect looks for a class in its module's file, and a notebook has none."""
    if cls.__module__ != "__main__":
        return ""
    heading = re.compile(rf"\s*class {re.escape(cls.__name__)}\b")
    for lines, limit in _cells_that_may_define(cls):
        for start in reversed(range(limit)):
            if heading.match(lines[start]):
                while start and lines[start - 1].lstrip().startswith("@"):
                    start -= 1
                return "".join(inspect.getblock(lines[start:]))
    return ""


def _cells_that_may_define(cls: type) -> Iterator[tuple[list[str], int]]:
    """The lines of each cell, best guess first, and how many of them to search."""
    for member in vars(cls).values():  # a method knows its cell, even if the name is reused since
        function = _unwrapped(member)
        if inspect.isfunction(function) and function.__qualname__.startswith(cls.__qualname__):
            lines = linecache.getlines(function.__code__.co_filename)
            yield lines, min(function.__code__.co_firstlineno, len(lines))
    for entry in reversed(list(linecache.cache.values())):
        if len(entry) == 4 and entry[1] is None:  # cells are the entries with no file's date
            yield entry[2], len(entry[2])
