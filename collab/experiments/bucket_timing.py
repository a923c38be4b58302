"""The ranks' side of `buckets`: a backward pass alone, its communication alone, and both."""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from collab.costs import Link
from collab.experiments import datasets
from collab.experiments.training_runs import prepared
from collab.experiments.workloads import Workload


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
    """Many equal layers, so that gradients appear at an even pace. Each just fits in 128 KiB."""
    from collab.experiments.models import mlp

    data, _ = datasets.digits(False)
    return Workload(lambda: mlp(64, *[180] * 32, 10), data, batch_size=1024, name="a deep MLP")


def _telling_sizes(params: list[Any]) -> list[int]:
    """Powers of two, from a single bucket down to a typical tensor, that change the count."""
    from collab.training.data_parallel.buckets import assign

    total, order = sum(param.nbytes for param in params), range(len(params))[::-1]
    size, counts = 1 << total.bit_length(), dict[int, int]()
    while True:
        count = len(assign(params, order, (), size))
        if count > max(counts.values(), default=0):
            counts[size] = count
        elif count == 1:  # the smallest that holds everything
            counts = {size: 1}
        size //= 2
        if 2 * sum(param.nbytes for param in params if param.nbytes > size) >= total:
            return sorted(counts)


def one_round(comm: Any, label: str, sizes: list[int], link: Link | None) -> list[dict[str, Any]]:
    """One step at each size, so that a change in the machine's speed falls on all sizes alike."""
    from collab.training import DataParallel, NaiveDataParallel

    task, rows = prepared["task"], []
    with task.isolated():
        naive = NaiveDataParallel(task.new_model(0), comm)
        _loss(task, naive).backward()
        with comm.link(link, warn=False):
            naive_seconds = timed(comm, _loss(task, naive).backward)
        model = DataParallel(naive.module, comm, reducer=prepared["specs"][label])
        for size in sizes:
            model.bucket_bytes = size
            _loss(task, model).backward()  # finds the order of the buckets
            sent = comm.bytes_sent
            _send_only(model)  # and this allocates for it
            sent = comm.bytes_sent - sent
            with comm.link(link, warn=False) as pacer:
                backward, communication, both = three_ways(model, partial(_loss, task, model))
            rows.append(
                {
                    "bucket_bytes": size,
                    "buckets": len(model.buckets),
                    "seconds": both,
                    "backward_seconds": backward,
                    "communication_seconds": communication,
                    "naive_seconds": naive_seconds,
                    "wire_bytes": sent,
                    "link_kept_up": bool(comm.allreduce(pacer is None or pacer.kept_up, "min")),
                }
            )
    return rows


def three_ways(model: Any, loss: Callable[[], Any]) -> tuple[float, float, float]:
    """The seconds of a backward pass alone, of its buckets alone, and of the two overlapped."""
    with model.no_sync():
        backward = timed(model.comm, loss().backward)
    communication = timed(model.comm, partial(_send_only, model))
    return backward, communication, timed(model.comm, loss().backward)


def _send_only(model: Any) -> None:
    """A backward pass that reaches no parameter sends the gradients that are there already."""
    model._averager.anchor.backward()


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
