"""From a method to the optimizer, the reducer and the rate's schedule of one training run."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from collab import training
from collab.communication import Communicator
from collab.compression import as_reducer
from collab.experiments.methods import FORMS, NamedOptimizer, is_optimizer_factory, named_optimizer
from collab.experiments.on_ranks.rates import rate_of
from collab.experiments.workloads import Workload

# Entries of a parameter group that are no part of how it trains.
_NO_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "decoupled_weight_decay"}


class Method(NamedTuple):
    optimizer: Any
    reducer: Any  # None for an optimizer that takes local gradients and communicates itself
    dropped: list[str]  # the workload's settings that it could not take


def make_method(
    comm: Communicator,
    label: str,
    spec: Any,
    workload: Workload,
    params: list[Any],
    *,
    warmup: int,
    local_steps: int,
    seed: int,
) -> Method:
    named, dropped = named_optimizer(spec), list[str]()
    if named and named.optimizer == "DiLoCo":
        options = dict(named.options)
        options["fragments"] = min(options.get("fragments", 1), local_steps, len(params))
        inner = _of_workload(workload, params, of_torch=True)
        return Method(training.DiLoCo(inner, comm, every=local_steps, **options), None, [])
    if named and named.optimizer:
        options = {**named.options, **dict.fromkeys(named.warmup_options, warmup)}
        make = partial(getattr(training, named.optimizer), comm=comm, **options)
        optimizer, dropped = _with_settings_of(workload, params, named, make)
        return Method(optimizer, None, dropped)
    if named:
        optimizer, dropped = _with_settings_of(workload, params, named, torch.optim.AdamW)
        spec = named.reducer
    elif is_optimizer_factory(spec):
        optimizer, spec = _checked(f"method {label!r}", spec(params, comm)), "fp32"
        decays = [group.get("weight_decay") for group in optimizer.param_groups]
        dropped = ["weight_decay"] if workload.decay and workload.decay not in decays else []
        if not _needs_the_mean(optimizer):
            return Method(optimizer, None, dropped)
    else:
        optimizer = _of_workload(workload, params, of_torch=bool(workload.schedule))
    reducer = as_reducer(comm, spec, shapes=[param.shape for param in params], seed=seed)
    return Method(optimizer, reducer, dropped)


def make_scheduler(workload: Workload, optimizer: torch.optim.Optimizer, steps: int) -> Any:
    """The workload's schedule, for a run of this many steps."""
    if not callable(workload.schedule):
        share = partial(_share_of_rate, workload.schedule, workload.schedule_warmup, steps)
        return torch.optim.lr_scheduler.LambdaLR(optimizer, share)
    try:
        scheduler = workload.schedule(optimizer)
        if not hasattr(scheduler, "step"):
            raise TypeError(f"the workload's schedule gave {scheduler!r:.60}")
    except TypeError as error:
        error.add_note("A schedule is a name, or such as `lambda optimizer: StepLR(optimizer, 9)`.")
        raise
    return scheduler


def _share_of_rate(schedule: str, warmup: int, steps: int, step: int) -> float:
    """Up from zero in a straight line, and then down to zero, as in Hugging Face's schedules."""
    if step < warmup:
        return step / warmup
    done = min((step - warmup) / max(steps - warmup, 1), 1)
    shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return shares[schedule]


def _with_settings_of(
    workload: Workload, params: list[Any], named: NamedOptimizer, make: Callable[..., Any]
) -> tuple[Any, list[str]]:
    """`make`'s optimizer, with the workload's groups and settings; and those that it lacks."""
    theirs: list[dict[str, Any]] = [{"params": params, "weight_decay": workload.decay}]
    fitting = {"weight_decay"}
    if callable(workload.optimizer):
        own = _of_workload(workload, params, of_torch=True)
        theirs = [group | {"lr": rate_of(group)} for group in own.param_groups]
        # Another optimizer's rate and decay mean something else, and so does Adam's L2 decay.
        is_adam = isinstance(own, torch.optim.Adam | torch.optim.AdamW)
        fitting = {"betas", "eps"} if is_adam else set()
        if is_adam and named.rate != "lamb":
            fitting.add("lr")
        if isinstance(own, torch.optim.AdamW) or own.param_groups[0].get("decoupled_weight_decay"):
            fitting.add("weight_decay")
    rate = workload.given_rate(named.rate)
    optimizer = make([{"params": g["params"]} for g in theirs], lr=workload.rate(named.rate))
    dropped = set()
    for ours, group in zip(optimizer.param_groups, theirs, strict=True):
        if "weight_decay" in ours:
            ours["weight_decay"] = 0.0
        for key in group.keys() - _NO_SETTINGS - ({"lr"} if rate else set()):
            if key in fitting and key in ours:
                ours[key] = group[key]
            elif group[key]:
                dropped.add("scheduler (pass it as schedule=)" if key == "initial_lr" else key)
    return optimizer, sorted(dropped)


def _needs_the_mean(optimizer: Any) -> bool:
    """Whether it expects averaged gradients, as torch's optimizers and ZeRO's stage 1 do."""
    is_stock = type(optimizer).__module__.startswith("torch.optim")
    return is_stock or isinstance(optimizer, training.ShardedOptimizer)


def _of_workload(workload: Workload, params: list[Any], of_torch: bool) -> Any:
    if callable(workload.optimizer):
        return _checked("the workload's optimizer", workload.optimizer(params))
    if workload.optimizer != "sgd":
        return torch.optim.AdamW(params, workload.rate("adam"), weight_decay=workload.decay)
    if of_torch or workload.decay:
        return torch.optim.SGD(params, workload.rate("sgd"), weight_decay=workload.decay)
    return _SGD(params, workload.rate("sgd"))


def _checked(who: str, optimizer: Any) -> Any:
    if not all(hasattr(optimizer, name) for name in ("step", "param_groups")):
        raise TypeError(f"{who} returned {optimizer!r:.60}, which is not an optimizer. {FORMS}")
    return optimizer


class _SGD:
    """Plain SGD. Any optimizer of torch.optim would import torch's compiler, for seconds."""

    def __init__(self, params: list[Any], lr: float) -> None:
        self.param_groups: list[dict[str, Any]] = [{"params": params, "lr": lr}]

    def step(self) -> None:
        (group,) = self.param_groups
        for param in group["params"]:
            param.detach().add_(param.grad, alpha=-group["lr"])
