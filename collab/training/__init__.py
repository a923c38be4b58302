"""Communication inside the training step: buckets, ZeRO, graph nodes and 1-bit optimizers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collab.training.data_parallel import DataParallel, NaiveDataParallel
    from collab.training.graph import compile
    from collab.training.hook import ddp_hook
    from collab.training.onebit_adam import OneBitAdam
    from collab.training.onebit_lamb import OneBitLamb
    from collab.training.operators import allgather, allreduce, reduce_scatter, replicate
    from collab.training.sparse import sparse_allreduce
    from collab.training.variance import FreezeWarning
    from collab.training.zero import ShardedDataParallel, ShardedOptimizer
    from collab.training.zero_one_adam import ZeroOneAdam

__all__ = [
    "DataParallel",
    "FreezeWarning",
    "NaiveDataParallel",
    "OneBitAdam",
    "OneBitLamb",
    "ShardedDataParallel",
    "ShardedOptimizer",
    "ZeroOneAdam",
    "allgather",
    "allreduce",
    "compile",
    "ddp_hook",
    "reduce_scatter",
    "replicate",
    "sparse_allreduce",
]

# Loaded on first use: torch's compiler takes seconds to import, and most programs do without it.
_HOMES = {
    "data_parallel": ("DataParallel", "NaiveDataParallel"),
    "graph": ("compile",),
    "hook": ("ddp_hook",),
    "onebit_adam": ("OneBitAdam",),
    "onebit_lamb": ("OneBitLamb",),
    "operators": ("allgather", "allreduce", "reduce_scatter", "replicate"),
    "sparse": ("sparse_allreduce",),
    "variance": ("FreezeWarning",),
    "zero": ("ShardedDataParallel", "ShardedOptimizer"),
    "zero_one_adam": ("ZeroOneAdam",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
