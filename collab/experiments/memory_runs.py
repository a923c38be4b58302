"""The ranks' side of `memory`: what one ZeRO stage holds and sends in a training step."""

from functools import partial
from typing import Any

import numpy as np

from collab.experiments.gauge import Peak, memory_in_use
from collab.experiments.training_runs import prepared
from collab.experiments.workloads import Workload

_BUCKET_BYTES = 2**20  # small, since stages 0 and 1 hold two buckets beyond the formula
_WIDTH, _LAYERS = 512, 16


def prepare(comm: Any, workload: Any) -> dict[str, Any]:
    """Check that the workload fits unsharded, and describe it."""
    from torch.optim import Adam

    from collab.experiments.footprint import require_room
    from collab.experiments.trainer import Task

    task = Task(comm, _deep_mlp(comm.size) if workload is None else workload)
    with task.isolated():
        require_room(task, {"adam": "adam"})
        params = list(task.new_model(seed=0).parameters())
    if not any(param.requires_grad for param in params):
        raise ValueError("the workload's model has no parameters to train")
    Adam(params)  # the first takes seconds of imports, which all ranks can spend at once
    prepared.update(task=task)
    return {
        "workload": task.workload.name,
        "parameters": sum(param.numel() for param in params),
        "parameter_bytes": sum(param.nbytes for param in params),
        "trained_bytes": sum(param.nbytes for param in params if param.requires_grad),
    }


def _deep_mlp(n: int) -> Workload:
    """Many equal layers and a small batch, so that the model's state is nearly all there is."""
    from collab.experiments.models import mlp

    inputs, targets = np.random.default_rng(0).standard_normal((2, 8 * n, _WIDTH))
    model = partial(mlp, *[_WIDTH] * (_LAYERS + 1))
    return Workload(model, (inputs, targets), batch_size=8, name=f"an MLP of {_LAYERS} layers")


def measure(comm: Any, n: int, stages: list[int]) -> list[dict[str, int]] | None:
    """One row for each stage on the first `n` ranks: the most that any of them held and sent."""
    group = comm.subgroup(range(n))
    rows = None
    if group is not None:
        with prepared["task"].isolated():
            # Libraries load code and take buffers at their first use, and never give them back.
            for stage in stages:
                _train(group, stage, measured=False)
            rows = [_train(group, stage, measured=True) for stage in stages]
        group.close()
    return rows


def _train(comm: Any, stage: int, measured: bool) -> dict[str, int]:
    """Measures the second step, when Adam has its state and prefetching knows the order."""
    task, device = prepared["task"], comm.device
    inputs, targets = (part[: task.workload.batch_size] for part in task.shard)
    before = memory_in_use(device) if measured else 0
    module = task.new_model(seed=0)
    model, optimizer = _sharded(module, comm, stage)
    task.loss(model(inputs), targets).backward()
    optimizer.step()
    optimizer.zero_grad()
    if not measured:
        model.close()
        return {}

    peak, sent = Peak(device), comm.bytes_sent
    hooks = [part.register_forward_hook(peak.sample) for part in module.modules()]
    trained = [param for param in module.parameters() if param.requires_grad]
    hooks += [param.register_post_accumulate_grad_hook(peak.sample) for param in trained]
    task.loss(model(inputs), targets).backward()
    held = peak.now()  # the formulas' moment: parameters, gradients and Adam's state
    optimizer.step()
    readings = np.array([held - before, peak.read() - before, comm.bytes_sent - sent])
    for hook in hooks:
        hook.remove()
    model.close()
    held, most, sent = comm.allreduce(readings, "max").tolist()
    return {"stage": stage, "held_bytes": held, "peak_bytes": most, "bytes_sent": sent}


def _sharded(module: Any, comm: Any, stage: int) -> tuple[Any, Any]:
    from torch.optim import Adam

    from collab import training

    if stage >= 2:
        model: Any = training.ShardedDataParallel(module, comm, stage=stage)
    else:
        model = training.DataParallel(module, comm, bucket_bytes=_BUCKET_BYTES)
    if stage == 1:
        return model, training.ShardedOptimizer(model.parameters(), comm, Adam)
    return model, Adam(model.parameters())
