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

from collab.compression import OneBit
from collab.experiments import methods
from collab.experiments.workloads import Workload, as_tensors
from collab.training import FreezeWarning

_EVALUATION_BATCH = 512


class Task:
    """A workload's rows on this rank's device, shared by all the runs of an experiment."""

    def __init__(self, comm: Any, workload: Any) -> None:
        if isinstance(workload, str):
            workload = Workload.named(workload)
        if not isinstance(workload, Workload):
            raise TypeError(f"the workload must be a name or a Workload, not {workload!r:.60}")
        self.comm, self.workload = comm, workload
        self.shard = workload.shard(comm)
        self._classifies = not self.shard[1].is_floating_point()
        self._train = self._share_to_evaluate(workload.data)
        scored = self._classifies and workload.held_out is not None
        self._held_out = self._share_to_evaluate(workload.held_out) if scored else None
        self._start: tuple[int, nn.Module] | None = None

    def _share_to_evaluate(self, pair: Any) -> tuple[Tensor, Tensor]:
        # Interleaved and not the rank's own shard, which a replica that has drifted would favour.
        count = len(pair[0])
        stride = math.ceil(count / (self.workload.evaluation_rows or count))
        rows = slice(self.comm.rank * stride, None, self.comm.size * stride)
        return as_tensors(pair, rows, self.comm.device)

    def new_model(self, seed: int) -> nn.Module:
        """The same start on every rank and for every method, however the model draws it."""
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
        return copy.deepcopy(self._start[1]).train()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.workload.loss is not None:
            return self.workload.loss(outputs, targets)
        if self._classifies:
            return nn.functional.cross_entropy(outputs.flatten(0, -2), targets.flatten())
        return nn.functional.mse_loss(outputs.reshape(targets.shape), targets)

    @torch.no_grad()
    def evaluate(self, model: nn.Module) -> tuple[float, float]:
        """The training loss and the held-out accuracy, the same on every rank."""
        loss = rows = right = tried = 0.0
        model.eval()
        for inputs, targets in _in_batches(self._train):
            loss += float(self.loss(model(inputs), targets)) * len(inputs)
            rows += len(inputs)
        for inputs, targets in _in_batches(self._held_out) if self._held_out else ():
            scores = model(inputs)
            if isinstance(scores, Tensor) and scores.shape[:-1] == targets.shape:
                right += int((scores.argmax(-1) == targets).sum())
                tried += targets.numel()
        model.train()
        loss, rows, right, tried = self.comm.allreduce(np.array([loss, rows, right, tried]))
        return float(loss / rows), float(right / tried) if tried else math.nan

    @contextmanager
    def isolated(self) -> Iterator[list[str]]:
        """Leave the user's random streams alone, and list what optimizers report at a freeze."""
        on_gpu = [] if self.comm.device == "cpu" else [torch.device(self.comm.device)]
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

    def synchronize(self) -> None:
        if self.comm.device != "cpu":
            torch.cuda.synchronize(self.comm.device)


def _in_batches(pair: tuple[Tensor, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    for at in range(0, len(pair[0]), _EVALUATION_BATCH):
        yield pair[0][at : at + _EVALUATION_BATCH], pair[1][at : at + _EVALUATION_BATCH]


class Run:
    """One method from one seed. The seed alone decides the start and the batches."""

    def __init__(
        self, task: Task, label: str, spec: Any, *, seed: int, warmup: int, lr: float | None = None
    ) -> None:
        self._task, self._warmup, self._steps = task, warmup, 0
        comm = task.comm
        self.model = task.new_model(seed)
        self.params = [param for param in self.model.parameters() if param.requires_grad]
        if not self.params:
            raise ValueError("the workload's model has no parameters to train")
        self.method = methods.build(
            comm, label, spec, task.workload, self.params, lr=lr, warmup=warmup, seed=seed
        )
        self._gradient = None if self.method.reducer is None else _flat_gradient(self.params)
        self._batches = np.random.default_rng([seed, comm.rank])
        torch.manual_seed(int(self._batches.integers(2**62)))  # dropout differs between ranks

    def backward(self) -> None:
        """The local gradient of the next batch."""
        inputs, targets = self._task.shard
        if size := self._task.workload.batch_size:
            rows = torch.from_numpy(self._batches.integers(len(inputs), size=size))
            inputs, targets = inputs[rows], targets[rows]
        if self._gradient is None:
            self.model.zero_grad()
        else:
            self._gradient.zero_()
        self._task.loss(self.model(inputs), targets).backward()

    def update(self) -> None:
        self.average()
        self.descend()

    def average(self) -> None:
        """Reduce the gradient, unless the optimizer does its own communication."""
        self._steps += 1
        if self._gradient is not None and self._steps <= self._warmup:
            self._task.comm.allreduce(self._gradient, op="mean")
        elif self._gradient is not None:
            self.method.reducer(self._gradient)

    def descend(self) -> None:
        self.method.optimizer.step()


def _flat_gradient(params: list[nn.Parameter]) -> Tensor:
    """One buffer that backward() adds straight into, so that a step is one call and no copy."""
    if len(dtypes := {param.dtype for param in params}) > 1:
        raise TypeError(f"the model's parameters must share one dtype, not {dtypes}")
    flat = params[0].new_zeros(sum(param.numel() for param in params))
    for param, piece in zip(params, flat.split([param.numel() for param in params]), strict=True):
        param.grad = piece.view(param.shape)
    return flat


def rehearse(task: Task, specs: dict[str, Any], seed: int) -> dict[str, Any]:
    """Try every method, so that faults and first-call costs come before any measurement.

    Returns what there is to say about the task.
    """
    scales = set()
    for label, spec in specs.items():
        try:
            run = Run(task, label, spec, seed=seed, warmup=1)
            for _ in range(3):
                run.backward()
                run.update()
        except Exception as error:
            error.add_note(f"This was method {label!r}, in the trial before the experiment.")
            raise
        reducer = run.method.reducer or getattr(run.method.optimizer, "reducer", None)
        compressor = getattr(reducer, "compressor", None)
        if isinstance(compressor, OneBit):
            scales.add(compressor.scale)
        if run.method.reducer is None:  # its first compressed step may be a long way off
            OneBit.warm_up(device=task.comm.device)
    task.evaluate(run.model)
    return {
        "workload": task.workload.name,
        "parameters": sum(param.numel() for param in run.params),
        "batch_size": task.workload.batch_size,
        "scale": " and ".join(sorted(scales)) or None,
    }
