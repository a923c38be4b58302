"""What can be sharded, checked before anything is changed."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from collab.communication.dtypes import STORAGE
from collab.torch_private import not_compiled
from collab.training.alerts import warn
from collab.training.zero.parameter import AbsentParameter
from collab.training.zero.shard import FLAT, Shard

_NEED_WHOLE_TENSORS = ("LBFGS", "Adafactor", "Muon", "SparseAdam", "CompressedOptimizer")
#: In the groups of an optimizer's own `state_dict()`: whose shards it is for.
OWNER = "shards_of"
_seen: "WeakSet[Optimizer]" = WeakSet()


def require_shardable(named: Sequence[tuple[str, Tensor]]) -> None:
    if not named:
        raise ValueError("there are no parameters to shard")
    owners: dict[tuple[torch.device, int], str] = {}
    for name, param in named:
        if isinstance(param, AbsentParameter):
            raise ValueError(f"{name} is sharded already, by a wrapper that has not been closed")
        if isinstance(param, Shard):
            raise ValueError(f"{name} is a shard already: give shards to an ordinary optimizer")
        if nn.parameter.is_lazy(param):
            raise ValueError(f"{name} has no shape yet: run the lazy module once before sharding")
        if param.is_meta:
            raise ValueError(f"{name} is on the meta device: give it values before sharding")
        if param.layout != torch.strided:
            raise ValueError(f"{name} is a sparse tensor, and only dense ones can be sharded")
        if (dtype := str(param.dtype).removeprefix("torch.")) not in STORAGE:
            hint = ": store it with view_as_real" if param.is_complex() else ""
            raise TypeError(f"{name} is {dtype}, which cannot be sent{hint}")
        if param.numel():
            first = owners.setdefault((param.device, param.data_ptr()), name)
            if first != name:
                raise ValueError(
                    f"{first} and {name} are two parameters over the same memory, which sharding "
                    "would part: tie them by assigning the one Parameter to both places"
                )


@cache
def watch_optimizers() -> None:
    """From now on, look at each optimizer before its step."""
    register_optimizer_step_pre_hook(_check_optimizer)


@not_compiled
def _check_optimizer(optimizer: Optimizer, *_: Any) -> None:
    groups = optimizer.param_groups
    _refuse_full_parameters(optimizer)
    if not (shards := [p for group in groups for p in group["params"] if type(p) is Shard]):
        return
    comm = shards[0]._whole.comm
    own = f"rank {comm.rank} of {comm.size}"
    for group in groups:
        if group.get(OWNER, own) != own:
            raise RuntimeError(
                f"this optimizer has loaded the state_dict() of {group[OWNER]}, which is for other "
                f"shards than those of {own}. Use the model's full_optimizer_state_dict(optimizer) "
                "and load_full_optimizer_state_dict, or one file for each rank"
            )
    if optimizer not in _seen:
        require_elementwise(type(optimizer))
        _seen.add(optimizer)
        optimizer.register_state_dict_post_hook(partial(_name_owner, own))
        if not all(g["params"] for g in groups) and any(len(s.full_shape) > 1 for s in shards):
            warn(f"one of this optimizer's groups is empty. Note that {FLAT}")


def _name_owner(own: str, _: Optimizer, state: dict[str, Any]) -> None:
    for group in state["param_groups"]:
        group[OWNER] = own


def _refuse_full_parameters(optimizer: Optimizer) -> None:
    """They have no gradients, so the step would do nothing."""
    for group in optimizer.param_groups:
        if AbsentParameter in map(type, group["params"]):
            raise RuntimeError(
                f"this {type(optimizer).__name__} has the module's own parameters, but the module "
                "is sharded and only the shards get gradients: make the optimizer after wrapping, "
                "from the wrapper's parameters()"
            )


def require_elementwise(optimizer_class: Any) -> None:
    if not callable(optimizer_class):
        raise TypeError(
            "optimizer_class must be a class such as torch.optim.Adam, not "
            f"{type(optimizer_class).__name__}: its settings follow as keywords"
        )
    for kind in getattr(optimizer_class, "__mro__", ()):
        if kind.__name__ in _NEED_WHOLE_TENSORS:
            raise ValueError(
                f"{optimizer_class.__name__} needs whole tensors, and a shard is a flat piece of "
                "one: use an optimizer that treats each element by itself, such as Adam or SGD"
            )
