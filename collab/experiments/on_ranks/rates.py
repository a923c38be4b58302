"""Giving a user's optimizer the learning rate of a sweep, with its schedule."""

import gc
from typing import Any

REMEDY = (
    "Use a scheduler of torch.optim, or one that multiplies group['lr'] and does not replace it; "
    "or give each rate a method of its own, `lambda params, comm: ...`."
)
# Where torch's schedulers keep the rates that they work from: in a group, and for each group.
_IN_GROUP = ("lr", "initial_lr", "max_lr", "min_lr")
_IN_SCHEDULER = ("base_lrs", "max_lrs")


def rate_of(group: dict[str, Any]) -> float | None:
    """A parameter group's base rate, which any schedule multiplies."""
    rate = group.get("max_lr", group["initial_lr"]) if "initial_lr" in group else group.get("lr")
    return None if rate is None else float(rate)


def set_rate(optimizer: Any, rate: float) -> None:
    """Give every group this rate. A schedule keeps its shape, or it would put the old rate back."""
    groups = optimizer.param_groups
    schedulers = _schedulers() if any("initial_lr" in group for group in groups) else []
    for group in groups:
        if "initial_lr" not in group or not (old := rate_of(group)):
            group["lr"] = rate
            continue
        group.update({key: group[key] / old * rate for key in _IN_GROUP if key in group})
        for scheduler in schedulers:
            for index, its_group in enumerate(scheduler.optimizer.param_groups):
                for name in _IN_SCHEDULER if its_group is group else ():
                    if rates := getattr(scheduler, name, None):
                        rates[index] = rates[index] / old * rate


def _schedulers() -> list[Any]:
    """Every scheduler in this process: an optimizer does not know which ones drive it."""
    from torch.optim.lr_scheduler import LRScheduler

    found = (thing for thing in gc.get_objects() if issubclass(type(thing), LRScheduler))
    return [scheduler for scheduler in found if hasattr(scheduler, "optimizer")]
