"""ZeRO stage 1: each rank keeps the optimizer's state for its shards only."""

import zlib
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from collab.communication import Communicator
from collab.compression.compressor import require_communicator
from collab.training import owners, schedules
from collab.training.alerts import warn
from collab.training.replicas import checksum_of, make_equal
from collab.training.zero import checkpoint, requirements
from collab.training.zero.registry import Registry, batches

_NOT_SETTINGS = ("params", "param_names")


class ShardedOptimizer(Optimizer):
    """`optimizer_class(params, **kwargs)`, with one n-th of its state on each rank.

    Each rank updates its shard of every parameter, and an allgather brings it the rest. Gradients
    that `DataParallel` or the like has not averaged are reduce-scattered first. `param_groups` has
    the full parameters, for `zero_grad` and schedulers; `local` is the optimizer of the shards.
    """

    _steps_together = True

    def __init__(
        self,
        params: ParamsT,
        comm: Communicator,
        optimizer_class: Callable[..., Optimizer],
        **kwargs: Any,
    ) -> None:
        require_communicator(comm, "second", "reduce_scatter")
        requirements.require_elementwise(optimizer_class)
        self.comm, self.registry = comm, Registry([], comm, resident=True)
        self._averages = False  # from the first step at which the ranks' gradients differ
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
                owners.require_alike_on(self.comm, named)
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
        gradients = {e: e.param.grad for e in registry.entries if e.param.grad is not None}
        with torch.no_grad(), self.comm.uninterrupted():
            for entry in registry.entries:
                entry.follow()
            settings_differed = self._agree(list(gradients.values()))
            try:
                if self._averages:
                    for batch in batches(list(gradients)):
                        registry.start_reduce(batch, [gradients[entry] for entry in batch])
                    registry.finish_reduce()
                for entry, gradient in gradients.items():
                    if not self._averages:
                        entry.shard.grad = entry.own_piece(gradient)
                    entry.gathered = False
                    torch.autograd.graph.increment_version(entry.param)
                _copy_settings(self, self.local)
                self.local.step()
                _copy_settings(self.local, self)
                registry.gather(registry.entries)
            finally:
                registry.abort()
                for entry in registry.entries:
                    entry.shard.grad = None
        if settings_differed:
            warn(schedules.APART)
        return loss

    def _agree(self, gradients: list[torch.Tensor]) -> bool:
        """Meet the other ranks, and compare gradients and settings. True if the latter differed."""
        has_gradient = bytes(entry.param.grad is not None for entry in self.registry.entries)
        which = f"{len(gradients)} gradients, pattern {zlib.crc32(has_gradient):x}"
        values = 0 if self._averages else checksum_of(gradients)
        mark = values, schedules.checksum(self.param_groups)
        if self.registry.refresh(("ShardedOptimizer.step()", which), mark=mark).same_mark:
            return False
        everyone = self.comm._control.allgather(np.array(mark, np.int64))
        self._averages |= bool((everyone[:, 0] != values).any())
        if (everyone[:, 1] == mark[1]).all():
            return False
        return schedules.align(self.comm, self, self.param_groups)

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
