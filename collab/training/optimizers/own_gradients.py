"""What all optimizers share that take each rank's own gradients and communicate by themselves."""

import gc
from collections.abc import Hashable
from typing import Any, NoReturn

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from collab.communication import Communicator
from collab.training import owners
from collab.training.alerts import warn
from collab.training.replicas import make_equal


class OwnGradientsOptimizer(Optimizer):
    """Its parameters start equal on all ranks, and nothing else may average their gradients."""

    comm: Communicator
    # Otherwise GradScaler would leave out step() on the overflowing rank alone.
    _step_supports_amp_scaling = True
    _has_looked_for_ddp = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """All ranks call this, and the new parameters take rank 0's values."""
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            self._check_group(group)
            owners.claim(group["params"], self)
            make_equal(self.comm, group["params"], self._must_agree(group))
        except BaseException:
            owners.release(self.param_groups.pop()["params"], self)
            raise

    def __getstate__(self) -> NoReturn:
        raise TypeError(f"{type(self).__name__} belongs to its rank: copy its state_dict() instead")

    def _check_group(self, group: dict[str, Any]) -> None:
        raise NotImplementedError

    def _must_agree(self, group: dict[str, Any]) -> Hashable:
        """The settings that all ranks must have alike."""
        raise NotImplementedError

    def _warn_of_ddp(self) -> None:
        """After the first step. Only a warning, since the DDP may be left from an earlier run."""
        looked, self._has_looked_for_ddp = self._has_looked_for_ddp, True
        if looked or not (dist.is_available() and dist.is_initialized()):
            return
        if self._is_in_ddp():
            gc.collect()  # one that has been dropped may still be part of a cycle
            if self._is_in_ddp():
                warn(
                    f"{type(self).__name__} does all the communication itself, but its model is in "
                    "torch's DistributedDataParallel. If the loss comes through that, the whole "
                    "gradients are averaged at every step first, and nothing is saved. Delete the "
                    "wrapper, and call the model itself."
                )

    def _is_in_ddp(self) -> bool:
        """DDP leaves no mark on a model, so its instances are found through their class."""
        params = {id(param) for group in self.param_groups for param in group["params"]}
        classes = DistributedDataParallel, *DistributedDataParallel.__subclasses__()
        return any(
            type(ddp) in classes
            and getattr(ddp, "require_forward_param_sync", False)  # which no_sync() turns off
            and not params.isdisjoint(map(id, ddp.parameters()))
            and len(_ranks_of(ddp).intersection(self.comm._group.members)) > 1
            for ddp in gc.get_referrers(*classes)
        )


def _ranks_of(ddp: DistributedDataParallel) -> set[int]:
    try:
        return set(dist.get_process_group_ranks(ddp.process_group))
    except KeyError:  # its group has been destroyed
        return set()
