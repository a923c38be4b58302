from .data_parallel import DataParallel as DataParallel, NaiveDataParallel as NaiveDataParallel
from .data_parallel.hook import ddp_hook as ddp_hook
from .data_parallel.sparse import sparse_allreduce as sparse_allreduce
from .graph import compile as compile
from .operators import (
    allgather as allgather,
    allreduce as allreduce,
    reduce_scatter as reduce_scatter,
    replicate as replicate,
)
from .optimizers.demo import DeMo as DeMo
from .optimizers.diloco import DiLoCo as DiLoCo
from .optimizers.onebit_adam import OneBitAdam as OneBitAdam
from .optimizers.onebit_lamb import OneBitLamb as OneBitLamb
from .optimizers.variance import FreezeWarning as FreezeWarning
from .optimizers.zero_one_adam import ZeroOneAdam as ZeroOneAdam
from .zero import ShardedDataParallel as ShardedDataParallel, ShardedOptimizer as ShardedOptimizer
