"""Tensor parallelism: each rank keeps a slice of a linear layer's weight.

A column layer and then a row layer compute what two whole layers do, with one allreduce forward
and one backward. Between them each rank has its own features, which suits whatever treats a
feature or a head by itself. Before and after them all ranks hold the same activations, and go on
to compute the same loss.

With `sequence_parallel`, a rank holds only its own tokens before and after the pair. Each
allreduce falls into its two halves, a reduce-scatter and an allgather, so the bytes stay the same.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from collab.communication import Communicator
from collab.parallel.tensor.slices import SplitLayer, Splits, keep, require_divisible
from collab.training.operators import allgather, allreduce, reduce_scatter, replicate


class ColumnParallel(SplitLayer):
    """Keeps a slice of `linear`'s output features: (..., in) to (..., out / ranks).

    With `sequence_parallel`: (..., tokens / ranks, in) to (..., tokens, out / ranks).
    """

    def __init__(
        self, linear: nn.Linear, comm: Communicator, *, sequence_parallel: bool = False
    ) -> None:
        super().__init__(linear, nn.Linear, comm, sequence_parallel)
        require_divisible(linear.out_features, "output features", comm.size)
        self.weight = keep(linear, "weight", comm, dim=0)
        self.bias = keep(linear, "bias", comm, dim=0)

    def forward(self, x: Tensor) -> Tensor:
        # Each rank's features give a part of the gradient of x, and both of these sum the parts.
        x = gather_tokens(x, self.comm) if self.sequence_parallel else replicate(x, self.comm)
        return F.linear(x, self.weight, self.bias)

    def splits(self) -> Splits:
        return {name: (0, self.comm) for name, _ in self.named_parameters()}


class RowParallel(SplitLayer):
    """Keeps a slice of `linear`'s input features, and the bias: (..., in / ranks) to (..., out).

    With `sequence_parallel`: (..., tokens, in / ranks) to (..., tokens / ranks, out).
    """

    def __init__(
        self, linear: nn.Linear, comm: Communicator, *, sequence_parallel: bool = False
    ) -> None:
        super().__init__(linear, nn.Linear, comm, sequence_parallel)
        require_divisible(linear.in_features, "input features", comm.size)
        self.weight = keep(linear, "weight", comm, dim=1)
        self.bias = keep(linear, "bias", comm, dim=None)

    def forward(self, x: Tensor) -> Tensor:
        bias = self.bias
        # The bias must enter the sum once, so the other ranks add zero. Theirs still gets its
        # gradient, and from all tokens, since backward brings every rank the whole gradient of y.
        if bias is not None and self.comm.rank > 0:
            bias = bias - bias.detach()
        y = F.linear(x, self.weight, bias)
        if self.sequence_parallel:
            return sum_and_scatter_tokens(y, self.comm)
        return allreduce(y, self.comm, same_loss=True)

    def splits(self) -> Splits:
        return {"weight": (1, self.comm)}


def gather_tokens(x: Tensor, comm: Communicator) -> Tensor:
    """(..., tokens / ranks, width) to (..., tokens, width). Backward is the function below."""
    _require_tokens(x)
    return allgather(x, comm).movedim(0, -3).flatten(-3, -2)


def sum_and_scatter_tokens(x: Tensor, comm: Communicator) -> Tensor:
    """(..., tokens, width) to this rank's tokens of the ranks' sum. Backward is the one above."""
    _require_tokens(x)
    each = require_divisible(x.shape[-2], "tokens of a sequence", comm.size)
    return reduce_scatter(x.unflatten(-2, (comm.size, each)).movedim(-3, 0), comm)


def _require_tokens(x: Tensor) -> None:
    if x.ndim < 2:
        raise ValueError(f"sequence parallel takes (..., tokens, width), not {tuple(x.shape)}")
