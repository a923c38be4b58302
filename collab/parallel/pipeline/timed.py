"""A stage that waits in place of computing, so that two cores can show many stages at once."""

import time
from typing import Any

import torch
from torch import Tensor, nn

from collab.communication import Communicator
from collab.costs.units import format_seconds, parse_seconds


class TimedStage(nn.Module):
    """Multiplies its input by one weight, and sleeps for the stated times, such as "10 ms".

    `backward` is the whole pass, by default twice `forward`. Half of it is the weight's gradient.
    The messages and the gradients are real.
    """

    def __init__(
        self, comm: Communicator, forward: str | float, backward: str | float | None = None
    ) -> None:
        super().__init__()
        self.comm, self.forward_seconds = comm, parse_seconds(forward)
        self.backward_seconds = parse_seconds(
            2 * self.forward_seconds if backward is None else backward
        )
        self.weight = nn.Parameter(torch.ones((), device=comm.device))

    def forward(self, x: Tensor) -> Tensor:
        self._wait(self.forward_seconds)
        # An input that needs no gradient, as the first stage's, leaves all the work to the weight.
        seconds = self.backward_seconds / (2 if x.requires_grad else 1)
        return _Slow.apply(x, self._wait, seconds) * _Slow.apply(self.weight, self._wait, seconds)

    def _wait(self, seconds: float) -> None:
        with self.comm.log.span("stated wait"):  # by which the plots know to say so
            time.sleep(seconds)

    def extra_repr(self) -> str:
        forward, backward = map(format_seconds, (self.forward_seconds, self.backward_seconds))
        return f"waits {forward} forward and {backward} backward"


class _Slow(torch.autograd.Function):
    """Changes nothing, and takes its time over the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, wait: Any, seconds: float) -> Tensor:
        ctx.wait, ctx.seconds = wait, seconds
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        ctx.wait(ctx.seconds)
        return gradient, None, None
