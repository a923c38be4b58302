"""The ranks' side of the training experiments. Only calling these loads torch."""

import math
from typing import Any, NamedTuple

from collab.experiments import methods
from collab.experiments.recorder import Points, SweepRecorder

# Kept between calls, so that a user's data crosses to the ranks once and not for every run.
prepared: dict[str, Any] = {}


def prepare(
    comm: Any, workload: Any, specs: dict[str, Any], steps: int | None, warmup: int | None
) -> dict[str, Any]:
    """Try everything out, and return the settings with their defaults filled in."""
    from collab.experiments.footprint import require_room
    from collab.experiments.trainer import Task, rehearse

    task = Task(comm, workload)
    steps = steps or task.workload.steps
    if warmup is None:
        names = [spec for spec in specs.values() if isinstance(spec, str)]
        warmup = max(steps // 5, 1) if set(names) & set(methods.NEED_WARMUP) else 0
    with task.isolated():
        require_room(task, specs)
        about = rehearse(task, specs, seed=0)
    prepared.update(task=task, specs=specs)
    factories = [label for label, spec in specs.items() if methods.makes_optimizer(label, spec)]
    return about | {"steps": steps, "warmup": warmup, "own_schedule": factories}


class Outcome(NamedTuple):
    points: Points
    link_kept_up: bool
    freeze_reports: list[str]


def train(comm: Any, label: str, seed: int, lr: float | None, settings: dict[str, Any]) -> Outcome:
    """One run, to its last step or until its loss is no longer finite."""
    from collab.experiments.trainer import Run

    task, steps, every = prepared["task"], settings["steps"], settings["every"]
    with task.isolated() as reports, comm.link(settings["link"], warn=False) as pacer:
        spec = prepared["specs"][label]
        run = Run(task, label, spec, seed=seed, warmup=settings["warmup"], lr=lr)
        rate = run.method.optimizer.param_groups[0].get("lr")
        record = SweepRecorder(comm, label, run.method.communicator, seed=seed, lr=rate)
        for step in range(steps + 1):
            try:
                if step:
                    run.backward()
                    run.update()
            except FloatingPointError:  # an optimizer has given up, on all ranks at once
                record(math.nan, step=step)
                break
            if step % every == 0 or step == steps:
                with record.paused(), comm.link(None):
                    loss, accuracy = task.evaluate(run.model)
                    record(loss, accuracy=accuracy, step=step)
                    comm.barrier()  # or one rank's clock would run while another is recording
                if not math.isfinite(loss):
                    break
    return Outcome(record.whole_run(), pacer is None or pacer.kept_up, reports)


def release(comm: Any) -> None:
    prepared.clear()
