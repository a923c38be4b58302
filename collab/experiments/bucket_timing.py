"""The ranks' side of `buckets`: a backward pass alone, its communication alone, and both."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from collab.costs import Link
from collab.experiments import datasets
from collab.experiments.training_runs import prepared
from collab.experiments.workloads import Workload

_UNTIMED_STEPS = 2  # the first finds the order of the buckets, and the second allocates for it
_SMALLEST = 1 << 10


def prepare(comm: Any, workload: Any, specs: dict[str, Any]) -> tuple[dict[str, Any], list[int]]:
    """The settings to record, and bucket sizes that suit the model."""
    from collab.experiments.footprint import require_room
    from collab.experiments.trainer import Task

    task = Task(comm, _deep_mlp() if workload is None else workload)
    with task.isolated():
        require_room(task, specs)
        params = [param for param in task.new_model(0).parameters() if param.requires_grad]
    if not params:
        raise ValueError("the workload's model has no parameters to train")
    prepared.update(task=task, specs=specs)
    about = {
        "workload": task.workload.name,
        "parameters": sum(param.numel() for param in params),
        "batch_size": task.workload.batch_size,
    }
    return about, _telling_sizes(params)


def _deep_mlp() -> Workload:
    """Many equal layers, so that gradients appear at an even pace."""
    from collab.experiments.models import mlp

    data, _ = datasets.digits(False)
    return Workload(lambda: mlp(64, *[256] * 16, 10), data, batch_size=1024, name="a deep MLP")


def _telling_sizes(params: list[Any]) -> list[int]:
    """Powers of two up to a single bucket, without those that hardly change the count."""
    from collab.training.data_parallel.buckets import assign

    order = range(len(params))[::-1]
    size = max(1 << sum(param.nbytes for param in params).bit_length(), _SMALLEST)
    counts: dict[int, int] = {}
    while size >= _SMALLEST:
        count = len(assign(params, order, (), size))
        if count >= 1.4 * max(counts.values(), default=0):
            counts[size] = count
        size //= 2
    return sorted(counts)


def naive(comm: Any, link: Link | None, steps: int) -> float:
    from collab.training import NaiveDataParallel

    task = prepared["task"]
    with task.isolated():
        model = NaiveDataParallel(task.new_model(0), comm)
        _loss(task, model).backward()
        with comm.link(link, warn=False):
            return float(
                np.median([timed(comm, _loss(task, model).backward) for _ in range(steps)])
            )


def measure(comm: Any, label: str, size: int, link: Link | None, steps: int) -> dict[str, Any]:
    """One row, the same on every rank."""
    from collab.training import DataParallel

    task, spec = prepared["task"], prepared["specs"][label]
    with task.isolated():
        model = DataParallel(task.new_model(0), comm, bucket_bytes=size, reducer=spec)
        for _ in range(_UNTIMED_STEPS):
            sent = comm.bytes_sent
            _loss(task, model).backward()
            sent = comm.bytes_sent - sent
        with comm.link(link, warn=False) as pacer:
            samples = [three_ways(model, lambda: _loss(task, model)) for _ in range(steps)]
    backward, communication, both = np.median(samples, axis=0)
    return {
        "buckets": len(model.buckets),
        "seconds": both,
        "backward_seconds": backward,
        "communication_seconds": communication,
        "wire_bytes": sent,
        "link_kept_up": bool(comm.allreduce(pacer is None or pacer.kept_up, "min")),
    }


def three_ways(model: Any, loss: Callable[[], Any]) -> tuple[float, float, float]:
    """The seconds of a backward pass alone, of its buckets alone, and of the two overlapped."""
    with model.no_sync():
        backward = timed(model.comm, loss().backward)
    # A backward pass that reaches no parameter sends the gradients that are there already.
    communication = timed(model.comm, model._averager.anchor.backward)
    return backward, communication, timed(model.comm, loss().backward)


def timed(comm: Any, work: Callable[[], Any]) -> float:
    """Seconds from a common start until the last rank is through."""

    def meet() -> float:
        if comm.device != "cpu":
            comm.xp.cuda.Device().synchronize()
        with comm.link(None):
            comm.barrier()
        return perf_counter()

    began = meet()
    work()
    seconds = meet() - began
    with comm.link(None):
        return float(comm.allreduce(seconds, "max"))


def _loss(task: Any, model: Any) -> Any:
    import torch

    inputs, targets = task.shard
    if size := task.workload.batch_size:
        rows = torch.randint(len(inputs), (size,))
        inputs, targets = inputs[rows], targets[rows]
    model.zero_grad()
    return task.loss(model(inputs), targets)
