"""Training one workload with several methods, rates and seeds."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from numbers import Real
from typing import Any

import collab
from collab.arguments import require_count
from collab.costs import Link, cost
from collab.errors import LinkWarning
from collab.experiments.arguments import distinct, require_cluster, require_rate
from collab.experiments.live.figure import LiveFigure, notebook
from collab.experiments.live.recorder import Preview, Readings
from collab.experiments.live.runs import RecordedRuns
from collab.experiments.methods import LOCAL_STEPS, labelled, named_optimizer, takes_local_steps
from collab.experiments.on_ranks import convergence as on_ranks
from collab.experiments.on_ranks.free_memory import require_memory
from collab.experiments.on_ranks.rates import REMEDY
from collab.experiments.sweeps.sweep import Sweep, step_seconds, warn_if_long
from collab.experiments.sweeps.training import remark_on_data, require_workload, workload_on_ranks

_POINTS_PER_RUN = 30
_BYTES_PER_POINT = 1000  # of one rank: there, on its way, and as a row of the table

_NO_ACCURACY = (
    "There is no accuracy, which needs integer targets and a score for each class along the "
    "outputs' last axis. The held-out rows' loss is in the column held_out_loss."
)


def convergence(
    cluster: collab.Cluster,
    workload: Any = "digits",
    *,
    methods: Iterable[str] | Mapping[str, Any] = ("fp32", "1bit", "1bit-no-ef"),
    steps: int | None = None,
    seeds: Iterable[int] = (0, 1, 2),
    link: Link | str | None = None,
    lr: float | Iterable[float] | None = None,
    warmup: int | None = None,
    local_steps: int = LOCAL_STEPS,
    every: int | None = None,
    live: bool = True,
    progress: bool | None = None,
) -> collab.Result:
    """Train `workload` once for each method, rate and seed, and return the loss curves.

    A method is a name, a compressor, a reducer factory `lambda comm: ...` or an optimizer factory
    `lambda params, comm: ...`; all but names need a label, in a dict. A seed gives every method
    the same start and batches, and all average exactly for the first `warmup` steps: by default
    none, or a fifth of the steps if a named method needs some. `steps` and `lr`, which may be a
    list, default to the workload's. DiLoCo and its kin meet after every `local_steps`. The loss
    is evaluated `every` so many steps.

    An interrupt returns the runs that have finished. `live=False` draws no figure meanwhile, and
    `progress` turns the bar on or off.
    """
    require_cluster(cluster)
    require_workload(workload, cluster.device)
    specs = labelled(methods)
    seeds = [require_count("a seed", seed, 0) for seed in distinct("seeds", seeds, "[0, 1, 2]")]
    rates: list[Any] = [None]
    if lr is not None:
        rates = distinct("lr", [lr] if isinstance(lr, Real) else lr, "[0.01, 0.1]")
        for rate in rates:
            require_rate(rate)
    for name, value, least in (("steps", steps, 1), ("every", every, 1), ("warmup", warmup, 0)):
        if value is not None:
            require_count(name, value, least)
    require_count("local_steps", local_steps)
    for spec in specs.values():
        if warmup == 0 and (named := named_optimizer(spec)) and named.warmup_options:
            raise ValueError(f"{spec} freezes what its warm-up finds, so warmup cannot be 0")
    link = None if link is None else Link.parse(link)

    # Seeds outermost, so that an interrupt leaves every method with about the same ones.
    plan = list(product(seeds, rates, specs))
    sweep = Sweep(cluster, "convergence", len(plan), _tabulate, unit="runs")
    with (
        sweep.running("convergence", progress),
        workload_on_ranks(cluster, workload, specs) as settings,
        _previews(cluster, sweep, live),
    ):
        settings |= cluster.run(on_ranks.schedule, steps, warmup)[0]
        trials = cluster.run(on_ranks.try_methods, local_steps, settings["steps"])[0]
        settings |= {"scale": trials.scale, "local_steps": local_steps}
        if every is None:
            every = max(settings["steps"] // _POINTS_PER_RUN, 1)
            if every > local_steps and any(map(takes_local_steps, specs.values())):
                every -= every % local_steps  # right after a meeting, when there is one model
        settings |= {"seeds": seeds, "every": every, "link": link and str(link)}
        sweep.meta["settings"] = settings
        if lr is not None:
            cluster.run(on_ranks.require_rate_to_matter, min(rates), settings["steps"])
        if link:
            each = (_run_seconds(settings, sent, link, cluster.size) for sent in trials.step_bytes)
            warn_if_long(len(seeds) * len(rates) * sum(each), "fewer steps or seeds")
        points = len(plan) * (settings["steps"] // every + 2)
        what, needed = f"loss curves of {points:,} points", points * _BYTES_PER_POINT
        cluster.run(require_memory, what, "pass a larger `every`", 0, needed)
        remark_on_data(cluster, sweep)
        _remark_on_methods(sweep, specs, trials)

        first_shares: dict[str, float] = {}
        for seed, rate, label in plan:
            sweep.begin(f"{label}, seed {seed}")
            outcomes = cluster.run(on_ranks.train, label, seed, rate, link, settings)
            sweep.finish((rank, outcome.run) for rank, outcome in enumerate(outcomes))
            _remark_on(sweep, label, outcomes)
            # A schedule that follows the swept rate gives the same share of it at every rate.
            share = outcomes[0].mean_rate / (rate or math.nan)
            if share > 0 and not 2 / 3 < share / first_shares.setdefault(label, share) < 3 / 2:
                own = f"The optimizer of {label} sets rates of its own, so its lr labels mislead."
                sweep.note(f"{own} {REMEDY}", UserWarning)
    return sweep.result()


def _tabulate(rows: list[tuple[int, Readings]], meta: dict[str, Any]) -> collab.Result:
    return RecordedRuns(rows).result(meta)


def _run_seconds(settings: dict[str, Any], sent: float, link: Link, ranks: int) -> float:
    """The link's part in one run of a method that sends `sent` in each step past the warm-up."""
    exact = cost("allreduce", None, settings["gradient_bytes"], ranks).bytes
    warm = min(settings["warmup"], settings["steps"])
    rest = settings["steps"] - warm
    return warm * step_seconds(link, ranks, exact) + rest * step_seconds(link, ranks, sent)


def _remark_on_methods(sweep: Sweep, specs: dict[str, Any], trials: on_ranks.Trials) -> None:
    """Say, before any training, in what the methods will differ besides their communication."""
    settings = sweep.meta["settings"]
    if settings["warmup"]:
        own = ", ".join(settings["own_schedule"])
        but = f" (own schedule: {own})" if own else ""
        sweep.note(f"The first {settings['warmup']} steps are uncompressed{but}.")
    if local := ", ".join(label for label, spec in specs.items() if takes_local_steps(spec)):
        meet = f"With {local} the ranks meet every {settings['local_steps']} steps"
        sweep.note(f"{meet}, and in between the loss is their models' mean.")
    if alone := ", ".join(trials.clip_alone):
        sweep.note(f"With {alone} each rank clips its own gradient, as none has the mean.")
    for label, names in trials.dropped.items():
        sweep.note(
            f"{label} drops these of the workload's settings: {', '.join(names)}.", UserWarning
        )


def _remark_on(sweep: Sweep, label: str, outcomes: list[on_ranks.Outcome]) -> None:
    """Note whatever would make a finished run mislead."""
    run, last = outcomes[0].run, [outcome.run.readings[-1] for outcome in outcomes]
    for report in outcomes[0].freeze_reports:
        entry = {"method": label, "seed": run.seed, "lr": run.lr, "report": report}
        sweep.meta.setdefault("freeze_reports", []).append(entry)
    if not all(outcome.link_kept_up for outcome in outcomes):
        sweep.note("The machine was slower than the link, so times are its own.", LinkWarning)
    if len(last) > 1 and last[0].step and not any(reading.total_bytes_sent for reading in last):
        sweep.note(f"{label} sent nothing, so each rank trained alone.", UserWarning)
    elif sentence := max(outcome.replicas_differ for outcome in outcomes):
        sweep.note(sentence, UserWarning)
    if outcomes[0].lacks_accuracy:
        sweep.note(_NO_ACCURACY, UserWarning)


@contextmanager
def _previews(cluster: collab.Cluster, sweep: Sweep, live: bool) -> Iterator[None]:
    """Move the bar and draw the live figure, from what the ranks post while they train."""
    posted: list[tuple[int, Readings]] = []

    def so_far(most_points: int | None) -> collab.Result:
        return RecordedRuns([*posted, *sweep.rows]).result(sweep.meta, most_points)

    def listen(rank: int, item: Any) -> None:
        if isinstance(item, Preview):
            posted.append((rank, item.part))
            if rank == 0:
                sweep.advance(item.part.readings[-1].step / sweep.meta["settings"]["steps"])
                if figure:
                    figure.refresh()

    figure = LiveFigure(so_far) if live and notebook() else None
    cluster.listeners.append(listen)
    try:
        yield
    finally:
        cluster.listeners.remove(listen)
        posted.clear()  # the last picture has only the runs that finished
        if figure and sweep.rows:
            figure.finish_with_cell()
