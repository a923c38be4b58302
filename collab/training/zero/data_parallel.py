"""ZeRO stages 2 and 3."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from collab.training import owners
from collab.training.zero.hooks import Hooks
from collab.training.zero.module import ShardedModule


class ShardedDataParallel(ShardedModule):
    """Data parallelism in which each rank owns one n-th of every parameter.

    `parameters()` are this rank's shards, flat and padded, for any elementwise torch optimizer.
    When `backward()` returns, their `grad` holds the mean gradient and the full ones are gone.
    Stage 2 keeps the full parameters, and gathers them again after each update. Stage 3 gathers
    each for its use, `prefetch` uses ahead, through symmetric memory if `symmetric`.
    """

    def __init__(
        self,
        module: nn.Module,
        comm: Any,
        *,
        stage: int,
        prefetch: int = 1,
        symmetric: bool = False,
    ) -> None:
        module = owners.unwrapped(module, comm)
        _check_settings(module, stage, prefetch)
        super().__init__(module, comm, stage=stage, symmetric=symmetric)
        self._runner = Hooks(module, self.registry, prefetch)
        self._hooks.append(self._runner)

    @torch._disable_dynamo  # torch.compile cannot trace the hooks; this form imports it lazily
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module. All ranks call this, also to evaluate."""
        self._require_wrapped()
        return self._runner.forward(*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        """Backward passes in the block reduce nothing, at the price of keeping full gradients."""
        return self._runner.no_sync()


def _check_settings(module: Any, stage: Any, prefetch: Any) -> None:
    if stage not in (2, 3):
        hint = ": stage 1 is ShardedOptimizer, with DataParallel" if stage == 1 else ""
        raise ValueError(f"stage must be 2 or 3, not {stage!r}{hint}")
    if not isinstance(prefetch, int) or prefetch < 0:
        raise ValueError(f"prefetch must be a whole number from 0 up, not {prefetch!r}")
    parts = list(module.modules()) if isinstance(module, nn.Module) else []
    if any(isinstance(part, torch.jit.ScriptModule) for part in parts):
        raise TypeError("TorchScript runs no hooks, so shard the module that it was made from")
    if stage == 3 and any(hasattr(part, "_orig_mod") or part._compiled_call_impl for part in parts):
        raise TypeError(
            "torch.compile cannot trace the hooks of stage 3: shard the module that was compiled, "
            "or give that to collab.training.compile"
        )
