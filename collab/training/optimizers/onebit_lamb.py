"""1-bit LAMB (Li et al., 2021)."""

import math
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from collab.communication import Communicator
from collab.torch_private import foreach
from collab.training.optimizers.base import CompressedOptimizer
from collab.training.optimizers.blocks import Block, Segment
from collab.training.optimizers.settings import require_number


class OneBitLamb(CompressedOptimizer):
    """LAMB for `freeze_step` steps, and then 1-bit Adam with a learning rate for each tensor.

    LAMB multiplies a tensor's update by a trust ratio, |weights| / |update|. After the freeze it
    is the warm-up's average ratio, times a factor that follows how far the variance has drifted.
    The further keywords are those of `OneBitAdam`.
    """

    _saved_buffers = (*CompressedOptimizer._saved_buffers, "exp_avg_sq_fresh")
    _unsaved_buffers = ("work", "scratch")

    def __init__(
        self,
        params: ParamsT,
        comm: Communicator,
        *,
        freeze_step: int,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        coeff_beta: float = 0.9,
        factor_max: float = 4.0,
        factor_min: float = 0.5,
        factor_threshold: float = 0.1,
        **options: Any,
    ) -> None:
        self.freeze_step = freeze_step
        defaults = {
            "max_coeff": max_coeff,
            "min_coeff": min_coeff,
            "coeff_beta": coeff_beta,
            "factor_max": factor_max,
            "factor_min": factor_min,
            "factor_threshold": factor_threshold,
        }
        super().__init__(params, comm, {"freeze_step": freeze_step}, defaults, **options)

    def get_lamb_coeffs(self) -> list[float]:
        """The trust ratio that the last step used, for each tensor that has state."""
        return [m.state["ratio"] for m in self._members() if "ratio" in m.state]

    def _exact_step(self, segment: Segment) -> None:
        group = segment.group
        segment.update_moments()
        updates = segment.direction(segment.exp_avg)
        for state, size, step in zip(
            segment.states, _norms(segment.weights), _norms(updates), strict=True
        ):
            ratio = 1.0
            if size and step:
                ratio = _clip(size / step, group["min_coeff"], group["max_coeff"])
            if ratio != 1:
                beta = group["coeff_beta"]
                state["mean_ratio"] = beta * state.get("mean_ratio", 0.0) + (1 - beta) * ratio
                state["ratios_seen"] = state.get("ratios_seen", 0) + 1
            state["ratio"] = ratio
        _descend(segment)

    def _after_step(self) -> None:
        if self.phase != "warm-up" or self.steps < self.freeze_step:
            return
        self._start_compressing()
        self._report_floor()
        block = self._main
        block.exp_avg_sq_fresh.copy_(block.exp_avg_sq)
        # All tensors share one scale on the wire, so their momenta are brought to one magnitude.
        sizes = [_rms(member.state["exp_avg"]) for member in block.members]
        typical = fmean([size for size in sizes if size] or [1.0])
        for member, size in zip(block.members, sizes, strict=True):
            state, group = member.state, member.group
            state["wire_scale"] = typical / size if size else 1.0
            state["factor"] = 1.0
            if "mean_ratio" not in state:
                state["mean_ratio"] = 1.0
            elif group["bias_correction"]:
                state["mean_ratio"] /= 1 - group["coeff_beta"] ** state["ratios_seen"]

    def _compressed_step(self, block: Block) -> bool:
        for segment in block.segments:
            segment.work.lerp_(segment.exp_avg, segment.beta(0))
            foreach.mul_(segment.each["work"], [state["wire_scale"] for state in segment.states])
        if not self._channel.compress(block.work):
            return False
        for segment in block.segments:
            foreach.div_(segment.each["work"], [state["wire_scale"] for state in segment.states])
            segment.mask("work")
            drifts = self._variance_drifts(segment)
            segment.exp_avg.copy_(segment.work)
            _update_ratios(segment, drifts, segment.direction(segment.exp_avg))
            _descend(segment)
        return True

    def _variance_drifts(self, segment: Segment) -> list[float]:
        """For each tensor, the most by which the frozen denominator exceeds an up-to-date one."""
        beta1, beta2 = segment.beta(0), segment.beta(1)
        gradient = torch.add(segment.work, segment.exp_avg, alpha=-beta1, out=segment.scratch).div_(
            1 - beta1
        )
        segment.exp_avg_sq_fresh.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        fresh = segment.root(
            segment.exp_avg_sq_fresh, segment.age, segment.scratch, self._progress.floor_level
        )
        torch.div(segment.denominator, fresh, out=segment.scratch)
        return _norms(segment.each["scratch"], math.inf)

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        require_number("coeff_beta", group["coeff_beta"], below=1)
        require_number("factor_threshold", group["factor_threshold"])
        for low, high in (("min_coeff", "max_coeff"), ("factor_min", "factor_max")):
            require_number(low, group[low])
            require_number(high, group[high], least=group[low])


def _update_ratios(segment: Segment, drifts: list[float], updates: list[Tensor]) -> None:
    group = segment.group
    if decay := group["weight_decay"]:
        # The variance has no say in the part of an update that is weight decay.
        undecayed = foreach.add(updates, segment.weights, alpha=-decay)
        pairs = zip(_norms(undecayed), _norms(updates), strict=True)
        shares = [min(1.0, part / whole) if whole else 1.0 for part, whole in pairs]
        drifts = [share * drift + 1 - share for share, drift in zip(shares, drifts, strict=True)]
    change = group["factor_threshold"]
    for state, drift in zip(segment.states, drifts, strict=True):
        factor, last = _clip(drift, group["factor_min"], group["factor_max"]), state["factor"]
        state["factor"] = _clip(factor, last * (1 - change), last * (1 + change))
        state["ratio"] = state["mean_ratio"] * state["factor"]


def _descend(segment: Segment) -> None:
    rate, updates = float(segment.group["lr"]), segment.each["scratch"]
    foreach.mul_(updates, [rate * state["ratio"] for state in segment.states])
    if weights := segment.unfrozen(segment.weights):
        foreach.sub_(weights, segment.unfrozen(updates))


def _norms(tensors: Any, order: float = 2) -> list[float]:
    return torch.stack(foreach.norm(tensors, order)).tolist()


def _rms(tensor: Tensor) -> float:
    return tensor.norm().item() / math.sqrt(tensor.numel())


def _clip(value: float, low: float, high: float) -> float:
    return float(min(max(value, low), high))
