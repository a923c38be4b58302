"""ZeRO stage 1: each rank keeps the optimizer's state for its shards only."""

import zlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from collab.compression.compressor import require_communicator
from collab.training.replicas import make_equal
from collab.training.zero import checkpoint, requirements
from collab.training.zero.registry import Registry

_NOT_SETTINGS = ("params", "param_names")


class ShardedOptimizer(Optimizer):
    """`optimizer_class(params, **kwargs)`, with one n-th of its state on each rank.

    The gradients must be averaged already, as `DataParallel` leaves them. Each rank updates its
    shard of every parameter, and an allgather brings it the rest. `param_groups` holds the full
    parameters, for `zero_grad` and schedulers; `local` is the optimizer of the shards.
    """

    def __init__(
        self, params: ParamsT, comm: Any, optimizer_class: Callable[..., Optimizer], **kwargs: Any
    ) -> None:
        require_communicator(comm, "second", "reduce_scatter")
        requirements.require_elementwise(optimizer_class)
        self.comm, self.registry = comm, Registry([], comm, resident=True)
        self.local = optimizer_class([{"params": []}], **kwargs)
        self.local.param_groups.clear()
        super().__init__(params, self.local.defaults)
        self.state = self.local.state

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """All ranks call this, and the new parameters take rank 0's values."""
        super().add_param_group(param_group)
        group, known = self.param_groups[-1], len(self.registry.entries)
        numbers = (f"parameter {known + index}" for index in range(len(group["params"])))
        named = list(zip(group.get("param_names", numbers), group["params"], strict=True))
        try:
            if named:
                requirements.require_shardable(named)
            make_equal(self.comm, group["params"], type(self.local).__name__)
        except BaseException:
            self.param_groups.pop()
            raise
        shards = [self.registry.add(name, param).shard for name, param in named]
        self.local.add_param_group(_settings(group) | {"params": shards})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, on all ranks. It changes nothing unless they have all reached it."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        registry = self.registry
        has_gradient = [entry.param.grad is not None for entry in registry.entries]
        which = f"{sum(has_gradient)} gradients, pattern {zlib.crc32(bytes(has_gradient)):x}"
        with torch.no_grad(), self.comm.uninterrupted():
            registry.refresh(("ShardedOptimizer.step()", which))
            try:
                for entry in registry.entries:
                    entry.follow()
                    if entry.param.grad is not None:
                        entry.shard.grad, entry.gathered = entry.own_piece(entry.param.grad), False
                        torch.autograd.graph.increment_version(entry.param)
                _copy_settings(self, self.local)
                self.local.step()
                _copy_settings(self.local, self)
                registry.gather(registry.entries)
            finally:
                registry.abort()
                for entry in registry.entries:
                    entry.shard.grad = None
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The whole state, as `optimizer_class` alone would have it. All ranks call this."""
        _copy_settings(self, self.local)
        return checkpoint.of_optimizer(self.local, self.registry)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this rank's pieces of a state that was saved at any n, or without sharding."""
        for entry in self.registry.entries:
            entry.follow()
        checkpoint.into_optimizer(self.local, self.registry, state_dict)
        _copy_settings(self.local, self)
        self.state = self.local.state

    def __getstate__(self) -> NoReturn:
        raise TypeError("a ShardedOptimizer belongs to its rank: copy its state_dict() instead")


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_SETTINGS}


def _copy_settings(source: Optimizer, target: Optimizer) -> None:
    for theirs, ours in zip(source.param_groups, target.param_groups, strict=True):
        ours.update(_settings(theirs))
