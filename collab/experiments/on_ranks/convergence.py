"""The ranks' half of `convergence`: a short trial of every method, and then the runs."""

import math
from typing import Any, NamedTuple

from collab.communication import Communicator
from collab.compression import OneBit
from collab.costs import Link
from collab.experiments.live.recorder import Readings, SweepRecorder
from collab.experiments.methods import (
    is_optimizer_factory,
    named_optimizer,
    skips_warmup,
    takes_local_steps,
)
from collab.experiments.on_ranks import loaded, rates
from collab.experiments.workloads import is_pair


def _trial(label: str, steps: int | None, lr: float | None = None) -> tuple[Any, int]:
    """A run after the first three of its `steps`, and the bytes that the third sent."""
    try:
        run = loaded.task.new_run(label, seed=0, warmup=1, local_steps=1, lr=lr, steps=steps)
        sent = [run.step() for _ in range(3)]
    except Exception as error:
        error.add_note(f"This was method {label!r}, in the trial before the experiment.")
        raise
    return run, sent[-1]


class Trials(NamedTuple):
    step_bytes: list[float]  # what each method sends in a step, on average
    scale: str | None  # the name of the 1-bit scale, if one is used
    dropped: dict[str, list[str]]  # for each method, the workload's settings that it lacks
    clip_alone: list[str]  # the methods that clip a rank's own gradient in place of the mean


def try_methods(comm: Communicator, local_steps: int, steps: int | None = None) -> Trials:
    """Try every method, so that faults and first-call costs come before any measurement."""
    step_bytes, scales, dropped, clip_alone = list[float](), set(), {}, []
    with loaded.task.isolated():
        for label, spec in loaded.task.specs.items():
            run, sent = _trial(label, steps)
            step_bytes.append(sent / local_steps if takes_local_steps(spec) else sent)
            if run.dropped:
                dropped[label] = run.dropped
            if loaded.task.workload.clip and run.reducer is None:
                clip_alone.append(label)
            reducer = run.reducer or getattr(run.optimizer, "reducer", None)
            if isinstance(compressor := getattr(reducer, "compressor", None), OneBit):
                scales.add(compressor.scale)
            if run.reducer is None:  # its first compressed step may be a long way off
                OneBit.warm_up(device=comm.device)
        loaded.task.evaluate(run.model)
    return Trials(step_bytes, " and ".join(sorted(scales)) or None, dropped, clip_alone)


def schedule(comm: Communicator, steps: int | None, warmup: int | None) -> dict[str, Any]:
    """The defaults filled in, and the methods to which the warm-up does not apply."""
    specs, steps = loaded.task.specs, steps or loaded.task.workload.steps
    if warmup is None:
        named = filter(None, map(named_optimizer, specs.values()))
        compressed = any(each.warmup_options or each.reducer == "1bit" for each in named)
        warmup = max(steps // 5, 1) if compressed else 0
    own = [label for label, spec in specs.items() if skips_warmup(spec)]
    return {"steps": steps, "warmup": warmup, "own_schedule": own}


def require_rate_to_matter(comm: Communicator, lr: float, steps: int) -> None:
    """Refuse a user's optimizer that trains alike at this rate and at half of it."""

    def rate_and_distance(label: str, rate: float) -> tuple[float, float]:
        with loaded.task.isolated():
            run, _ = _trial(label, steps, rate)
            return run.rate, run.distances()[0]

    workload = loaded.task.workload
    for label, spec in loaded.task.specs.items():
        if (
            callable(workload.optimizer)
            or callable(workload.schedule)
            or is_optimizer_factory(spec)
        ):
            pairs = zip(rate_and_distance(label, lr), rate_and_distance(label, lr / 2), strict=True)
            if any(0 < one == other < math.inf for one, other in pairs):
                raise ValueError(
                    f"lr= would have no effect on method {label!r}, whose optimizer sets a rate of "
                    f"its own. {rates.REMEDY}"
                )


class Outcome(NamedTuple):
    """One rank's account of a run."""

    run: Readings
    link_kept_up: bool
    freeze_reports: list[str]
    replicas_differ: str  # a sentence, if they do
    mean_rate: float  # over the steps, as any schedule left it
    lacks_accuracy: bool  # though its held-out arrays suggest one


def train(
    comm: Communicator,
    label: str,
    seed: int,
    lr: float | None,
    link: Link | None,
    settings: dict[str, Any],
) -> Outcome:
    """One run, to its last step or until its loss is no longer finite."""
    task, steps, every = loaded.task, settings["steps"], settings["every"]
    with task.isolated() as reports, comm.link(link, warn=False) as pacer:
        options = {name: settings[name] for name in ("steps", "warmup", "local_steps")}
        run = task.new_run(label, seed=seed, lr=lr, **options)
        rate, summed_rate = lr or rates.rate_of(run.optimizer.param_groups[0]), 0.0
        record = SweepRecorder(comm, label, run.sender, seed=seed, lr=rate)
        for step in range(steps + 1):
            try:
                if step:
                    run.step()
                    summed_rate += run.rate
            except FloatingPointError:  # an optimizer has given up, on all ranks at once
                record(math.nan, step=step)
                break
            if step % every == 0 or step == steps:
                with record.paused(), comm.link(None):
                    loss, held_out_loss, accuracy = task.evaluate(run.model)
                    record(loss, accuracy=accuracy, held_out_loss=held_out_loss, step=step)
                    comm.barrier()  # or one rank's clock would run while another is recording
                if not math.isfinite(loss):
                    break
    mean_rate = summed_rate / steps if step == steps else math.nan
    kept_up = pacer is None or pacer.kept_up
    whole = record.whole_run()
    last = whole.readings[-1]
    lacks_accuracy = math.isfinite(last.held_out_loss) and math.isnan(last.accuracy)
    lacks_accuracy &= is_pair(task.workload.held_out)
    return Outcome(whole, kept_up, reports, run.drift(), mean_rate, lacks_accuracy)
