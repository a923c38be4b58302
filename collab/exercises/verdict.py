"""The outcome of a check, which shows itself in a notebook or a terminal."""

from dataclasses import dataclass
from html import escape
from typing import Literal, NamedTuple

from collab.communication.checks.wording import table

_LOOKS = {
    "passed": ("✓", "#009e73"),
    "failed": ("✗", "#d55e00"),
    "not attempted": ("○", "#888888"),
}
_HEADINGS = ("ranks", "size (bytes)", "rounds", "target", "bytes", "target")


class Costs(NamedTuple):
    """What one run took, beside its targets. Bytes are those on the critical path."""

    ranks: int
    size: int
    rounds: int
    target_rounds: float
    bytes: int
    target_bytes: float


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if the exercise was passed."""

    exercise: str
    status: Literal["passed", "failed", "not attempted"]
    summary: str
    hint: str = ""
    details: str = ""
    costs: tuple[Costs, ...] = ()

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    def __bool__(self) -> bool:
        return self.passed

    def _title(self) -> str:
        return f"{_LOOKS[self.status][0]} {self.exercise}: {self.status}."

    def __repr__(self) -> str:
        parts = [f"{self._title()} {self.summary}", self.hint and f"Hint: {self.hint}"]
        parts += [table([_HEADINGS, *self.costs]) if self.costs else "", self.details]
        return "\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        parts = [f"<p><b>{escape(self._title())}</b> {escape(self.summary)}</p>"]
        if self.hint:
            parts.append(f"<p><b>Hint:</b> {escape(self.hint)}</p>")
        if self.costs:
            rows = ["".join(f"<th>{heading}</th>" for heading in _HEADINGS)]
            rows += ["".join(f"<td>{value:,}</td>" for value in row) for row in self.costs]
            cells = "".join(f"<tr>{row}</tr>" for row in rows)
            parts.append(f'<table style="margin-left: 0">{cells}</table>')
        if self.details:
            parts.append(f"<pre>{escape(self.details)}</pre>")
        style = f"border-left: 4px solid {_LOOKS[self.status][1]}; padding: 0.2em 1em"
        return f'<div style="{style}">{"".join(parts)}</div>'
