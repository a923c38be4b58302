"""Who communicates each parameter's gradient, so that nobody does it a second time."""

import gc
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from collab.communication import Communicator
from collab.costs.units import name_ranks

_claims = WeakIdKeyDictionary()  # from a parameter to a list of (weak owner, name)
_wrapped = WeakIdKeyDictionary()  # from a module to its latest wrapper
_split = WeakIdKeyDictionary()  # from a module to the ranks that each hold another, and advice


def claim(params: Iterable[Tensor], owner: Any, name: str | None = None) -> None:
    """Note that `owner`, a wrapper or an optimizer, communicates for these parameters.

    A wrapper and an optimizer that both do are refused. Otherwise the newer takes over, as when
    a cell is run again, and the older is closed if it can be. A claim ends with its owner.
    The exception is a wrapper within each island of ranks, with DiLoCo or DeMo between them.
    """
    params, name = list(params), name or type(owner).__name__
    if _rival(params, owner):
        gc.collect()  # one that has been dropped may still be part of a cycle
    if rival := _rival(params, owner):
        raise ValueError(_refusal(name, rival, isinstance(owner, Optimizer)))
    for older in _owners(params):
        if older is not owner and hasattr(older, "close") and not _cross(older, owner):
            older.close()
    for param in params:
        kept = [(each, its) for each, its in _claims.get(param, ()) if _cross(each(), owner)]
        _claims[param] = [*kept, (weakref.ref(owner), name)]


def release(params: Iterable[Tensor], owner: Any) -> None:
    """End the claims that `owner` still has."""
    for param in params:
        if param in _claims:
            _claims[param] = [(each, name) for each, name in _claims[param] if each() is not owner]


def unwrapped(module: Any, comm: Communicator) -> Any:
    """What a wrapper of ours holds, so that `model = Wrapper(model, comm)` can run twice."""
    if not getattr(module, "_is_wrapper", False) or not hasattr(comm, "_group"):
        return module
    if _ranks(module.comm) != _ranks(comm):
        raise ValueError(
            f"this {type(module).__name__} communicates among other ranks, and wrappers cannot be "
            "nested. To change the ranks, close() it and wrap its .module"
        )
    return module.module


def note_wrapped(module: nn.Module, owner: Any) -> None:
    _wrapped[module] = weakref.ref(owner)


def parts_apart(module: nn.Module, comm: Communicator) -> dict[str, nn.Module]:
    """The submodules that have a wrapper of their own on other ranks, as experts do, or shards."""
    parts = {}
    for name, part in list(module.named_modules())[1:]:
        owner = _wrapper_of(part)
        is_sharded = getattr(part, "_is_wrapper", False) and hasattr(part, "full_state_dict")
        if is_sharded or (owner is not None and set(_ranks(owner.comm)) != set(_ranks(comm))):
            parts[name] = part
    return parts


def require_no_wrapped_part(module: nn.Module, comm: Communicator) -> None:
    if parts := parts_apart(module, comm):
        raise ValueError(
            f"{next(iter(parts))} has a wrapper of its own, and sharding the whole module would "
            "overwrite it with rank 0's. Shard the other parts each by itself, or wrap the whole "
            "in DataParallel, which leaves such a part alone"
        )


def require_outermost(module: nn.Module, comm: Communicator) -> None:
    """A wrapper of the whole has made all parts equal, and would end if one were taken from it."""
    for whole in list(_wrapped.keys()):
        owner = _wrapper_of(whole)
        if whole is module or owner is None or _ranks(owner.comm) == _ranks(comm):
            continue
        if owner in _owners(list(module.parameters())) and module in whole.modules():
            raise ValueError(
                f"this {type(module).__name__} is part of a {type(whole).__name__} that is wrapped "
                "on other ranks, and so has rank 0's weights by now. Wrap the part first and the "
                "whole after it, or close() the wrapper of the whole"
            )


def require_alike_on(comm: Communicator, named: Iterable[tuple[str, Tensor]]) -> None:
    """Refuse parameters that a wrapper keeps equal on only some of the ranks of `comm`."""
    for name, param in named:
        for owner in _owners([param]):
            if not set(_ranks(comm)) <= set(_ranks(owner.comm)):
                raise ValueError(
                    f"{name} is averaged among only some of these ranks, and would be overwritten "
                    "with rank 0's. Give it an optimizer of its own, on its wrapper's communicator"
                )


def note_split(module: nn.Module, comm: Communicator, advice: str) -> None:
    """Each rank of `comm` has other parameters in `module`, which no wrapper may make equal."""
    _split[module] = set(_ranks(comm)), advice


def require_not_split(comm: Communicator, tensors: Iterable[Tensor]) -> None:
    given = set(map(id, tensors))
    for module, (ranks, advice) in list(_split.items()):
        is_given = not given.isdisjoint(map(id, module.parameters()))
        if is_given and len(both := ranks.intersection(_ranks(comm))) > 1:
            raise ValueError(
                f"{name_ranks(sorted(both))} keep different parts of this model, which would all "
                f"be overwritten with one rank's. {advice}"
            )


def averages_over(comm: Communicator, *modules: nn.Module) -> bool:
    """Whether one of `modules` is inside a wrapper whose ranks include all those of `comm`."""
    wrappers = (
        _wrapper_of(whole)
        for whole in list(_wrapped.keys())
        if any(part is module for part in whole.modules() for module in modules)
    )
    return any(owner and set(_ranks(comm)) <= set(_ranks(owner.comm)) for owner in wrappers)


def _wrapper_of(module: nn.Module) -> Any:
    """None if it has been closed."""
    owner = _wrapped[module]() if module in _wrapped else None
    return owner if owner is not None and owner in _owners(list(module.parameters())) else None


def _ranks(comm: Communicator) -> tuple[int, ...]:
    return tuple(comm._group.members)


def _owners(params: list[Tensor]) -> dict[Any, str]:
    claims = (each for param in params for each in _claims.get(param, ()))
    return {owner: name for reference, name in claims if (owner := reference()) is not None}


def _cross(one: Any, other: Any) -> bool:
    """Whether they are a wrapper and an optimizer whose ranks are two axes of a grid."""
    wrappers = [each for each in (one, other) if not isinstance(each, Optimizer | None)]
    if not wrappers or not any(hasattr(each, "_joins_islands") for each in (one, other)):
        return False
    ranks, others = set(_ranks(one.comm)), set(_ranks(other.comm))
    return ranks != others and len(ranks & others) == 1


def _rival(params: list[Tensor], owner: Any) -> str | None:
    for older, name in _owners(params).items():
        if isinstance(older, Optimizer) != isinstance(owner, Optimizer) and not _cross(
            older, owner
        ):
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
