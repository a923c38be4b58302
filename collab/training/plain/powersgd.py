"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019). The full version is `compression.PowerSGD`."""

import torch
from torch import Tensor

from collab.communication import Communicator


class PowerSGD:
    """Averages one parameter's gradient over the ranks as P @ Q.T, of two thin matrices.

    `rank` is the number of their columns, and has nothing to do with `comm.rank`.
    """

    def __init__(self, param: Tensor, comm: Communicator, rank: int = 4) -> None:
        self.comm = comm
        rows, columns = len(param), param.numel() // len(param)
        self.worth_it = (rows + columns) * rank < rows * columns  # never for a vector
        self.error = param.new_zeros(rows, columns)
        same_everywhere = torch.Generator().manual_seed(0)
        self.Q = torch.randn(columns, rank, generator=same_everywhere).to(self.error)

    def __call__(self, gradient: Tensor) -> Tensor:
        """Overwrite `gradient` with the approximate mean."""
        if not self.worth_it:
            return self.comm.allreduce(gradient, "mean")
        M = gradient.flatten(1) + self.error

        # One step of the power iteration, from the last call's Q. Both products are linear in M,
        # so the mean of the ranks' products is the product with the ranks' mean.
        P = self.comm.allreduce(M @ self.Q, "mean")
        P = torch.linalg.qr(P).Q  # the same directions, at right angles and of length 1
        my_Q = M.T @ P
        self.Q = self.comm.allreduce(my_Q.clone(), "mean")

        self.error = M - P @ my_Q.T  # what lies outside those directions waits for a later call
        return gradient.copy_((P @ self.Q.T).view_as(gradient))
