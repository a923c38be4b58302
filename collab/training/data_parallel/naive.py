"""The simplest data parallelism that is right: finish backward, then reduce each gradient."""

import numpy as np
import torch
from torch import nn

from collab.communication import Communicator
from collab.torch_private import after_backward, backward_id
from collab.training import owners
from collab.training.data_parallel.replica import Averager, Replica


class NaiveDataParallel(Replica):
    """One blocking allreduce for each parameter, after the backward pass.

    It pays the link's latency for every tensor and overlaps nothing: the baseline for
    `DataParallel`. Sparse gradients become dense.
    """

    def __init__(self, module: nn.Module, comm: Communicator) -> None:
        module = owners.unwrapped(module, comm)
        super().__init__(module, _OneByOne(module, comm, type(self).__name__))


class _OneByOne(Averager):
    _backward = None

    def on_gradient(self, number: int) -> None:
        if (backward := backward_id()) != self._backward:
            self._backward = backward
            after_backward(self._average)

    @torch.no_grad()
    def _average(self) -> None:
        params = [param for param in self.params if param.requires_grad]
        # Ranks may have used different parameters, but they must all make the same calls.
        lacking = [at for at, param in enumerate(params) if param.grad is None]
        with self.comm.uninterrupted():
            own = np.array(lacking + self.news_of_updates(), np.int32)
            news = [row.tolist() for row in self.comm._control.allgatherv(own)]
            self.mend_drift(news)
        unused = set.intersection(*map(set, news))
        for at, param in enumerate(params):
            if at not in unused:
                param.grad = (
                    torch.zeros_like(param) if param.grad is None else param.grad.to_dense()
                )
                self.comm.allreduce(param.grad, "mean")
