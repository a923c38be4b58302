"""An optimizer's settings and schedulers, which must be at the same step on every rank."""

import gc
import zlib
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from collab.communication import Communicator
from collab.training.replicas import from_root

Group = dict[str, Any]

APART = (
    "the ranks had different learning rates or other optimizer settings, as when an interrupt "
    "stops some before scheduler.step() and others after it. All now have those of the rank that "
    "was furthest on. If your own code sets them, give it the same step count on every rank."
)


def checksum(groups: Iterable[Group]) -> int:
    return zlib.crc32(repr([_numbers(group) for group in groups]).encode())


def align(comm: Communicator, optimizer: Optimizer, groups: list[Group], leader: int = 0) -> bool:
    """Give all ranks the settings and schedulers of the furthest. Returns whether they differed.

    Among ranks whose schedulers are equally far, `leader` goes first.
    """
    schedulers = _schedulers_of(optimizer)
    kinds = [type(each).__name__ for each in schedulers]
    position = sum(getattr(each, "last_epoch", 0) for each in schedulers)
    own = np.array([position, checksum(groups)], np.int64)
    everyone = comm._control.allgather(own, signature="the optimizer's settings")
    if (everyone == own).all():
        return False
    root = max(range(comm.size), key=lambda rank: (everyone[rank, 0], rank == leader))
    settings = [{key: group[key] for key in _numbers(group)} for group in groups]
    states = [each.state_dict() for each in schedulers]
    settings, their_kinds, states = from_root(comm, (settings, kinds, states), root)
    if comm.rank != root:
        for group, theirs in zip(groups, settings, strict=True):
            group.update(theirs)
        if kinds == their_kinds:
            for scheduler, state in zip(schedulers, states, strict=True):
                scheduler.load_state_dict(state)
    return True


def _numbers(group: Group) -> dict[str, list[float]]:
    """The settings that a schedule can move, such as `lr` and `betas`."""
    found = {}
    for key, value in group.items():
        parts = value if isinstance(value, tuple) else (value,)
        if all(isinstance(x, Real) or (isinstance(x, Tensor) and not x.ndim) for x in parts):
            found[key] = [float(x) for x in parts]
    return found


def _schedulers_of(optimizer: Optimizer) -> list[LRScheduler]:
    """An optimizer does not know its schedulers, so they are looked for among all objects."""
    gc.collect()  # or one that has been dropped would be found on some ranks
    found = [
        each
        for each in gc.get_objects()
        if issubclass(type(each), LRScheduler)
        and hasattr(each, "optimizer")
        # By its groups, which an optimizer that wraps another shares with it.
        and each.optimizer.param_groups is optimizer.param_groups
    ]
    parts = {id(part) for each in found for part in getattr(each, "_schedulers", ())}
    return sorted((each for each in found if id(each) not in parts), key=lambda s: type(s).__name__)
