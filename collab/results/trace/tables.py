"""A DataFrame that shows its finding above it and its caveats beneath."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from html import escape
from typing import Any

import pandas as pd

from collab.costs import format_bytes

_MAX_ROWS = 60


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def distinct_bytes(sizes: Iterable[float]) -> Callable[[float], str]:
    """Words sizes as usual, but in full where two of these would be rounded alike."""
    uses = Counter(map(format_bytes, set(sizes)))
    return lambda size: f"{size:,.0f} B" if uses[format_bytes(size)] > 1 else format_bytes(size)


class Table(pd.DataFrame):
    """`finding` and `notes` are the words. Whatever is derived from it is a plain DataFrame."""

    _metadata = ["finding", "notes", "_wording"]  # noqa: RUF012  # pandas' own protocol
    finding: str
    notes: list[str]
    _wording: Mapping[Any, Callable[[Any], str]]

    @classmethod
    def of(
        cls,
        rows: pd.DataFrame,
        finding: str,
        notes: Iterable[str],
        wording: Mapping[Any, Callable[[Any], str]] | None = None,
    ) -> "Table":
        """`wording` says how to show a column, such as bytes in KiB; its values stay numbers."""
        table: Any = cls(rows)
        table.finding, table.notes, table._wording = finding, list(notes), wording or {}
        return table

    def _options(self) -> dict[str, Any]:
        return {
            "index": any(self.index.names),
            "formatters": {name: way for name, way in self._wording.items() if name in self},
            "float_format": _figure,
            "na_rep": "",
            "max_rows": _MAX_ROWS,
            "show_dimensions": "truncate",
        }

    def __repr__(self) -> str:
        rows = "" if self.empty else self.to_string(**self._options())
        above, beneath = (textwrap.fill(text, 100) for text in (self.finding, " ".join(self.notes)))
        return "\n".join(filter(None, [above, rows, beneath]))

    def _repr_html_(self) -> str:
        rows = "" if self.empty else self.to_html(border=0, **self._options())
        # These classes stop MathJax from reading "$" in a label as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(self.finding)}</b></p>'
            f"{rows}<p><small>{escape(' '.join(self.notes))}</small></p></div>"
        )
