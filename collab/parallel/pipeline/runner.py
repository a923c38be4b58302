"""Pipeline parallelism: each rank has some layers, and micro-batches flow through them."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from collab.arguments import require_count
from collab.communication import Communicator
from collab.compression.compressor import require_communicator
from collab.parallel.pipeline import batches, schedules, tied as ties
from collab.parallel.pipeline.actions import Action
from collab.parallel.pipeline.backward import Pass
from collab.parallel.pipeline.messages import Messages, Routes
from collab.training.backward import keep_backward_on_this_thread


class Pipeline(nn.Module):
    """Runs a model whose stages are on the ranks of `comm`, in order. All ranks make it together.

    `stage` is this rank's module, or a list of its chunks: of p ranks, chunk c of rank r is stage
    c·p + r. A stage returns a tensor or a tuple of them, which are the next one's arguments.
    `schedule` is a name, or a list of actions for each rank. `tied` is this rank's copy of a
    weight that other stages have too, or a dict of such by name.
    """

    def __init__(
        self,
        stage: nn.Module | Sequence[nn.Module],
        comm: Communicator,
        *,
        schedule: Any = "1f1b",
        microbatches: int,
        tied: Tensor | Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        require_communicator(comm, "second")
        self.comm, self.chunks = comm, _as_chunks(stage)
        self.microbatches = require_count("microbatches", microbatches)
        self.schedule = _agreed(schedule, comm, self.microbatches, len(self.chunks))
        tied = {"weight": tied} if isinstance(tied, Tensor) else tied or {}
        self.tied = ties.tie(tied, self.chunks, comm)
        self._actions = list(self.schedule[comm.rank])
        self._routes = Routes(self.schedule, comm.rank)
        self._wrappers: list[list[Any]] = [
            [m for m in c.modules() if hasattr(m, "no_sync")] for c in self.chunks
        ]
        self._last_use = {w: a for a in self._actions for w in self._wrappers[a.chunk]}
        keep_backward_on_this_thread()
        # torch imports for seconds when it is first given a gradient. In a step, ranks would queue.
        torch.ones((), requires_grad=True).backward(torch.ones(()))

    def step(
        self,
        inputs: batches.Batch,
        targets: batches.Batch,
        loss: Callable[[Any, Any], Tensor],
        *,
        count: batches.Count = batches.terms,
    ) -> Tensor:
        """Add the gradients of the batch's mean loss to `.grad`, and return it on every rank.

        The first rank needs `inputs`, and the last `targets`. `loss(output, targets)` is the mean
        over a micro-batch, and `count(targets)` the number of terms in that mean.
        """
        comm, m = self.comm, self.microbatches
        batches.require_whole_batch(inputs, targets, m, comm)
        xs = batches.cut(inputs, m) if comm.rank == 0 else []
        if comm.rank == comm.size - 1:
            ys = batches.cut(targets, m)
            shares = batches.shares(ys, count)
        held: dict[Action, Pass] = {}  # activations, from an F until its B, or its W if it has one
        losses: dict[int, Tensor] = {}

        def forward(action: Action, received: list[Tensor] | None) -> None:
            i = action.microbatch
            now = held[action] = Pass(received or [], partial(messages.send, action.to("B")))
            args = batches.as_tensors("inputs", xs[i]) if received is None else now.inputs
            output = self.chunks[action.chunk](*args)
            if self._routes.target[action]:
                now.outputs = batches.as_tensors("a stage's output", output)
                messages.send(action, now.outputs)
            else:  # the last stage
                now.outputs, now.share = [batches.as_loss(loss(output, ys[i]))], shares[i]
                losses[i] = now.outputs[0].detach()

        def backward(action: Action, gradients: list[Tensor] | None) -> None:
            if action.to("W") in self._routes.target:
                with self._no_sync(action):
                    held[action.to("F")].backward_to_inputs(gradients)
            else:
                with self._no_sync(action, unless_last=True):
                    held.pop(action.to("F")).backward(gradients)

        def weights(action: Action, _: None) -> None:
            with self._no_sync(action):
                held[action.to("F")].weight_gradients()
            with self._no_sync(action, unless_last=True):
                held.pop(action.to("F")).accumulate()

        run: dict[str, Any] = {"F": forward, "B": backward, "W": weights}
        with ties.summed(self.tied, self.chunks), Messages(comm, self._routes) as messages:
            for action in self._actions:
                if action.kind == "F" or torch.is_grad_enabled():
                    received = messages.receive(action)
                    with comm.log.span(str(action)):
                        run[action.kind](action, received)
        return messages.from_last_rank(batches.mean(losses, shares) if losses else None)

    def _no_sync(self, action: Action, unless_last: bool = False) -> ExitStack:
        """Data-parallel wrappers only accumulate, until their last backward pass of the step."""
        stack = ExitStack()
        for wrapper in self._wrappers[action.chunk]:
            if not (unless_last and self._last_use[wrapper] == action):
                stack.enter_context(wrapper.no_sync())
        return stack


def _as_chunks(stage: Any) -> nn.ModuleList:
    chunks = list(stage) if isinstance(stage, list | tuple | nn.ModuleList) else [stage]
    if not chunks or not all(isinstance(chunk, nn.Module) for chunk in chunks):
        raise TypeError(f"stage must be a torch module or a list of them, not {stage!r:.60}")
    modules = nn.ModuleList(chunks)
    if any(isinstance(part, nn.parallel.DistributedDataParallel) for part in modules.modules()):
        raise TypeError(
            "torch's DistributedDataParallel expects a backward pass after each forward pass, and "
            "would average only some micro-batches: use collab.training.DataParallel"
        )
    return modules


def _agreed(schedule: Any, comm: Communicator, m: int, chunks: int) -> schedules.Schedule:
    """The schedule as data, once it is known to be sound, to fit, and to be every rank's."""
    if isinstance(schedule, str) and len(schedule.split()) == 1:
        plan = schedules.schedule(schedule, comm.size, m, chunks=chunks)
    else:
        plan = schedules.Schedule(schedule)
    if len(plan) != comm.size:
        raise ValueError(f"the schedule is for {len(plan)} ranks, but there are {comm.size}")
    plan.validate(m)
    if plan.chunks != chunks:
        raise ValueError(
            f"the schedule has {plan.chunks} chunks on each rank, but rank {comm.rank} has {chunks}"
        )
    words = f"{m} micro-batches, {chunks} chunks, schedule {zlib.crc32(repr(plan).encode()):x}"
    comm._unrecorded.allgather(np.empty(0), signature=words)
    return plan
