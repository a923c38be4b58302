"""The settings of a compiled model, checked before the module is touched."""

from collections.abc import Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from collab.costs.units import parse_bytes

Size = int | str


class Options(NamedTuple):
    stage: int
    prefetch_bytes: int | None  # None for twice the largest parameter
    keep: tuple[str, ...]
    keep_bytes: int
    free_activation_bytes: int | None
    sync_before_allgather: bool
    sync_after_allgather: bool
    sync_before_reduce: bool
    sync_after_reduce: bool


def size_of(name: str, value: Size) -> int:
    try:
        return parse_bytes(value)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def names_matching(module: nn.Module, patterns: str | Iterable[str]) -> tuple[str, ...]:
    """The parameters that these names or patterns mean. A tied one goes by its first name."""
    first = {id(param): name for name, param in module.named_parameters()}
    known = {name: first[id(p)] for name, p in module.named_parameters(remove_duplicate=False)}
    is_several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
    found = set()
    for pattern in patterns if is_several else [patterns]:
        if not isinstance(pattern, str):
            raise TypeError(
                "keep takes names of parameters, such as '0.weight' or '*.bias', "
                f"not a {type(pattern).__name__}; for a budget, use keep_bytes"
            )
        matches = {known[name] for name in known if name == pattern or fnmatchcase(name, pattern)}
        if not matches:
            closest = ", ".join(get_close_matches(pattern, known, cutoff=0))
            raise ValueError(f"keep: no parameter matches {pattern!r}; the closest are {closest}")
        found |= matches
    return tuple(sorted(found))
