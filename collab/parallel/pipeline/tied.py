"""Weights that several stages share, as a language model's first and last often do."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from collab.communication import Communicator
from collab.training.zero.module import ShardedModule
from collab.training.zero.parameter import ShardedParameter


class Tie(NamedTuple):
    weight: Tensor  # this rank's copy, or under ZeRO its shard of that
    comm: Communicator  # the ranks that have one


def tie(weights: Mapping[str, Tensor], stage: nn.Module, comm: Communicator) -> dict[str, Tie]:
    """Group the ranks that give the same name, and give them all the values of the first."""
    own = {str(name): _trained(name, weight, stage) for name, weight in weights.items()}
    text = np.frombuffer(bytearray(json.dumps(list(own)).encode()), np.uint8)
    names = [json.loads(each.tobytes()) for each in comm._unrecorded.allgatherv(text)]
    ties = {}
    for name in sorted(set().union(*names)) if comm.size > 1 else ():
        holders = [rank for rank, theirs in enumerate(names) if name in theirs]
        if len(holders) == 1:
            raise ValueError(
                f"only rank {holders[0]} has a tied weight called {name!r}: every rank with a "
                "copy must pass it, under the same name"
            )
        if group := comm.subgroup(holders, f"tied {name}"):
            group.broadcast(own[name].detach())
            ties[name] = Tie(own[name], group)
    return ties


def _sharded(weight: Tensor, stage: nn.Module) -> ShardedParameter | None:
    wrappers = (part for part in stage.modules() if isinstance(part, ShardedModule))
    return next(filter(None, (wrapper.registry.find(weight) for wrapper in wrappers)), None)


def _trained(name: str, weight: Tensor, stage: nn.Module) -> Tensor:
    if entry := _sharded(weight, stage):
        return entry.shard
    if not any(weight is param for param in stage.parameters()):
        raise ValueError(f"the tied weight {name!r} is not a parameter of this rank's stage")
    return weight


@contextmanager
def summed(ties: Mapping[str, Tie], stage: nn.Module) -> Iterator[None]:
    """Give every copy the sum of the gradients that the copies get in this block."""

    def due() -> Iterator[Tie]:
        for each in ties.values():
            # Under no_sync, ZeRO keeps a whole gradient aside, and drops it if the shard's changes.
            is_kept = (entry := _sharded(each.weight, stage)) and entry.param.grad is not None
            if each.weight.requires_grad and torch.is_grad_enabled() and not is_kept:
                yield each

    for weight, comm in due():
        if comm.rank > 0:  # all copies have the gradient of earlier steps, which counts once
            weight.grad = None
    yield
    for weight, comm in due():
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
        comm.allreduce(weight.grad)
