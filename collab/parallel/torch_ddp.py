"""torch's DDP takes all its ranks to hold the same weights, and would spoil a split layer."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import nn

from collab.costs.units import name_ranks
from collab.torch_private import running_ddp

_passed: WeakKeyDictionary[nn.Module, WeakSet[nn.Module]] = WeakKeyDictionary()  # by wrapper


def refuse_across_ranks(layer: nn.Module, part: str, advice: str) -> None:
    """`layer`'s `part` differs among the ranks of its `comm`, so no DDP may average it there."""
    layer.register_forward_pre_hook(partial(_check, part, advice))


def _check(part: str, advice: str, layer: Any, _: Any) -> None:
    ddp: Any = None if torch.compiler.is_compiling() else running_ddp()
    if ddp is None or layer in _passed.setdefault(ddp, WeakSet()):
        return
    own = {param for name, param in layer.named_parameters() if name.split(".")[0] == part}
    names = {name for name, param in ddp.module.named_parameters() if param in own}
    if names - ddp.parameters_to_ignore:
        theirs = dist.get_process_group_ranks(ddp.process_group)
        if len(both := sorted(set(theirs) & set(layer.comm._group.members))) > 1:
            raise ValueError(
                f"{name_ranks(both)} each need their own {part} in this {type(layer).__name__}, "
                "but torch's DistributedDataParallel gives them all one rank's, and averages the "
                f"gradients. Make the layer anew. {advice}"
            )
    _passed[ddp].add(layer)
