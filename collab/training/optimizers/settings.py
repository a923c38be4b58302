"""Checks of an optimizer's settings, and what becomes of DeepSpeed's other keywords."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from collab.communication import Communicator
from collab.compression.compressor import require_communicator

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
#: Keywords that may be given their default, but cannot be switched on.
_REFUSED = {
    "amsgrad": "it keeps a running maximum of the variance, and these methods freeze the variance",
    "max_grad_norm": (
        "it needs the norm of the mean gradient, which no rank has once compression starts. "
        "torch.nn.utils.clip_grad_norm_ before step() clips each rank's own gradient"
    ),
    "deepspeed": "there is no engine to pass, since the optimizer communicates through comm",
    "maximize": "negate the loss instead",
}


def refuse_unsupported(options: dict[str, Any]) -> None:
    for name, reason in _REFUSED.items():
        if options.get(name):
            raise ValueError(f"{name} is not supported: {reason}")


def refuse_unknown(optimizer: str, options: dict[str, Any]) -> None:
    refuse_unsupported(options)
    if unknown := [name for name in options if name not in _REFUSED]:
        raise TypeError(f"{optimizer} has no keyword {unknown[0]!r}")


def route(comm: Communicator, backend: str | None, cuda_aware: bool) -> dict[str, Any]:
    """DeepSpeed's choice of backend, as keywords for `comm.using`."""
    require_communicator(comm, "second")
    if backend not in (None, "mpi", "nccl"):
        raise ValueError(
            f"comm_backend_name must be 'mpi', 'nccl' or None, not {backend!r}: collab has no "
            "other transports, and packs the signs with its own kernels on both"
        )
    options: dict[str, Any] = {"transport": backend} if backend else {}
    if cuda_aware:
        options["cuda_aware"] = True
    with comm.using(**options):
        return options


def require_number(name: str, value: Any, least: float = 0, below: float = math.inf) -> None:
    is_number = isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
    if not (is_number and least <= value < below):
        limit = "" if below == math.inf else f" and below {below}"
        raise ValueError(f"{name} must be a number of at least {least}{limit}, not {value!r}")


def check_group(group: dict[str, Any]) -> None:
    refuse_unsupported(group)
    for name in ("lr", "eps", "weight_decay"):
        require_number(name, group[name])
    if not isinstance(group["betas"], Sequence) or len(group["betas"]) != 2:
        raise ValueError(f"betas must be two numbers, not {group['betas']!r}")
    for index, beta in enumerate(group["betas"]):
        require_number(f"betas[{index}]", beta, below=1)
    check_parameters(group["params"])
    for mask in masks_of(group, range(len(group["params"]))):
        if mask is not None and not ((mask == 0) | (mask == 1)).all():
            raise ValueError("exp_avg_mask must hold only zeros and ones")


def check_parameters(params: Sequence[Tensor]) -> None:
    if len(set(params)) < len(params):
        raise ValueError("a parameter appears twice in one group")
    for param in params:
        if param.requires_grad and param.dtype not in _DTYPES:
            raise TypeError(f"a parameter has dtype {param.dtype}; only real floats can be trained")


def masks_of(group: dict[str, Any], places: Sequence[int]) -> list[Tensor | None]:
    """The masks of the parameters at those places in the group; empty if it has none."""
    given, params = group.get("exp_avg_mask"), group["params"]
    if given is None:
        return []
    each = given if isinstance(given, list | tuple) else [given] * len(params)
    if len(each) != len(params) or not all(m is None or isinstance(m, Tensor) for m in each):
        raise ValueError(
            "exp_avg_mask must be a tensor, or a list with a tensor or None for each of the "
            f"group's {len(params)} parameters"
        )
    return [_fitted(each[place], params[place]) for place in places]


def _fitted(mask: Tensor | None, param: Tensor) -> Tensor | None:
    if mask is None or not param.numel():
        return None
    try:
        mask.expand(param.shape)
    except RuntimeError:
        raise ValueError(
            f"exp_avg_mask has shape {tuple(mask.shape)}, which does not fit a parameter of shape "
            f"{tuple(param.shape)}. Give that parameter its own group, or give a list of masks."
        ) from None
    return mask.to(param.device)
