"""What can be sharded, checked before anything is changed."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from collab.communication.dtypes import STORAGE
from collab.training.zero.parameter import Hidden

_NEED_WHOLE_TENSORS = ("LBFGS", "Adafactor", "Muon", "SparseAdam", "CompressedOptimizer")


def require_shardable(named: Sequence[tuple[str, Tensor]]) -> None:
    if not named:
        raise ValueError("there are no parameters to shard")
    owners: dict[tuple[torch.device, int], str] = {}
    for name, param in named:
        if isinstance(param, Hidden):
            raise ValueError(f"{name} is sharded already, by a wrapper that has not been closed")
        if getattr(param, "_is_shard", False):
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
    """From now on, refuse a step on full parameters: with no gradients, it would do nothing."""
    register_optimizer_step_pre_hook(_require_shards)


def _require_shards(optimizer: Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        if Hidden in map(type, group["params"]):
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
