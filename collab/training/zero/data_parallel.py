"""ZeRO stages 2 and 3."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from collab.arguments import require_count
from collab.communication import Communicator
from collab.compression.blockwise import BlockScaled
from collab.torch_private import not_compiled
from collab.training import owners
from collab.training.zero.hooks import Hooks
from collab.training.zero.module import ShardedModule
from collab.training.zero.precision import Precision, cast_inputs


class ShardedDataParallel(ShardedModule):
    """Data parallelism in which each rank owns one n-th of every parameter.

    `parameters()` are this rank's shards, flat and padded, for any elementwise torch optimizer.
    When `backward()` returns, their `grad` holds the mean gradient and the full ones are gone.
    Stage 2 keeps the full parameters, and gathers them again after each update. Stage 3 gathers
    each for its use, `prefetch` uses ahead, through symmetric memory if `symmetric`.

    With `compute_dtype`, parameters are gathered and used in that dtype, and the shards are
    float32 master weights. `gather_compressor` and `scatter_compressor`, each "int8", "fp8" or
    such a compressor, send the weights and the gradients as 8-bit blocks, as ZeRO++ does.
    """

    def __init__(
        self,
        module: nn.Module,
        comm: Communicator,
        *,
        stage: int,
        prefetch: int = 1,
        symmetric: bool = False,
        compute_dtype: torch.dtype | None = None,
        gather_compressor: BlockScaled | str | None = None,
        scatter_compressor: BlockScaled | str | None = None,
    ) -> None:
        module = owners.unwrapped(module, comm)
        _check_settings(module, stage, prefetch)
        precision = Precision.of(compute_dtype, gather_compressor, scatter_compressor)
        super().__init__(module, comm, stage=stage, symmetric=symmetric, precision=precision)
        self._runner = Hooks(module, self._preflight, prefetch)
        self._hooks.append(self._runner)
        if cast := [entry for entry in self.registry.entries if entry.precision.dtype]:
            self._hooks += cast_inputs(module, lambda: cast[0].rows.dtype)

    @not_compiled
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module. All ranks call this, also to evaluate."""
        self._require_wrapped()
        return self._runner.forward(*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        """Backward passes in the block reduce nothing, at the price of keeping full gradients."""
        return self._runner.gradients.no_sync()


def _check_settings(module: Any, stage: Any, prefetch: Any) -> None:
    if stage not in (2, 3):
        hint = ": stage 1 is ShardedOptimizer, with DataParallel" if stage == 1 else ""
        raise ValueError(f"stage must be 2 or 3, not {stage!r}{hint}")
    require_count("prefetch", prefetch, least=0)
    parts = list(module.modules()) if isinstance(module, nn.Module) else []
    if any(isinstance(part, torch.jit.ScriptModule) for part in parts):
        raise TypeError("TorchScript runs no hooks, so shard the module that it was made from")
    if stage == 3 and any(hasattr(part, "_orig_mod") or part._compiled_call_impl for part in parts):
        raise TypeError(
            "torch.compile cannot trace the hooks of stage 3: shard the module that was compiled, "
            "or give that to collab.training.compile"
        )
