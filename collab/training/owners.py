"""Who communicates each parameter's gradient, so that nobody does it a second time."""

import gc
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

_claims = WeakIdKeyDictionary()


def claim(params: Iterable[Tensor], owner: Any, name: str | None = None) -> None:
    """Note that `owner`, a wrapper or an optimizer, communicates for these parameters.

    A wrapper and an optimizer that both do are refused. Otherwise the newer takes over, as when
    a cell is run again, and the older is closed if it can be. A claim ends with its owner.
    """
    params, name = list(params), name or type(owner).__name__
    if _rival(params, owner):
        gc.collect()  # one that has been dropped may still be part of a cycle
    if rival := _rival(params, owner):
        raise ValueError(_refusal(name, rival, isinstance(owner, Optimizer)))
    for older in _owners(params):
        if older is not owner and hasattr(older, "close"):
            older.close()
    for param in params:
        _claims[param] = weakref.ref(owner), name


def release(params: Iterable[Tensor], owner: Any) -> None:
    """End the claims that `owner` still has."""
    for param in params:
        if param in _claims and _claims[param][0]() is owner:
            del _claims[param]


def unwrapped(module: Any, comm: Any) -> Any:
    """What a wrapper of ours holds, so that `model = Wrapper(model, comm)` can run twice."""
    if not getattr(module, "_is_wrapper", False) or not hasattr(comm, "_group"):
        return module
    if module.comm._group.members != comm._group.members:
        raise ValueError(
            f"this {type(module).__name__} communicates among other ranks, and wrappers cannot be "
            "nested. To change the ranks, close() it and wrap its .module"
        )
    return module.module


def _owners(params: list[Tensor]) -> dict[Any, str]:
    claims = (_claims[param] for param in params if param in _claims)
    return {owner: name for reference, name in claims if (owner := reference()) is not None}


def _rival(params: list[Tensor], owner: Any) -> str | None:
    for older, name in _owners(params).items():
        if isinstance(older, Optimizer) != isinstance(owner, Optimizer):
            return name
    return None


def _refusal(new: str, old: str, new_is_optimizer: bool) -> str:
    optimizer, wrapper = (new, old) if new_is_optimizer else (old, new)
    remedy = "close() the wrapper" if new_is_optimizer else "delete the optimizer"
    return (
        f"{optimizer} takes each rank's own gradients and does all the communication itself, so "
        f"it cannot be paired with {wrapper}, which would average them first. Use {optimizer} on "
        f"a model that is not wrapped, or {wrapper} with an ordinary optimizer. To change over, "
        f"first {remedy}."
    )
