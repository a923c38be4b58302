"""The floor under a frozen variance, and what the user is told when it freezes.

A sign cannot say zero, so every coordinate receives momentum of the typical size. Divided by a
variance near zero, as a dead ReLU unit has, that is a step of up to 1/eps times the usual one.
"""

import torch
from torch import Tensor

from collab.training.optimizers.blocks import Block

#: In a steady warm-up of t steps, the last gradient makes up about 1/t of the variance.
_UNSETTLED_SHARE = 0.3


class FreezeWarning(UserWarning):
    """What an optimizer found when it froze the variance."""


def apply_floor(block: Block, fraction: float, stale_steps: int = 0) -> tuple[float, int]:
    """Hold the root of the variance at no less than `fraction` of its mean over the block.

    Returns that level, and the number of coordinates that were below it.
    """
    if not (fraction and block.size):
        return 0.0, 0
    for segment in block.segments:
        correction = segment.correction(1, segment.age - stale_steps)
        torch.div(segment.exp_avg_sq, correction, out=segment.denominator).sqrt_()
    level = fraction * block.denominator.mean().item()
    raised = int((block.denominator < level).count_nonzero())
    for segment in block.segments:
        segment.root(
            segment.exp_avg_sq, segment.age - stale_steps, out=segment.denominator, floor=level
        )
    return level, raised


def at_floor(block: Block, param: Tensor, level: float) -> Tensor:
    for segment in block.segments:
        for member, denominator in zip(segment.params, segment.each["denominator"], strict=True):
            if member is param and level:
                zero = denominator.new_zeros(1)
                return denominator <= segment.root(zero, 1, out=zero, floor=level)[0]
    return torch.zeros_like(param, dtype=torch.bool)


def describe_floor(block: Block, level: float, raised: int) -> str | None:
    if raised:
        return (
            f"{raised:,} of {block.size:,} coordinates had almost no variance and were "
            f"raised to the floor (a root of {level:.2g})"
        )
    if level:
        return None
    exposed = 0
    for segment in block.segments:
        masks = segment.masks or [None] * len(segment.params)
        for variance, mask in zip(segment.each["exp_avg_sq"], masks, strict=True):
            exposed += int(((variance == 0) * (1 if mask is None else mask)).count_nonzero())
    if not exposed:
        return None
    return (
        f"{exposed:,} of {block.size:,} coordinates have zero variance and neither a floor nor a "
        "mask, so their steps will be huge. Set variance_floor=0.1, or give an exp_avg_mask"
    )


def describe_unsettled(block: Block) -> str | None:
    """Call it straight after an exact step, while `work` holds the mean gradient."""
    total = block.exp_avg_sq.sum().item()
    latest = sum(
        (1 - segment.beta(1)) * segment.work.square().sum().item() for segment in block.segments
    )
    if not total or latest < _UNSETTLED_SHARE * total:
        return None
    return (
        f"the variance has not settled, since the last gradient alone is {latest / total:.0%} "
        "of it. A longer warm-up is safer: 15 to 25% of all steps is usual"
    )
