"""1-bit LAMB (Li et al., 2021)."""

import math
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from collab.training.blocks import Block, Run
from collab.training.optimizer import CompressedOptimizer
from collab.training.settings import require_number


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
        comm: Any,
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

    def _exact_step(self, run: Run) -> None:
        group = run.group
        run.update_moments()
        updates = run.direction(run.exp_avg)
        for state, size, step in zip(run.states, _norms(run.weights), _norms(updates), strict=True):
            ratio = 1.0
            if size and step:
                ratio = _clip(size / step, group["min_coeff"], group["max_coeff"])
            if ratio != 1:
                beta = group["coeff_beta"]
                state["mean_ratio"] = beta * state.get("mean_ratio", 0.0) + (1 - beta) * ratio
                state["ratios_seen"] = state.get("ratios_seen", 0) + 1
            state["ratio"] = ratio
        _descend(run)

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
        for run in block.runs:
            run.work.lerp_(run.exp_avg, run.beta(0))
            torch._foreach_mul_(run.each["work"], [state["wire_scale"] for state in run.states])
        if not self._channel.compress(block.work):
            return False
        for run in block.runs:
            torch._foreach_div_(run.each["work"], [state["wire_scale"] for state in run.states])
            run.mask("work")
            drifts = self._variance_drifts(run)
            run.exp_avg.copy_(run.work)
            _update_ratios(run, drifts, run.direction(run.exp_avg))
            _descend(run)
        return True

    def _variance_drifts(self, run: Run) -> list[float]:
        """For each tensor, the most by which the frozen denominator exceeds an up-to-date one."""
        beta1, beta2 = run.beta(0), run.beta(1)
        gradient = torch.add(run.work, run.exp_avg, alpha=-beta1, out=run.scratch).div_(1 - beta1)
        run.exp_avg_sq_fresh.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        fresh = run.root(run.exp_avg_sq_fresh, run.age, run.scratch, self._progress.floor_level)
        torch.div(run.denominator, fresh, out=run.scratch)
        return _norms(run.each["scratch"], math.inf)

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        require_number("coeff_beta", group["coeff_beta"], below=1)
        require_number("factor_threshold", group["factor_threshold"])
        for low, high in (("min_coeff", "max_coeff"), ("factor_min", "factor_max")):
            require_number(low, group[low])
            require_number(high, group[high], least=group[low])


def _update_ratios(run: Run, drifts: list[float], updates: list[Tensor]) -> None:
    group = run.group
    if decay := group["weight_decay"]:
        # The variance has no say in the part of an update that is weight decay.
        undecayed = torch._foreach_add(updates, run.weights, alpha=-decay)
        pairs = zip(_norms(undecayed), _norms(updates), strict=True)
        shares = [min(1.0, part / whole) if whole else 1.0 for part, whole in pairs]
        drifts = [share * drift + 1 - share for share, drift in zip(shares, drifts, strict=True)]
    change = group["factor_threshold"]
    for state, drift in zip(run.states, drifts, strict=True):
        factor, last = _clip(drift, group["factor_min"], group["factor_max"]), state["factor"]
        state["factor"] = _clip(factor, last * (1 - change), last * (1 + change))
        state["ratio"] = state["mean_ratio"] * state["factor"]


def _descend(run: Run) -> None:
    rate, updates = float(run.group["lr"]), run.each["scratch"]
    torch._foreach_mul_(updates, [rate * state["ratio"] for state in run.states])
    if weights := run.unfrozen(run.weights):
        torch._foreach_sub_(weights, run.unfrozen(updates))


def _norms(tensors: Any, order: float = 2) -> list[float]:
    return torch.stack(torch._foreach_norm(tensors, order)).tolist()


def _rms(tensor: Tensor) -> float:
    return tensor.norm().item() / math.sqrt(tensor.numel())


def _clip(value: float, low: float, high: float) -> float:
    return float(min(max(value, low), high))
