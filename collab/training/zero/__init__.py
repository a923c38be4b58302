"""ZeRO: each rank holds one n-th of the optimizer's state, the gradients and the parameters.

Read the versions in `collab.training.plain` first. These add prefetching, batching of small
tensors, checkpoints, and everything that keeps an ordinary training script right. In this order:

    parameter     one parameter, its shard, and the memory that its full value takes at times
    shard         what makes torch's tools right on a shard, or warns
    precision     a narrower dtype to compute in, and 8-bit blocks on the wire
    registry      the collectives: gather, release, reduce
    hooks         when they happen in a forward and backward pass
    gathering     stage 3's gathers; `gradients` has the reduce-scatters
    writes        how a write to a gathered parameter reaches the shards
    preflight     what the ranks make sure of before each forward pass
    module        what the user calls; `data_parallel` joins it to the hooks
    optimizer     stage 1, which needs no hooks
"""

from collab.training.zero.data_parallel import ShardedDataParallel
from collab.training.zero.optimizer import ShardedOptimizer

__all__ = ["ShardedDataParallel", "ShardedOptimizer"]
