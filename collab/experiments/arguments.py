"""Checks of the arguments that the training experiments share."""

import difflib
import math
from collections.abc import Collection, Iterable
from numbers import Real
from typing import Any


def require_name(kind: str, name: str, names: Collection[str]) -> None:
    if name not in names:
        close = difflib.get_close_matches(name.lower(), names, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"there is no {kind} {name!r}; there are {', '.join(names)}.{hint}")


def require_rate(rate: Any) -> None:
    if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 < float(rate) < math.inf:
        raise ValueError(f"a learning rate must be a number above zero, not {rate!r}")


def distinct(name: str, values: Any, example: str) -> list[Any]:
    """`values` as a list with something in it, and nothing twice."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, such as {example}, not {values!r}")
    listed = list(values)
    if not listed:
        raise ValueError(f"{name} is empty: give at least one, as in {example}")
    for index, value in enumerate(listed):
        if value in listed[:index]:
            raise ValueError(f"{name} has {value!r} twice")
    return listed


def require_cluster(cluster: Any) -> None:
    if not all(hasattr(cluster, name) for name in ("run", "listeners")):
        raise TypeError(
            f"the first argument is the cluster that collab.start() gave, not {cluster!r:.60}"
        )
