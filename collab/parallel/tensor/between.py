"""Norms and dropout: the layers between the split ones, which go wrong without a word."""

from functools import partial

import torch
from torch import Tensor, nn

from collab.communication import Communicator
from collab.compression.compressor import require_communicator
from collab.parallel.tensor.slices import keep
from collab.training.operators import replicate


class SequenceParallel(nn.Module):
    """A norm that every rank keeps whole, but applies only to its own tokens, or its own heads.

    So a rank finds only a part of each parameter's gradient, and backward sums the parts.
    """

    def __init__(self, norm: nn.Module, comm: Communicator) -> None:
        super().__init__()
        require_communicator(comm, "second")
        if [*norm.children(), *norm.buffers()]:
            raise TypeError(
                "this takes one layer that treats each token by itself, such as LayerNorm or "
                f"RMSNorm, and a {type(norm).__name__} has buffers or layers inside it"
            )
        self.comm, self._norm_with = comm, partial(torch.func.functional_call, norm)
        for name, _ in norm.named_parameters():
            self.register_parameter(name, keep(norm, name, comm, dim=None))

    def forward(self, x: Tensor) -> Tensor:
        return self._norm_with({k: replicate(p, self.comm) for k, p in self.named_parameters()}, x)


class ParallelDropout(nn.Dropout):
    """Dropout whose masks differ between the ranks if `sharded`, and are the same if not.

    Activations that all ranks hold alike must stay alike. Slices of one activation must not
    repeat one mask. torch's own dropout gets one of the two wrong, however the ranks are seeded.
    """

    def __init__(self, p: float, comm: Communicator, *, sharded: bool) -> None:
        super().__init__(p)
        require_communicator(comm, "second")
        self.comm, self.sharded = comm, sharded

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        # The seed comes from torch's generator, so `manual_seed` repeats a run, and activation
        # checkpointing finds the same mask again. The world's rank tells like-seeded ranks apart.
        seed = torch.randint(2**62, (), device="cpu") + self.comm._group.members[self.comm.rank]
        if not self.sharded:
            self.comm._control.broadcast(seed)
        generator = torch.Generator(x.device).manual_seed(int(seed))
        kept = torch.rand(x.shape, generator=generator, device=x.device) >= self.p
        return x * kept / (1 - self.p or 1)
