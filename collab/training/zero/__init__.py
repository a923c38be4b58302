"""ZeRO: each rank holds one n-th of the optimizer's state, the gradients and the parameters."""

from collab.training.zero.data_parallel import ShardedDataParallel
from collab.training.zero.optimizer import ShardedOptimizer

__all__ = ["ShardedDataParallel", "ShardedOptimizer"]
