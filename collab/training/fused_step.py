"""Hands 1-bit Adam's step to the 1-bit kernels, which work on the tensors where they lie.

The kernels know contiguous float32 only. Any other gradient is first copied into the flat `work`,
and any other weights, or those with a mask, are afterwards updated by torch.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from collab.compression.momentum import Momentum, fuses_adam
from collab.compression.onebit.stage import TENSOR
from collab.training.blocks import Block, Run

_PLAIN = (Tensor, torch.nn.Parameter)  # a subclass may keep its values elsewhere


def suits(block: Block, reducer: Any) -> bool:
    return bool(block.size) and block.work.dtype == torch.float32 and fuses_adam(reducer)


def take(block: Block, reducer: Any, in_work: bool, watched: bool) -> bool:
    """Take the step, or return False and change nothing.

    `in_work` says that all gradients are in `work`, and `watched` that `exp_avg` must be written.
    """
    tensors, first, moved = np.empty(len(block.params), TENSOR), 0, []
    sizes = np.array([size for run in block.runs for size in run.sizes])
    tensors["stop"] = sizes.cumsum()
    tensors["start"] = tensors["stop"] - sizes
    for run in block.runs:
        rows, weights = tensors[first : (first := first + len(run.params))], _weights(run)
        rows["gradient"], rows["weights"] = _gradients(run, in_work), weights
        rows["beta"], rows["shrink"], rows["step_size"] = run.beta(0), run.shrink, run.step_size
        moved.append({index for index, address in enumerate(weights) if address})
    block.momentum = block.momentum or Momentum(block.exp_avg, block.denominator)
    unpack = watched or not tensors["weights"].all()
    if not block.momentum.step(reducer, tensors, unpack):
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
    own = _addresses([param.grad for param in run.params], run)
    if all(own):
        return own
    run.read_gradients(index for index, address in enumerate(own) if not address)
    return [address or view.data_ptr() for address, view in zip(own, work, strict=True)]


def _weights(run: Run) -> list[int]:
    addresses = _addresses(run.weights, run)
    for index in run.frozen | {index for index, mask in enumerate(run.masks) if mask is not None}:
        addresses[index] = 0
    return addresses


def _addresses(tensors: list[Any], run: Run) -> list[int]:
    """0 for any that the kernels cannot take. Asked at every step, as `.data` can be replaced."""
    device = run.work.get_device()
    return [
        tensor.data_ptr()
        if type(tensor) in _PLAIN
        and tensor.dtype is torch.float32
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and tensor.numel() == size
        and tensor.get_device() == device
        else 0
        for tensor, size in zip(tensors, run.sizes, strict=True)
    ]
