"""Which part of which whole parameter a rank holds, read from the wrappers of its model."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from collab.communication import Communicator
from collab.parallel.expert import ExpertParallel
from collab.parallel.pipeline.runner import Pipeline
from collab.training.zero.parameter import shard_of


class Part(NamedTuple):
    name: str  # in the whole model, provided that a pipeline's stages keep their layers' names
    param: nn.Parameter
    owners: tuple[Communicator, ...]  # whose other ranks hold other parameters: stages, experts
    split: tuple[int, Communicator] | None  # the dimension that is cut into slices, and among whom

    @property
    def trained(self) -> Tensor:
        """What has the gradient: the parameter, or under ZeRO this rank's shard of it."""
        return shard_of.get(self.param, self.param)

    @property
    def among(self) -> tuple[Communicator, ...]:
        """Along these the ranks hold different things, outermost first. Along others, replicas."""
        slices = self.split[1:] if self.split else ()
        shards = (shard_of[self.param]._whole.comm,) if self.param in shard_of else ()
        return *self.owners, *slices, *shards

    def whole(self, values: Tensor) -> Tensor:
        """Put together the ranks' `trained`, or its gradient, as a new tensor in host memory."""
        values = values.detach()
        if (shard := shard_of.get(self.param)) is not None:
            padded = shard._whole.comm.allgather(values).flatten()
            values = padded[: self.param.numel()].view(self.param.shape)
        if self.split:
            dim, comm = self.split
            values = torch.cat(comm.allgather(values).unbind(), dim)
        return values.to("cpu", copy=True)


def parts_of(
    module: nn.Module, prefix: str = "", owners: tuple[Communicator, ...] = ()
) -> Iterator[Part]:
    """A part for each name of a parameter, so a tied one comes more than once."""
    if getattr(module, "_is_wrapper", False) or isinstance(module, DistributedDataParallel):
        yield from parts_of(module.module, prefix, owners)  # type: ignore[arg-type]
    elif isinstance(module, Pipeline):
        for chunk in module.chunks:
            yield from parts_of(chunk, prefix, (*owners, module.comm))
    elif isinstance(module, ExpertParallel):
        yield from parts_of(module.router, f"{prefix}router.", owners)
        for number, expert in enumerate(module.experts, module.first):
            yield from parts_of(expert, f"{prefix}experts.{number}.", (*owners, module.comm))
    else:
        splits = module.splits() if hasattr(type(module), "splits") else {}  # type: ignore[operator]
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            yield Part(prefix + name, param, owners, splits.get(name))
        for name, child in module.named_children():
            yield from parts_of(child, f"{prefix}{name}.", owners)
