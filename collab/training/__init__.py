"""Optimizers that compress their own communication, and a hook for PyTorch's DDP."""

from collab.training.hook import ddp_hook
from collab.training.onebit_adam import OneBitAdam
from collab.training.onebit_lamb import OneBitLamb
from collab.training.variance import FreezeWarning
from collab.training.zero_one_adam import ZeroOneAdam

__all__ = ["FreezeWarning", "OneBitAdam", "OneBitLamb", "ZeroOneAdam", "ddp_hook"]
