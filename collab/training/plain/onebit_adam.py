"""1-bit Adam (Tang and others, 2021). The full version is `training.OneBitAdam`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from collab.communication import Communicator
from collab.compression import CompressedAllreduce, OneBit


class OneBitAdam:
    """Adam for `freeze_step` steps. Then the variance is frozen and the momentum is compressed.

    It takes this rank's own gradients, and treats all the parameters as one vector.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        comm: Communicator,
        *,
        lr: float,
        freeze_step: int,
        variance_floor: float = 0.1,
    ) -> None:
        self.params: list[Any] = list(params)
        self.comm, self.lr, self.steps = comm, lr, 0
        self.freeze_step, self.variance_floor = freeze_step, variance_floor
        self.m = torch.zeros_like(parameters_to_vector(self.params))  # the momentum
        self.v = torch.zeros_like(self.m)  # the variance
        self.one_bit_mean = CompressedAllreduce(comm, OneBit())  # with error feedback

    @torch.no_grad()
    def step(self) -> None:
        self.steps += 1
        g = parameters_to_vector(param.grad for param in self.params)
        if self.steps <= self.freeze_step:  # the warm-up
            self.comm.allreduce(g, "mean")
            self.m = 0.9 * self.m + 0.1 * g
            self.v = 0.999 * self.v + 0.001 * g * g
            self.root = (self.v / (1 - 0.999**self.steps)).sqrt()  # corrected for starting at zero
        else:
            self.m = self.one_bit_mean(0.9 * self.m + 0.1 * g)

        update = self.m / (1 - 0.9**self.steps) / (self.root + 1e-8)
        vector_to_parameters(parameters_to_vector(self.params) - self.lr * update, self.params)

        if self.steps == self.freeze_step:
            self.root = self.root.clamp(min=self.variance_floor * self.root.mean())
