"""Checks of the arguments that the sweeps share."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

from collab.costs.units import as_seconds


def require_rate(rate: Any) -> None:
    if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 < float(rate) < math.inf:
        raise ValueError(f"a learning rate must be a number above zero, not {rate!r}")


def duration(name: str, value: Any) -> float:
    """Seconds, from a number or from text such as "150 ms"."""
    seconds = as_seconds(value)
    if not (isinstance(seconds, Real) and 0 < float(seconds) < math.inf):
        raise ValueError(f"{name} must be a number of seconds above zero, not {value!r}")
    return float(seconds)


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
