"""A table as LaTeX or Markdown, to paste into a paper or a page. Users' labels stay text."""

import html
import math
import re
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from collab.costs import format_bytes, format_seconds

_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
_LATEX = {
    **{html.unescape(f"&{name};"): f"$\\{name}$" for name in _GREEK.split()},  # HTML's names too
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # or they would belong to the \\ before them
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "µ": r"$\mu$",
    "∞": r"$\infty$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "≈": r"$\approx$",
}
_NUMBER = re.compile(r"-?([\d∞][\d.,e%+-]*|never)( |$)|$")


class Printed(NamedTuple):
    """A table of text, before it is set in either language."""

    cells: pd.DataFrame
    headings: dict[Any, str]  # of the columns that are shown unless the user chooses
    notes: list[str]  # what its reader must know


def wording(name: Any, values: pd.Series) -> Callable[[Any], str]:
    """How the values of a column read: sizes and times in their units, and losses all alike."""
    words = re.split(r"\W|_", str(name))
    numbers = pd.to_numeric(values, errors="coerce").astype(float)
    largest = numbers[np.isfinite(numbers)].abs().max()
    smallest = numbers[np.isfinite(numbers) & (numbers != 0)].abs().min()

    def word(value: Any) -> str:
        if value is None or value is pd.NA or (isinstance(value, Real) and math.isnan(value)):
            return ""
        if isinstance(value, bool | np.bool_) or not isinstance(value, Real):
            return str(value)
        number = float(value)
        if math.isinf(number):
            return "never" if words[-1] == "target" else "∞" if number > 0 else "-∞"
        if "per" not in words and ("bytes" in words or "seconds" in words):
            return format_bytes(number) if "bytes" in words else format_seconds(number)
        if isinstance(value, Integral) or "steps" in words:
            return f"{number:,.0f}"
        if name == "lr" or not (smallest >= 1e-3 and largest < 1e6):
            return f"{number:.3g}"
        # Three digits for the largest, and at least two for the smallest.
        digits = [n - 1 - math.floor(math.log10(x)) for n, x in ((3, largest), (2, smallest))]
        return f"{number:,.{max(*digits, 0)}f}"

    return word


def as_text(table: pd.DataFrame) -> pd.DataFrame:
    columns = {name: rows.astype(object).map(wording(name, rows)) for name, rows in table.items()}
    return pd.DataFrame(columns, table.index, dtype=object)


def _lines(cells: pd.DataFrame, escape: Callable[[str], str]) -> tuple[list[list[str]], list[bool]]:
    """The heading and the rows, padded to line up; and which columns hold numbers."""
    columns, numeric = [], []
    for name, values in cells.items():
        texts = [escape(text) for text in (str(name), *values)]
        right = all(map(_NUMBER.match, values))
        width = max(3, *map(len, texts))
        columns.append([text.rjust(width) if right else text.ljust(width) for text in texts])
        numeric.append(right)
    return [list(row) for row in zip(*columns, strict=True)], numeric


def _one_line(text: str) -> str:
    return " ".join("".join(x if x.isprintable() else " " for x in text).split())


def _for_latex(text: str) -> str:
    escaped = _one_line(text).translate(str.maketrans(_LATEX))
    return re.sub("-(?=-)", "-{}", escaped)  # -- would become a dash


def _for_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|#~$&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(text))


def latex(cells: pd.DataFrame, caption: Sequence[str]) -> str:
    """A table in the style of booktabs. With no caption it is the bare `tabular`."""
    rows, numeric = _lines(cells, _for_latex)
    heading, *body = (f"{' & '.join(row)} \\\\" for row in rows)
    alignment = "".join("r" if right else "l" for right in numeric)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", heading, r"\midrule", *body]
    lines += [r"\bottomrule", r"\end{tabular}"]
    if caption:
        above = [r"\begin{table}", r"\centering", rf"\caption{{{_for_latex(' '.join(caption))}}}"]
        shrunk = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"  # if too wide
        lines = [*above, shrunk, *lines[:-1], lines[-1] + "}", r"\end{table}"]
    return "\n".join([r"% Needs \usepackage{booktabs,graphicx}", *lines, ""])


def markdown(cells: pd.DataFrame, caption: Sequence[str]) -> str:
    """A table as GitHub and Jupyter read it, with its caption beneath."""
    (heading, *body), numeric = _lines(cells, _for_markdown)
    rule = [
        "-" * (len(text) - 1) + (":" if right else "-")
        for text, right in zip(heading, numeric, strict=True)
    ]
    lines = [f"| {' | '.join(row)} |" for row in (heading, rule, *body)]
    beneath = ["", f"*{_for_markdown(' '.join(caption))}*"] if caption else []
    return "\n".join([*lines, *beneath, ""])
