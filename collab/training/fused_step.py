"""Hands 1-bit Adam's step to the 1-bit kernels, which work on the tensors where they lie.

The kernels know contiguous float32 only. Any other gradient is first copied into the flat `work`,
and any other weights, or those with a mask, are afterwards updated by torch.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from collab.compression.allreduce import adam_step, fuses_adam
from collab.compression.onebit.stage import TENSOR
from collab.training.blocks import Block, Run, gradient_of

_PLAIN = (Tensor, torch.nn.Parameter)  # a subclass may keep its values elsewhere


def suits(block: Block, reducer: Any) -> bool:
    return bool(block.size) and block.work.dtype == torch.float32 and fuses_adam(reducer)


def take(block: Block, reducer: Any, in_work: bool) -> bool:
    """Take the step, or return False and change nothing. `in_work`: all gradients are there."""
    rows, moved, start = [], [], 0
    for run in block.runs:
        weights, factors = _weights(run), (run.beta(0), run.shrink, run.step_size)
        for view, *addresses in zip(
            run.each["work"], _gradients(run, in_work), weights, strict=True
        ):
            rows.append((start, start := start + view.numel(), *addresses, *factors))
        moved.append({index for index, address in enumerate(weights) if address})
    if not adam_step(reducer, np.array(rows, TENSOR), block.exp_avg, block.denominator):
        return False
    for run, indices in zip(block.runs, moved, strict=True):
        torch.autograd.graph.increment_version([run.weights[index] for index in indices])
        if len(indices) < len(run.weights):
            run.mask("exp_avg")
            run.descend(but=indices)
    return True


def _gradients(run: Run, in_work: bool) -> list[int]:
    work = run.each["work"]
    if in_work:
        return [view.data_ptr() for view in work]
    own = [_address(gradient_of(param), view) for param, view in zip(run.params, work, strict=True)]
    run.read_gradients(index for index, address in enumerate(own) if not address)
    return [address or view.data_ptr() for address, view in zip(own, work, strict=True)]


def _weights(run: Run) -> list[int]:
    held = run.frozen | {index for index, mask in enumerate(run.masks) if mask is not None}
    pairs = enumerate(zip(run.weights, run.each["work"], strict=True))
    return [0 if index in held else _address(weights, view) for index, (weights, view) in pairs]


def _address(tensor: Any, like: Tensor) -> int:
    """0 unless it is laid out as `like`. Asked at every step, since `.data` can be replaced."""
    usable = (
        type(tensor) in _PLAIN
        and tensor.dtype is torch.float32
        and tensor.shape == like.shape
        and tensor.device == like.device
        and tensor.is_contiguous()
    )
    return tensor.data_ptr() if usable else 0
