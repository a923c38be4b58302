"""Training one workload with several methods, rates and seeds."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from numbers import Real
from typing import TYPE_CHECKING, Any

from collab.compression.compressor import describe, is_compressor, require_count
from collab.costs import Link
from collab.errors import ClusterError, LinkWarning, RankError
from collab.experiments import room, training_runs
from collab.experiments.arguments import distinct, require_cluster, require_rate
from collab.experiments.live import LiveFigure, Runs, notebook
from collab.experiments.methods import NEED_WARMUP, labelled
from collab.experiments.progress import progress_bar
from collab.experiments.recorder import Preview
from collab.experiments.workloads import Workload, check_workload

if TYPE_CHECKING:
    from collab.cluster import Cluster
    from collab.results import Result

_POINTS_PER_RUN = 30
_BYTES_PER_POINT = 1000  # of one rank: there, on its way, and as a row of the table


def convergence(
    cluster: Cluster,
    workload: Any = "digits",
    *,
    methods: Iterable[str] | Mapping[str, Any] = ("fp32", "1bit", "1bit-no-ef"),
    steps: int | None = None,
    seeds: Iterable[int] = (0, 1, 2),
    link: Link | str | None = None,
    lr: float | Iterable[float] | None = None,
    warmup: int | None = None,
    every: int | None = None,
    live: bool = True,
    progress: bool | None = None,
) -> Result:
    """Train `workload` once for each method, rate and seed, and return the loss curves.

    A method is a name, a compressor, a reducer factory `lambda comm: ...` or an optimizer factory
    `lambda params, comm: ...`; all but names need a label, in a dict. A seed gives every method
    the same start and batches, and all average exactly for the first `warmup` steps: by default
    none, or a fifth of the steps if a named method needs some. `steps` and `lr`, which may be a
    list, default to the workload's. The loss is evaluated `every` so many steps.

    An interrupt returns the runs that have finished. `live=False` draws no figure meanwhile, and
    `progress` turns the bar on or off.
    """
    require_cluster(cluster)
    check_workload(workload, cluster.device)
    specs = labelled(methods)
    seeds = distinct("seeds", seeds, "[0, 1, 2]")
    for seed in seeds:
        require_count("a seed", seed, least=0)
    rates: list[Any] = [None]
    if lr is not None:
        rates = distinct("lr", [lr] if isinstance(lr, Real) else lr, "[0.01, 0.1]")
        for rate in rates:
            require_rate(rate)
    for name, value, least in (("steps", steps, 1), ("every", every, 1), ("warmup", warmup, 0)):
        if value is not None:
            require_count(name, value, least)
    if warmup == 0 and (frozen := [spec for spec in specs.values() if spec in NEED_WARMUP[1:]]):
        raise ValueError(f"{frozen[0]} freezes what its warm-up finds, so warmup cannot be 0")
    link = None if link is None else Link.parse(link)

    # Seeds outermost, so that an interrupt leaves every method with about the same ones.
    plan = [(label, int(seed), rate) for seed, rate, label in product(seeds, rates, specs)]
    with progress_bar(len(plan), "convergence", progress) as bar, released(cluster):
        settings = prepare(cluster, workload, specs, steps, warmup)
        settings |= {
            "methods": {label: in_words(spec) for label, spec in specs.items()},
            "seeds": [int(seed) for seed in seeds],
            "every": every or max(settings["steps"] // _POINTS_PER_RUN, 1),
            "link": None if link is None else str(link),
        }
        points = len(plan) * (settings["steps"] // settings["every"] + 2)
        curves = f"loss curves of {points:,} points", "pass a larger `every`"
        cluster.run(room.require, *curves, 0, points * _BYTES_PER_POINT)
        sweep = _Sweep(cluster, settings, link, bar, live and notebook() is not None)
        return sweep.run(plan)


class _Sweep:
    def __init__(
        self, cluster: Cluster, settings: dict[str, Any], link: Link | None, bar: Any, live: bool
    ) -> None:
        self._cluster, self._settings, self._link, self._bar = cluster, settings, link, bar
        self._meta: dict[str, Any] = {"kind": "convergence", "settings": settings, "notes": []}
        self._meta["environment"] = cluster.environment
        if settings["warmup"]:
            but = ", ".join(settings["own_schedule"])
            but = but and f" (own schedule: {but})"
            self._note(f"The first {settings['warmup']} steps are uncompressed{but}.")
        self._finished, self._shown = Runs(), Runs()
        self._figure = LiveFigure(self._drawable) if live else None

    def run(self, plan: list[tuple[str, int, float | None]]) -> Result:
        self._cluster.listeners.append(self._listen)
        try:
            for label, seed, rate in plan:
                self._bar.set_postfix_str(f"{label}, seed {seed}")
                self._train(label, seed, rate)
        except (KeyboardInterrupt, RankError, ClusterError) as error:
            if not self._finished.points:
                raise
            stopped = f"Stopped after {len(self._finished.points)} of {len(plan)} runs."
            self._meta["interrupted"] = True
            self._note(stopped)
            if not isinstance(error, KeyboardInterrupt):
                error.result = self._result()  # type: ignore[union-attr]
                error.args = (f"{error}\n\n{stopped} They are in this error's `result`.",)
                raise
            warnings.warn(f"{stopped} The result holds those.", stacklevel=3)
        finally:
            self._cluster.listeners.remove(self._listen)
            self._shown = self._finished
            if self._figure and self._finished.points:
                self._figure.finish_with_cell()
        return self._result()

    def _train(self, label: str, seed: int, rate: float | None) -> None:
        options = self._settings | {"link": self._link}
        replies = self._cluster.run(training_runs.train, label, seed, rate, options)
        whole = Runs()
        for rank, reply in enumerate(replies):
            whole.add(rank, reply.points)
        self._finished.points |= whole.points
        self._shown.points |= whole.points
        self._advance(0)
        for report in replies[0].freeze_reports:
            run = {"method": label, "seed": seed, "lr": replies[0].points.lr}
            self._meta.setdefault("freeze_reports", []).append(run | {"report": report})
        if not all(reply.link_kept_up for reply in replies):
            self._note("The machine was slower than the link, so times are its own.", LinkWarning)
        last = [reply.points.points[-1] for reply in replies]
        if len(last) > 1 and last[0].step and not any(point.total_bytes_sent for point in last):
            self._note(f"{label} sent nothing, so each rank trained alone.", UserWarning)

    def _listen(self, rank: int, item: Any) -> None:
        if isinstance(item, Preview):
            self._shown.add(rank, item.batch)
            if rank == 0:
                self._advance(item.batch.points[-1].step / self._settings["steps"])
                if self._figure:
                    self._figure.refresh()

    def _advance(self, share_of_run: float) -> None:
        self._bar.update(len(self._finished.points) + share_of_run - self._bar.n)

    def _note(self, sentence: str, warning: type[Warning] | None = None) -> None:
        if sentence not in self._meta["notes"]:
            self._meta["notes"].append(sentence)
            if warning:
                warnings.warn(sentence, warning, stacklevel=5)

    def _drawable(self, most_points: int | None) -> Result:
        return self._shown.result(self._meta, most_points)

    def _result(self) -> Result:
        result = self._finished.result(self._meta)
        result.table["link"] = self._settings["link"] or ""
        return result


def prepare(
    cluster: Cluster, workload: Any, specs: dict[str, Any], steps: int | None, warmup: int | None
) -> dict[str, Any]:
    """Send the workload to the ranks and try it out there, if they have the memory for it."""
    if isinstance(workload, Workload):
        pairs = [pair for pair in (workload.data, workload.held_out) if isinstance(pair, Sequence)]
        size = sum(getattr(part, "nbytes", 0) for pair in pairs for part in pair)
        # Each rank gets all rows as a pickle, unpacks them, and copies its shares to its device.
        shares, remedy = 2 * size // cluster.size, "use fewer rows, or fewer ranks"
        cluster.run(room.require, "the workload's data", remedy, shares, 2 * size)
    return cluster.run(training_runs.prepare, workload, specs, steps, warmup)[0]


@contextmanager
def released(cluster: Cluster) -> Iterator[None]:
    """Free the workload on the ranks afterwards. A lack of memory is no rank's fault."""
    try:
        yield
    except RankError as error:
        if isinstance(error.cause, room.NoRoom):
            raise room.NoRoom(*error.cause.args) from None
        raise
    finally:
        with suppress(ClusterError, RankError):
            cluster.run(training_runs.release)


def in_words(spec: Any) -> str:
    if isinstance(spec, str):
        return spec
    if is_compressor(spec):
        return describe(spec)
    factory = getattr(spec, "func", spec)
    return str(getattr(factory, "__name__", None) or getattr(factory, "name", "a factory"))
