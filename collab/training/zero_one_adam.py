"""0/1 Adam (Lu et al., 2022)."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from collab.training.blocks import Block, is_usable
from collab.training.optimizer import CompressedOptimizer


class ZeroOneAdam(CompressedOptimizer):
    """Adam that updates its variance ever more rarely, and later communicates ever more rarely.

    At first every k-th step is exact and updates the variance, and the others compress the
    gradient; k doubles after `var_update_scaler` updates. Past `var_freeze_step`, ranks step on
    their own, and every H-th step replaces what each has moved by the compressed mean. H doubles
    every `local_step_scaler` steps, up to `local_step_clipper`. Replicas differ in between.

    A local step sends one byte, so that all ranks can skip it together. With
    `check_local_steps=False` it sends nothing, and a rank takes a non-finite gradient for zero.
    The further keywords are those of `OneBitAdam`.
    """

    _saved_buffers = (*CompressedOptimizer._saved_buffers, "anchor")
    _unsaved_buffers = ("work", "scratch")

    def __init__(
        self,
        params: ParamsT,
        comm: Any,
        *,
        var_freeze_step: int,
        var_update_scaler: int = 16,
        local_step_scaler: int = 32678,
        local_step_clipper: int = 16,
        check_local_steps: bool = True,
        **options: Any,
    ) -> None:
        self.var_freeze_step, self.var_update_scaler = var_freeze_step, var_update_scaler
        self.local_step_scaler, self.local_step_clipper = local_step_scaler, local_step_clipper
        self.check_local_steps = check_local_steps
        schedule = {
            "var_freeze_step": var_freeze_step,
            "var_update_scaler": var_update_scaler,
            "local_step_scaler": local_step_scaler,
            "local_step_clipper": local_step_clipper,
        }
        super().__init__(params, comm, schedule, {}, **options)
        self._progress.schedule = {
            "variance_interval": 1,  # k
            "variance_updates": 0,
            "sync_interval": 0,  # H, once the local phase has begun
            "local_steps": 0,
            "steps_apart": 0,  # since the replicas were last equal
        }

    @property
    def phase(self) -> str:
        return "local" if self._schedule["sync_interval"] else super().phase

    @property
    def in_sync(self) -> bool:
        """Whether all ranks have the same parameters now."""
        return not self._schedule["steps_apart"]

    def synchronize(self) -> None:
        """Make the replicas equal now, as before evaluating or editing them. All ranks call it."""
        if self.in_sync:
            return
        with torch.no_grad(), self.comm.using(**self._route), self.comm.uninterrupted():
            self._main.read_params()
            for run in self._main.runs:
                run.begin(self.steps)
            self._main.scratch.zero_()
            if not self._meet(self._main, stepping=False):
                raise FloatingPointError("some rank's parameters are not finite")
            self._main.write_params()

    def state_dict(self) -> dict[str, Any]:
        """Between two meetings it includes the parameters, which differ from rank to rank."""
        saved = super().state_dict()
        if not self.in_sync:
            for index, member in enumerate(self._members()):
                if member.state and not member.state["exact"]:
                    saved["state"][index]["local_weights"] = member.param.detach().clone()
        return saved

    @property
    def _schedule(self) -> dict[str, int]:
        return self._progress.schedule

    def _compressed_step(self, block: Block) -> bool:
        step, schedule = self.steps + 1, self._schedule
        if self.phase == "local":
            if self.in_sync:
                _drop_anchor(block)  # again, since others may have edited the parameters
            if step % schedule["sync_interval"]:
                return self._step_alone(block)
            return self._step_and_meet(block)
        if step % schedule["variance_interval"]:
            return self._step_on_compressed_gradient(block)
        return self._step_and_update_variance(block)

    def _step_and_update_variance(self, block: Block) -> bool:
        if not self._channel.average(block.work):
            return False
        stale_steps = self.steps - self._schedule["variance_updates"]
        for run in block.runs:
            run.update_moments(stale_steps)
        self._apply_floor(stale_steps)
        for run in block.runs:
            run.descend()
        return True

    def _step_on_compressed_gradient(self, block: Block) -> bool:
        if not self._channel.compress(block.work):
            return False
        for run in block.runs:
            run.mask("work")
            run.exp_avg.lerp_(run.work, 1 - run.beta(0))
            run.descend()
        return True

    def _step_alone(self, block: Block) -> bool:
        if not self.check_local_steps:
            if not is_usable(block.work):
                block.work.zero_()
        elif not self._channel.all_usable(block.work):
            return False
        for run in block.runs:
            run.exp_avg.lerp_(run.work, 1 - run.beta(0))
            run.descend()
            summed_rate = run.states[0].get("summed_rate", 0.0) + run.step_size
            for state in run.states:
                state["summed_rate"] = summed_rate
        self._schedule["steps_apart"] += 1
        return True

    def _step_and_meet(self, block: Block) -> bool:
        for run in block.runs:
            run.direction(run.work.lerp_(run.exp_avg, run.beta(0)))
            run.scratch.mul_(-float(run.group["lr"]))
        return self._meet(block, stepping=True)

    def _meet(self, block: Block, stepping: bool) -> bool:
        """Replace each rank's move since the anchor, and the one in `scratch`, by their mean."""
        if not self.in_sync:
            for run in block.runs:
                moved = torch._foreach_sub(run.weights, run.each["anchor"])
                torch._foreach_add_(run.each["scratch"], moved)
        # Times the denominator, a move is a sum of momenta, which compress better.
        if not self._channel.compress(block.scratch.mul_(block.denominator)):
            return False
        for run in block.runs:
            run.mask("scratch")
            rate = run.states[0].get("summed_rate", 0.0) + (run.step_size if stepping else 0.0)
            if rate:
                torch.div(run.scratch, -rate, out=run.exp_avg)
                run.anchor.addcdiv_(run.scratch, run.denominator)
            elif stepping:  # nothing moved, so the mean says nothing about the momentum
                run.exp_avg.copy_(run.work)
            torch._foreach_copy_(run.weights, run.each["anchor"])
            for state in run.states:
                state["summed_rate"] = 0.0
        self._schedule["steps_apart"] = 0
        return True

    def _after_step(self) -> None:
        schedule = self._schedule
        if self.phase == "local":
            schedule["local_steps"] += 1
            if schedule["local_steps"] % self.local_step_scaler == 0:
                longer = 2 * schedule["sync_interval"]
                schedule["sync_interval"] = min(longer, int(self.local_step_clipper))
            return
        if self.steps % schedule["variance_interval"] == 0:
            schedule["variance_updates"] += 1
            if schedule["variance_updates"] % self.var_update_scaler == 0:
                schedule["variance_interval"] *= 2
        freezing = self.steps > self.var_freeze_step
        starting = self.phase == "warm-up" and (freezing or schedule["variance_interval"] > 1)
        if starting:
            self._start_compressing()
        if freezing or (starting and not self.variance_floor):
            self._report_floor()
        if freezing:
            schedule["sync_interval"] = 1
            self.reducer.reset()  # its errors are gradients, and from now on it is given moves
            _drop_anchor(self._main)


def _drop_anchor(block: Block) -> None:
    """Note where the replicas agree. They return to here, so that they agree to the last bit."""
    for run in block.runs:
        torch._foreach_copy_(run.each["anchor"], run.weights)
