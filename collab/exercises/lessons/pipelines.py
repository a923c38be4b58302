"""The exercises of the lesson on pipelines."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from collab.communication import Communicator
from collab.exercises.exercise import Exercise
from collab.parallel.pipeline.runner import Pipeline
from collab.parallel.pipeline.schedules import Schedule

Row = Callable[[int, int, int], Any]  # a rank's actions, from (rank, p, m)


def gpipe_by_hand(comm: Communicator, stage: nn.Module, x: Tensor, y: Tensor, m: int) -> None:
    first, last, held = comm.rank == 0, comm.rank == comm.size - 1, []
    for rows, targets in zip(x.chunk(m), y.chunk(m), strict=True):
        if not first:
            rows = comm.recv(torch.empty_like(rows), comm.rank - 1).requires_grad_()
        output = stage(rows)
        if not last:
            comm.send(output.detach(), comm.rank + 1)
        held.append((rows, mse_loss(output, targets) / m if last else output))
    for rows, output in held:
        output.backward(None if last else comm.recv(torch.empty_like(output), comm.rank + 1))
        if not first:
            comm.send(rows.grad, comm.rank - 1)


def two_at_a_time(rank: int, p: int, m: int) -> list[str]:
    if rank == p - 1:  # answer each at once
        row = [(kind, i) for i in range(m) for kind in "FB"]
    elif rank == 0:  # replace each as soon as it is back
        row = [("F", 0), ("F", 1)] + [x for i in range(m) for x in (("B", i), ("F", i + 2))]
    else:  # let both pass one way, and then both the other
        row = [(kind, i + j) for i in range(0, m, 2) for kind in "FB" for j in (0, 1)]
    return [f"{kind}{i}" for kind, i in row if i < m]


def far_apart(rank: int, p: int, m: int) -> list[str]:
    ahead = 2 * (p - rank - 1)
    row = [f"F{i}" for i in range(min(ahead, m))]
    for i in range(m):
        row += [f"F{i + ahead}"] * (i + ahead < m) + [f"B{i}"]
    return row


class Target(NamedTuple):
    """The most that a schedule may cost, when F takes 1, B takes 2 and a message `transfer`."""

    held: list[int]
    duration: float
    transfer: float


def _plan(row: Row, p: int, m: int) -> Schedule:
    return Schedule([row(rank, p, m) for rank in range(p)])


def _train(
    row: Row, comm: Communicator, stage: nn.Module, x: Tensor, y: Tensor, m: int, target: Target
) -> Tensor:
    """Hold a schedule to its target, and then run a step by it."""
    plan = _plan(row, comm.size, m)
    plan.validate(m)
    for rank, (held, most) in enumerate(zip(plan.held(), target.held, strict=True)):
        if held > most:
            raise ValueError(f"rank {rank} holds {held} of {m} micro-batches, and {most} will do")
    if (duration := plan.duration(transfer=target.transfer)) > target.duration:
        raise ValueError(
            f"a step of {m} micro-batches takes {duration:g}, and {target.duration:g} will do"
        )
    return Pipeline(stage, comm, schedule=plan, microbatches=m).step(x, y, mse_loss)


def _steps(comm: Communicator, seed: int) -> Iterator[tuple[nn.Module, Tensor, Tensor, int]]:
    for m in (3, 12):
        with torch.random.fork_rng(devices=[]):  # the learner's own random numbers stay as they are
            torch.default_generator.manual_seed(seed)
            x, y = torch.randn(2, 24, 16).to(comm.device)
            stages = [nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(comm.size)]
        yield stages[comm.rank].to(comm.device), x, y, m


def _with_target(
    row: Row, transfer: float, most: Callable[[int, int], int], comm: Communicator, seed: int
) -> Iterator[Any]:
    """`most(rank, p)` is how many micro-batches a rank may hold."""
    for stage, x, y, m in _steps(comm, seed):
        plan = _plan(row, comm.size, m)
        held = [most(rank, comm.size) for rank in range(comm.size)]
        yield stage, x, y, m, Target(held, plan.duration(transfer=transfer), transfer)


GPIPE_BY_HAND = Exercise(
    "gpipe-by-hand",
    gpipe_by_hand,
    _steps,
    allowed=[],
    hint="Each micro-batch's loss is a mean, and the batch's loss is the mean of those.",
    fewer_rounds="Send every micro-batch forward before you wait for the first gradient.",
    fewer_bytes="Pass each micro-batch on as soon as it is ready, so that the links work at once.",
)
TWO_AT_A_TIME = Exercise(
    "two-at-a-time",
    two_at_a_time,
    partial(_with_target, two_at_a_time, 0, lambda rank, p: 2),
    call=_train,
    rounds=math.inf,
    bytes=math.inf,
)
FAR_APART = Exercise(
    "far-apart",
    far_apart,
    partial(_with_target, far_apart, 1.5, lambda rank, p: 2 * (p - rank) - 1),
    call=_train,
    rounds=math.inf,
    bytes=math.inf,
)
