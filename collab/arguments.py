"""Checks of arguments that several packages make."""

import difflib
import math
import operator
from collections.abc import Collection, Iterable
from numbers import Real
from typing import Any


def integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def require_count(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    is_whole = hasattr(type(value), "__index__") and not isinstance(value, bool)
    if not is_whole or value < least or (most is not None and value > most):
        span = f"from {least} up" if most is None else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be a whole number {span}, not {value!r}")
    return integer(name, value)


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def as_list(value: Any) -> list[Any]:
    """For an argument that takes one value or several."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def require_name(kind: str, name: str, names: Collection[str]) -> None:
    if name not in names:
        close = difflib.get_close_matches(name.lower(), names, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"there is no {kind} {name!r}; there are {', '.join(names)}.{hint}")


def require_amount(name: str, value: object, *, zero: bool = False, most: float = math.inf) -> None:
    """Refuse what is not a finite number above zero, or from zero up."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (math.isfinite(number) and 0 <= number <= most and (zero or number > 0)):
        span = "from zero up" if zero else "above zero"
        limit = f" and at most {most:g}" if most < math.inf else ""
        raise ValueError(f"{name} must be a finite number {span}{limit}, not {value!r}")
