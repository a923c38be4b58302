"""The exercises of the lesson on training across the internet."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from collab.communication import Communicator
from collab.exercises.exercise import Exercise


def outer_step(
    comm: Communicator, weights: Tensor, anchor: Tensor, momentum: Tensor
) -> tuple[Tensor, Tensor]:
    moved = comm.allreduce(anchor - weights, "mean")
    momentum = 0.9 * momentum + moved
    return anchor - 0.7 * (moved + 0.9 * momentum), momentum


def replicas(comm: Communicator, seed: int) -> Iterator[tuple[Any, ...]]:
    generator = torch.Generator().manual_seed(seed)
    for size in (4, 4000):
        rows = torch.randn(comm.size + 2, size, generator=generator).to(comm.device)
        yield tuple(rows[row].clone() for row in (comm.rank, -2, -1))


OUTER_STEP = Exercise(
    "outer-step",
    outer_step,
    replicas,
    hint="Δ is the anchor minus the weights, averaged. Update the momentum first, and then use it.",
    fewer_rounds="The anchor and the momentum are the same on all ranks, so one allreduce will do.",
    fewer_bytes="Only Δ differs between the ranks, and only its mean is needed.",
)


def sender_mean(comm: Communicator, values: Tensor, indices: Tensor, size: int) -> Tensor:
    all_values, all_indices = comm.allgather(values).flatten(), comm.allgather(indices).flatten()
    sums = values.new_zeros(size).index_add_(0, all_indices, all_values)
    return sums / all_indices.bincount(minlength=size).clamp(min=1)


def coefficients(comm: Communicator, seed: int) -> Iterator[tuple[Any, ...]]:
    generator = torch.Generator().manual_seed(seed + comm.rank)
    for size, kept in ((8, 3), (4096, 32)):
        # From among the lowest frequencies, so that the ranks' choices overlap.
        indices = torch.randperm(kept + 2, generator=generator)[:kept]
        values = torch.randn(kept, generator=generator)
        yield values.to(comm.device), indices.to(comm.device), size


SENDER_MEAN = Exercise(
    "sender-mean",
    sender_mean,
    coefficients,
    hint="Divide each sum by the number of ranks that sent that index, and leave the rest at zero.",
    fewer_rounds="Two allgathers will do: one for the values and one for the indices.",
    fewer_bytes="An allreduce sends the zeros too. Gather only what was chosen.",
)
