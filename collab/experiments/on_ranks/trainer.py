"""Data-parallel training of a workload by one method. All of this runs on the ranks."""

import copy
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from collab.communication import Communicator
from collab.compression.registry import reduce_in_place
from collab.experiments.methods import LOCAL_STEPS, require_method
from collab.experiments.on_ranks import data, losses
from collab.experiments.on_ranks.batches import on_device
from collab.experiments.on_ranks.optimizers import make_method, make_scheduler
from collab.experiments.on_ranks.rates import set_rate
from collab.experiments.workloads import Workload
from collab.training import FreezeWarning

_ROUNDING = 1e-3  # of the distance travelled: replicas that are closer count as equal


class Task:
    """What all the runs of a sweep share: the methods, and this rank's part of the data."""

    def __init__(self, comm: Communicator, workload: Any, specs: dict[str, Any]) -> None:
        for label, spec in specs.items():  # the notebook could not see what a `Ref` stands for
            require_method(label, spec)
        if isinstance(workload, str):
            workload = Workload.named(workload)
        if not isinstance(workload, Workload):
            raise TypeError(f"the workload must be a name or a Workload, not {workload!r:.60}")
        self.comm, self.workload, self.specs = comm, workload, specs
        self.data = data.share(comm, workload, "data")
        self._parts = [self.data]
        if workload.held_out is not None:
            self._parts.append(data.share(comm, workload, "held_out"))
        self._to_evaluate = [part.to_evaluate() for part in self._parts]
        self._start: tuple[int, nn.Module] | None = None

    def remarks(self) -> tuple[list[str], list[str]]:
        """What to note about how the data is used, and what to warn of too."""
        doubts = [doubt for part in self._parts for doubt in part.doubts]
        if self.workload.loss is None:
            batch = on_device(self.data.example, self.comm.device)
            if unused := ", ".join(losses.unused_keys(batch, self.start(seed=0))):
                doubts.append(f"The model's forward does not name {unused}, which goes unused.")
        return [note for part in self._parts for note in part.notes], doubts

    def new_run(self, label: str, **options: Any) -> "TrainingRun":
        return TrainingRun(self, label, **options)

    def new_model(self, seed: int) -> nn.Module:
        return copy.deepcopy(self.start(seed)).train()

    def start(self, seed: int) -> nn.Module:
        """The untrained model for this seed, the same on every rank and for every method."""
        if self._start is None or self._start[0] != seed:
            torch.manual_seed(seed)
            source = self.workload.model
            model = source if isinstance(source, nn.Module) else source()
            if not isinstance(model, nn.Module):
                raise TypeError(f"the workload's model() gave {model!r:.60}, not a torch module")
            model = copy.deepcopy(model).to(self.comm.device)
            for tensor in (*model.parameters(), *model.buffers()):
                self.comm.broadcast(tensor.detach())
            self._start = seed, model
        return self._start[1]

    def score(self, model: nn.Module, batch: Any) -> losses.Scored:
        assert self._start is not None
        batch = on_device(batch, self.comm.device)
        return losses.score(model, batch, self.workload.loss, bare=self._start[1])

    @torch.no_grad()
    def evaluate(self, model: nn.Module) -> tuple[float, float, float]:
        """The training loss, and the held-out loss and accuracy, the same on every rank."""
        totals = np.zeros((3, 2))  # for each of the three, a sum and a count
        model.eval()
        for held_out, batches in enumerate(self._to_evaluate):
            for batch in batches:
                scored = self.score(model, batch)
                if weight := scored.weight:
                    totals[held_out] += float(scored.loss) * weight, weight
                if held_out:
                    totals[2] += scored.hits
        model.train()
        sums, counts = self.comm.allreduce(totals).T
        loss, held_out_loss, accuracy = (sums / np.where(counts, counts, math.nan)).tolist()
        return loss, held_out_loss, accuracy

    @contextmanager
    def isolated(self) -> Iterator[list[str]]:
        """Leave the user's random streams alone, and list what optimizers report at a freeze."""
        on_gpu = self.comm._shared.device.torch_generators()
        reports: list[str] = []
        show = warnings.showwarning

        def list_or_show(message: Any, category: type[Warning], *place: Any) -> None:
            if category is FreezeWarning:
                reports.append(str(message))
            else:
                show(message, category, *place)

        with torch.random.fork_rng(on_gpu), torch.enable_grad(), warnings.catch_warnings():
            warnings.simplefilter("always", FreezeWarning)
            warnings.showwarning = list_or_show  # type: ignore[assignment]
            yield reports


class TrainingRun:
    """One method from one seed. The seed alone decides the start and the batches.

    The rate follows the workload's schedule only if the run's length is given, as `steps`.
    """

    def __init__(
        self,
        task: Task,
        label: str,
        *,
        seed: int,
        warmup: int,
        local_steps: int = LOCAL_STEPS,
        lr: float | None = None,
        steps: int | None = None,
    ) -> None:
        self._task, self._label, self._warmup, self._steps = task, label, warmup, 0
        self.model = task.new_model(seed)
        self.params, self._start = trained(self.model), trained(task.start(seed))
        self.optimizer, self.reducer, self.dropped = make_method(
            task.comm,
            label,
            task.specs[label],
            task.workload,
            self.params,
            warmup=warmup,
            local_steps=local_steps,
            seed=seed,
        )
        self._scheduler = None
        if steps and task.workload.schedule:
            if isinstance(self.optimizer, torch.optim.Optimizer):
                self._scheduler = make_scheduler(task.workload, self.optimizer, steps)
            else:
                self.dropped.append("schedule")
        if lr is not None:
            set_rate(self.optimizer, lr)
        # Whichever of the two communicates, and so holds the errors and the codec's clock.
        self.sender = self.optimizer if self.reducer is None else self.reducer
        self._gradient = None if self.reducer is None else _flat_gradient(self.params)
        self._batches = task.data.batches(seed)
        own = np.random.default_rng([seed, task.comm.rank])
        torch.manual_seed(int(own.integers(2**62)))  # dropout differs between ranks

    def step(self) -> int:
        """Take one training step, and return the bytes that this rank sent."""
        before = self._task.comm.bytes_sent
        self.backward()
        self.average()
        self.update()
        return self._task.comm.bytes_sent - before

    def backward(self) -> None:
        """The local gradient: the mean of those of the step's batches."""
        if self._gradient is None:
            self.model.zero_grad()
        else:
            self._gradient.zero_()
        count = self._task.workload.accumulate
        for _ in range(count):
            (self._task.score(self.model, next(self._batches)).loss / count).backward()

    def average(self) -> None:
        """Reduce the gradient, unless the optimizer does its own communication."""
        self._steps += 1
        if self._gradient is not None and self._steps <= self._warmup:
            self._task.comm.allreduce(self._gradient, op="mean")
        elif self._gradient is not None:
            reduce_in_place(self.reducer, self._gradient)

    def update(self) -> None:
        """Clip the gradient that the optimizer gets, step, and move the schedule on."""
        if limit := self._task.workload.clip:
            nn.utils.clip_grad_norm_(self.params, limit)
        self.optimizer.step()
        if self._scheduler is not None:
            self._scheduler.step()

    @property
    def rate(self) -> float:
        """The first group's learning rate at this step."""
        rate = self.optimizer.param_groups[0].get("lr")
        return math.nan if rate is None else float(rate)

    @torch.no_grad()
    def distances(self) -> tuple[float, float]:
        """How far the replicas are from their start, and from their mean. All ranks call this."""
        comm, squares = self._task.comm, np.zeros(2)
        with comm.link(None):
            for param, start in zip(self.params, self._start, strict=True):
                move = param.float() - start.float()
                mean = comm.allreduce(move.clone(), "mean")
                squares += [float(move.norm()) ** 2, float((move - mean).norm()) ** 2]
            travelled, apart = np.sqrt(comm.allreduce(squares, "mean")).tolist()
        return travelled, apart

    def replicas_differ(self) -> bool:
        travelled, apart = self.distances()
        return apart > _ROUNDING * travelled

    def drift(self) -> str:
        """A sentence if the ranks hold different models and the optimizer does not mean them to."""
        if not self.replicas_differ() or getattr(self.optimizer, "in_sync", None) is False:
            return ""
        return (
            f"With {self._label} the replicas differ: it does not give every rank the same update, "
            "so the ranks end with models of their own."
        )


def trained(model: nn.Module) -> list[nn.Parameter]:
    return [param for param in model.parameters() if param.requires_grad]


def _flat_gradient(params: list[nn.Parameter]) -> Tensor:
    """Make all gradients views of one buffer, so that a step reduces once and copies nothing."""
    if len(dtypes := {param.dtype for param in params}) > 1:
        raise TypeError(f"the model's parameters must share one dtype, not {dtypes}")
    flat = params[0].new_zeros(sum(param.numel() for param in params))
    for param, piece in zip(params, flat.split([param.numel() for param in params]), strict=True):
        param.grad = piece.view(param.shape)
    return flat
