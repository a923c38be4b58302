"""1-bit Adam (Tang et al., 2021)."""

from typing import Any

from torch.optim.optimizer import ParamsT

from collab.communication import Communicator
from collab.training.optimizers import fused_step
from collab.training.optimizers.base import CompressedOptimizer
from collab.training.optimizers.blocks import Block


class OneBitAdam(CompressedOptimizer):
    """AdamW on exact mean gradients for `freeze_step` steps, and then on a compressed momentum.

    Error feedback needs an update that is linear in what is sent. Adam's is not, because of the
    variance, so the variance is frozen when the warm-up ends.

    Further keywords: `lr=1e-3`, `betas=(0.9, 0.999)`, `eps=1e-8`, `weight_decay=0`,
    `bias_correction=True`, `eps_inside_sqrt=False`, `variance_floor=0.1`, `reducer="1bit"`,
    `max_skips=25`, `comm_backend_name=None` and `cuda_aware=False`.
    """

    def __init__(
        self, params: ParamsT, comm: Communicator, *, freeze_step: int, **options: Any
    ) -> None:
        self.freeze_step = freeze_step
        super().__init__(params, comm, {"freeze_step": freeze_step}, {}, **options)

    @property
    def _leaves_gradients(self) -> bool:
        scaled = any(getattr(self, name, None) is not None for name in ("grad_scale", "found_inf"))
        return self.phase != "warm-up" and not scaled and fused_step.suits(self._main, self.reducer)

    def _compressed_step(self, block: Block) -> bool:
        if fused_step.suits(block, self.reducer):  # what follows, in three passes over memory
            return fused_step.take(block, self.reducer, not self._leaves_gradients, self._watched)
        for segment in block.segments:
            segment.work.lerp_(
                segment.exp_avg, segment.beta(0)
            )  # the gradient becomes this rank's momentum
        if not self._channel.compress(block.work):
            return False
        for segment in block.segments:
            segment.mask("work")
            segment.exp_avg.copy_(segment.work)
            segment.descend()
        return True

    def _after_step(self) -> None:
        if self.phase == "warm-up" and self.steps >= self.freeze_step:
            self._start_compressing()
            self._report_floor()
