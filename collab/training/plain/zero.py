"""ZeRO's three stages (Rajbhandari and others, 2020). Each rank owns a shard of every parameter.

The full versions are `training.ShardedOptimizer` and `training.ShardedDataParallel`.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from collab.communication import Communicator


def into_shards(tensor: Any, n: int) -> Tensor:
    """A copy as n equal rows, padded with zeros. Row r is rank r's shard."""
    flat = tensor.detach().flatten()
    return nn.functional.pad(flat, (0, -len(flat) % n)).view(n, -1)


def from_shards(rows: Tensor, shape: torch.Size) -> Tensor:
    """The rows seen as the tensor again, without the padding. Nothing is copied."""
    return rows.view(-1)[: shape.numel()].view(shape)


class Zero1:
    """Stage 1: an optimizer that keeps state for this rank's shards only.

    It takes this rank's own gradients. `optimizer` is a class such as `torch.optim.Adam`.
    """

    def __init__(
        self, params: Iterable[Tensor], comm: Communicator, optimizer: Callable, **options: Any
    ) -> None:
        self.comm = comm
        self.rows = {param: into_shards(param, comm.size) for param in params}
        self.shards = {}
        for param, rows in self.rows.items():
            # A parameter, its rows and its shard are three views of the same memory.
            param.data = from_shards(rows, param.shape)
            self.shards[param] = nn.Parameter(rows[comm.rank])
        self.optimizer = optimizer(self.shards.values(), **options)

    def scatter_gradient(self, param: Tensor) -> None:
        """Trade this rank's whole gradient for one shard of the mean gradient."""
        mean = self.comm.reduce_scatter(into_shards(param.grad, self.comm.size), "mean")
        shard = self.shards[param]
        shard.grad = mean if shard.grad is None else shard.grad + mean
        param.grad = None

    def update_and_gather(self) -> None:
        self.optimizer.step()
        for param, shard in self.shards.items():
            self.comm.allgather(shard.detach(), out=self.rows[param])

    def step(self) -> None:
        for param in self.shards:
            self.scatter_gradient(param)
        self.update_and_gather()

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()


class Zero2(Zero1):
    """Stage 2: each gradient is scattered as backward makes it, so they never exist together."""

    def __init__(
        self, params: Iterable[Tensor], comm: Communicator, optimizer: Callable, **options: Any
    ) -> None:
        super().__init__(params, comm, optimizer, **options)
        for param in self.shards:
            param.register_post_accumulate_grad_hook(self.scatter_gradient)

    def step(self) -> None:
        self.update_and_gather()


class Gather(torch.autograd.Function):
    """From this rank's shard to all the rows. The gradient goes the opposite way."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, comm: Communicator) -> Tensor:
        ctx.comm = comm
        return comm.allgather(shard)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.comm.reduce_scatter(gradient, "mean"), None


class Zero3(nn.Module):
    """Stage 3: a layer that keeps only its shards, and borrows the rest while it computes.

    Wrap each layer of a model. Its `parameters()` are then the shards, for an ordinary optimizer.
    """

    def __init__(self, layer: nn.Module, comm: Communicator) -> None:
        super().__init__()
        self.layer, self.comm = layer, comm
        self.shapes = {name: param.shape for name, param in layer.named_parameters()}
        for param in layer.parameters():
            param.data = into_shards(param, comm.size)[comm.rank].clone()

    def forward(self, x: Tensor) -> Tensor:
        weights, shard_at = {}, {}
        for name, shard in self.layer.named_parameters():
            weights[name] = from_shards(Gather.apply(shard, self.comm), self.shapes[name])
            shard_at[weights[name].untyped_storage().data_ptr()] = shard

        # Autograd would keep the weights for backward, and nothing would be freed. So in place
        # of a weight, or of a view such as its transpose, it gets a note of how to make it again.
        def save(tensor: Tensor) -> Any:
            shard = shard_at.get(tensor.untyped_storage().data_ptr())
            if shard is None:
                return tensor.detach()  # an activation
            return shard, (tensor.shape, tensor.stride(), tensor.storage_offset())

        def load(saved: Any) -> Tensor:
            if isinstance(saved, Tensor):
                return saved
            shard, view = saved
            return self.comm.allgather(shard).as_strided(*view)

        with torch.autograd.graph.saved_tensors_hooks(save, load):
            return torch.func.functional_call(self.layer, weights, x)  # which are freed on return
