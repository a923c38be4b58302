"""The workload of the sweep under way. It is kept here so that its data crosses only once."""

from typing import Any

from collab.communication import Communicator
from collab.compression.registry import describe_method

task: Any = None  # a trainer.Task


def load(comm: Communicator, workload: Any, specs: dict[str, Any]) -> dict[str, Any]:
    """Check that training fits in memory, and describe the workload."""
    from collab.experiments.on_ranks.footprint import require_memory_to_train
    from collab.experiments.on_ranks.trainer import Task, trained

    global task
    task = Task(comm, workload, specs)
    with task.isolated():
        require_memory_to_train(task)
        params = trained(task.start(seed=0))
    if not params:
        raise ValueError("the workload's model has no parameters to train")
    workload = task.workload
    return {
        "workload": workload.name,
        "parameters": sum(param.numel() for param in params),
        "gradient_bytes": sum(param.nbytes for param in params),
        "batch_size": workload.batch_size and task.data.rows,
        "accumulate": workload.accumulate,
        "optimizer": describe_method(workload.optimizer),
        "weight_decay": None if callable(workload.optimizer) else workload.decay,
        "schedule": workload.schedule and describe_method(workload.schedule),
        "schedule_warmup": workload.schedule_warmup,
        "clip": workload.clip,
    }


def remarks(comm: Communicator) -> tuple[list[str], list[str]]:
    return task.remarks()


def release(comm: Communicator) -> None:
    global task
    task = None
