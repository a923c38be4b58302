"""Hands 1-bit Adam's step to the 1-bit kernels, which work on the tensors where they lie.

The kernels know contiguous float32 only. Any other gradient is first copied into the flat `work`,
and any other weights, or those with a mask, are afterwards updated by torch.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from collab.compression._kernels.onebit.stage import TENSOR
from collab.compression.momentum import Momentum, fuses_adam
from collab.training.optimizers.blocks import Block, Segment

_PLAIN = (Tensor, torch.nn.Parameter)  # a subclass may keep its values elsewhere


def suits(block: Block, reducer: Any) -> bool:
    return bool(block.size) and block.work.dtype == torch.float32 and fuses_adam(reducer)


def take(block: Block, reducer: Any, in_work: bool, watched: bool) -> bool:
    """Take the step, or return False and change nothing.

    `in_work` says that all gradients are in `work`, and `watched` that `exp_avg` must be written.
    """
    tensors, first, moved = np.empty(len(block.params), TENSOR), 0, []
    sizes = np.array([size for segment in block.segments for size in segment.sizes])
    tensors["stop"] = sizes.cumsum()
    tensors["start"] = tensors["stop"] - sizes
    for segment in block.segments:
        rows, weights = tensors[first : (first := first + len(segment.params))], _weights(segment)
        rows["gradient"], rows["weights"] = _gradients(segment, in_work), weights
        rows["beta"], rows["shrink"], rows["step_size"] = (
            segment.beta(0),
            segment.shrink,
            segment.step_size,
        )
        moved.append({index for index, address in enumerate(weights) if address})
    block.momentum = block.momentum or Momentum(block.exp_avg, block.denominator)
    unpack = watched or not tensors["weights"].all()
    if not block.momentum.step(reducer, tensors, unpack):
        return False
    for segment, indices in zip(block.segments, moved, strict=True):
        torch.autograd.graph.increment_version([segment.weights[index] for index in indices])
        if len(indices) < len(segment.weights):
            segment.mask("exp_avg")
            segment.descend(but=indices)
    return True


def _gradients(segment: Segment, in_work: bool) -> list[int]:
    work = segment.each["work"]
    if in_work:
        return [view.data_ptr() for view in work]
    own = _addresses([param.grad for param in segment.params], segment)
    if all(own):
        return own
    segment.read_gradients(index for index, address in enumerate(own) if not address)
    return [address or view.data_ptr() for address, view in zip(own, work, strict=True)]


def _weights(segment: Segment) -> list[int]:
    addresses = _addresses(segment.weights, segment)
    for index in segment.frozen | {
        index for index, mask in enumerate(segment.masks) if mask is not None
    }:
        addresses[index] = 0
    return addresses


def _addresses(tensors: list[Any], segment: Segment) -> list[int]:
    """0 for any that the kernels cannot take. Asked at every step, as `.data` can be replaced."""
    device = segment.work.get_device()
    return [
        tensor.data_ptr()
        if type(tensor) in _PLAIN
        and tensor.dtype is torch.float32
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and tensor.numel() == size
        and tensor.get_device() == device
        else 0
        for tensor, size in zip(tensors, segment.sizes, strict=True)
    ]
