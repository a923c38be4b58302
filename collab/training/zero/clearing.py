"""Letting `zero_grad()` on a sharded module, or on a part of it, reach the shards' gradients."""

from functools import partial

from torch import nn

from collab.training.zero.parameter import shard_of
from collab.training.zero.registry import Entries


class Clearing:
    """Until `remove`. Otherwise such a call would clear nothing, and gradients would pile up."""

    def __init__(self, module: nn.Module, entries: Entries) -> None:
        self._parts, self._entries = list(module.modules()), entries
        for entry in entries:
            shard_of[entry.param] = entry.shard
        for part in self._parts:
            # Not a closure, so that a copy of the module clears its own gradients.
            part.__dict__["zero_grad"] = partial(_zero_grad, part)

    def remove(self) -> None:
        for entry in self._entries:
            shard_of.pop(entry.param, None)
        for part in self._parts:
            part.__dict__.pop("zero_grad", None)


def _zero_grad(part: nn.Module, *args: bool, **kwargs: bool) -> None:
    type(part).zero_grad(part, *args, **kwargs)
    shards = [shard_of[param] for param in part.parameters() if param in shard_of]
    nn.ParameterList(shards).zero_grad(*args, **kwargs)
