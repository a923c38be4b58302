"""0/1 Adam (Lu et al., 2022)."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from collab.communication import Communicator
from collab.torch_private import foreach
from collab.training.optimizers.base import CompressedOptimizer
from collab.training.optimizers.blocks import Block, is_usable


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
        comm: Communicator,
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
            for segment in self._main.segments:
                segment.begin(self.steps)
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

    @property
    def _sends_nothing(self) -> bool:
        if self.check_local_steps or self.phase != "local":
            return False
        return bool((self.steps + 1) % self._schedule["sync_interval"])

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
        for segment in block.segments:
            segment.update_moments(stale_steps)
        self._apply_floor(stale_steps)
        for segment in block.segments:
            segment.descend()
        return True

    def _step_on_compressed_gradient(self, block: Block) -> bool:
        if not self._channel.compress(block.work):
            return False
        for segment in block.segments:
            segment.mask("work")
            segment.exp_avg.lerp_(segment.work, 1 - segment.beta(0))
            segment.descend()
        return True

    def _step_alone(self, block: Block) -> bool:
        if not self.check_local_steps:
            if not is_usable(block.work):
                block.work.zero_()
        elif not self._channel.all_usable(block.work):
            return False
        for segment in block.segments:
            segment.exp_avg.lerp_(segment.work, 1 - segment.beta(0))
            segment.descend()
            summed_rate = segment.states[0].get("summed_rate", 0.0) + segment.step_size
            for state in segment.states:
                state["summed_rate"] = summed_rate
        self._schedule["steps_apart"] += 1
        return True

    def _step_and_meet(self, block: Block) -> bool:
        for segment in block.segments:
            segment.direction(segment.work.lerp_(segment.exp_avg, segment.beta(0)))
            segment.scratch.mul_(-float(segment.group["lr"]))
        return self._meet(block, stepping=True)

    def _meet(self, block: Block, stepping: bool) -> bool:
        """Replace each rank's move since the anchor, and the one in `scratch`, by their mean."""
        if not self.in_sync:
            for segment in block.segments:
                moved = foreach.sub(segment.weights, segment.each["anchor"])
                foreach.add_(segment.each["scratch"], moved)
        # Times the denominator, a move is a sum of momenta, which compress better.
        if not self._channel.compress(block.scratch.mul_(block.denominator)):
            return False
        for segment in block.segments:
            segment.mask("scratch")
            rate = segment.states[0].get("summed_rate", 0.0) + (
                segment.step_size if stepping else 0.0
            )
            if rate:
                torch.div(segment.scratch, -rate, out=segment.exp_avg)
                segment.anchor.addcdiv_(segment.scratch, segment.denominator)
            elif stepping:  # nothing moved, so the mean says nothing about the momentum
                segment.exp_avg.copy_(segment.work)
            foreach.copy_(segment.weights, segment.each["anchor"])
            for state in segment.states:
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
    for segment in block.segments:
        foreach.copy_(segment.each["anchor"], segment.weights)
