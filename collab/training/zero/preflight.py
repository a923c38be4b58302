"""What the ranks make sure of before every forward pass of a sharded module."""

from collections.abc import Hashable

from torch import nn

from collab.training.drift import ShardDrift
from collab.training.zero.registry import Registry


class Preflight:
    def __init__(self, module: nn.Module, registry: Registry) -> None:
        self._module, self.registry = module, registry
        self._drift = ShardDrift(registry.comm, [entry.shard for entry in registry.entries])

    def run(self, signature: Hashable, flag: bool = False) -> bool:
        """As `Registry.refresh`, and mends ranks that are a step apart. Returns any rank's flag."""
        for name, param in self._module.named_parameters():
            if self.registry.find(param) is None and param.requires_grad:
                raise RuntimeError(
                    f"{name} was put into the module after it was sharded, so it has no shard and "
                    "would not be trained. Copy new values into the old parameter, or wrap the "
                    "module again and make a new optimizer"
                )
        agreement = self.registry.refresh(signature, flag, self._drift.mark())
        if agreement.same_mark:
            self._drift.restart()
        else:
            self._drift.mend()
        return agreement.any_flag

    def remove(self) -> None:
        self._drift.close()
