"""The ranks' half of `memory`: what one ZeRO stage holds and sends in a training step."""

from typing import Any

import numpy as np

from collab.communication import Communicator
from collab.experiments.on_ranks import loaded
from collab.experiments.on_ranks.gauge import Peak, gauge_name, memory_in_use

_BUCKET_BYTES = 2**20  # small, since stages 0 and 1 hold two buckets beyond the formula


def prepare(comm: Communicator) -> tuple[dict[str, Any], int]:
    """The settings to record, and the bytes of all parameters, frozen ones included."""
    from torch.optim import Adam

    params = list(loaded.task.start(seed=0).parameters())
    Adam(params)  # the first takes seconds of imports, which all ranks can spend at once
    about = {"gauge": gauge_name(comm.device), "parameters": sum(p.numel() for p in params)}
    return about, sum(param.nbytes for param in params)


def measure(comm: Communicator, n: int, stages: list[int]) -> list[dict[str, int]] | None:
    """One row for each stage on the first `n` ranks: the most that any of them held and sent."""
    group = comm.subgroup(range(n))
    rows = None
    if group is not None:
        with loaded.task.isolated():
            # Libraries load code and take buffers at their first use, and never give them back.
            for stage in stages:
                _train(group, stage, measured=False)
            rows = [_train(group, stage, measured=True) for stage in stages]
        group.close()
    return rows


def _train(comm: Communicator, stage: int, measured: bool) -> dict[str, int]:
    """Measures the second step, when Adam has its state and prefetching knows the order."""
    task, device = loaded.task, comm.device
    batch = next(task.data.batches(seed=0))
    before = memory_in_use(device) if measured else 0
    module = task.new_model(seed=0)
    model, optimizer = _sharded(module, comm, stage)
    task.score(model, batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if not measured:
        model.close()
        return {}

    peak, sent = Peak(device), comm.bytes_sent
    hooks = [part.register_forward_hook(peak.sample) for part in module.modules()]
    trained = [param for param in module.parameters() if param.requires_grad]
    hooks += [param.register_post_accumulate_grad_hook(peak.sample) for param in trained]
    task.score(model, batch).loss.backward()
    held = peak.now()  # the formulas' moment: parameters, gradients and Adam's state
    optimizer.step()
    readings = np.array([held - before, peak.read() - before, comm.bytes_sent - sent])
    for hook in hooks:
        hook.remove()
    model.close()
    held, most, sent = comm.allreduce(readings, "max").tolist()
    return {"stage": stage, "held_bytes": held, "peak_bytes": most, "bytes_sent": sent}


def _sharded(module: Any, comm: Communicator, stage: int) -> tuple[Any, Any]:
    from torch.optim import Adam

    from collab import training

    if stage >= 2:
        model: Any = training.ShardedDataParallel(module, comm, stage=stage)
    else:
        model = training.DataParallel(module, comm, bucket_bytes=_BUCKET_BYTES)
    if stage == 1:
        return model, training.ShardedOptimizer(model.parameters(), comm, Adam)
    return model, Adam(model.parameters())
