"""The notebook's side of the live figure: the ranks' points as a table, redrawn in one output."""

from __future__ import annotations

import io
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from IPython.core.getipython import get_ipython
from IPython.display import display

from collab.errors import ClusterError, RankError
from collab.experiments.arguments import require_cluster
from collab.experiments.recorder import Point, Points, collect

if TYPE_CHECKING:
    from collab.cluster import Cluster
    from collab.results import Result

RunKey = tuple[str, int, float | None]  # method, seed and rate
_LEAST_PAUSE = 1.5
_SHARE_OF_TIME = 0.05  # drawing takes a core from the ranks
_MOST_POINTS = 300  # of one run in a figure that is about to be drawn again


def notebook() -> Any:
    """The IPython shell, if it can show pictures."""
    shell = get_ipython()
    return shell if hasattr(shell, "kernel") else None


class Runs:
    """Every rank's points of every run."""

    def __init__(self) -> None:
        self.points: dict[RunKey, dict[int, list[Point]]] = {}

    def add(self, rank: int, batch: Points) -> None:
        ranks = self.points.setdefault((batch.method, batch.seed, batch.lr), {})
        if batch.first == 0 and rank in ranks:  # a run that is done again replaces the old one
            del ranks[rank]
        ranks.setdefault(rank, []).extend(batch.points)

    def result(self, meta: dict[str, Any], most_points: int | None = None) -> Result:
        import pandas as pd

        from collab.results import Result
        from collab.results.convergence import has_diverged

        tables = []
        for (method, seed, lr), ranks in self.points.items():
            table = pd.DataFrame(_over_ranks(list(ranks.values())))
            table.insert(0, "method", method)
            table.insert(1, "seed", seed)
            table["lr"] = math.nan if lr is None else lr
            table["diverged"] = has_diverged(table["loss"])
            if most_points:
                table = table[:: -math.ceil(len(table) / most_points)][::-1]
            tables.append(table)
        if not tables:
            raise ValueError("nothing has been recorded: call a Recorder in a loop on the ranks")
        return Result(pd.concat(tables, ignore_index=True), meta)


def _over_ranks(ranks: list[list[Point]]) -> dict[str, np.ndarray]:
    """One row for each step that all these ranks have reached."""
    length = min(map(len, ranks))
    values = np.array([points[:length] for points in ranks], float)
    step, loss, accuracy, worker, server, sent, seconds = values.transpose(2, 0, 1)
    with np.errstate(all="ignore"):
        scored = ~np.isnan(accuracy)
        return {
            "step": step[0].astype(int),
            "loss": loss.mean(axis=0),
            "worker_error_norm": np.sqrt((worker**2).mean(axis=0)),
            "server_error_norm": np.sqrt((server**2).sum(axis=0)),  # its chunks, end to end
            "total_bytes_sent": sent.max(axis=0).astype(int),
            "elapsed_seconds": seconds.max(axis=0),
            "accuracy": np.nansum(accuracy, axis=0) / scored.sum(axis=0),
        }


class LiveFigure:
    """One output in the running cell. `result(most_points)` gives what there is to draw."""

    def __init__(self, result: Callable[[int | None], Result], **options: Any) -> None:
        self._result, self._options = result, options
        self._handle: Any = None
        self._due = time.monotonic() + _LEAST_PAUSE

    def refresh(self) -> None:
        if time.monotonic() >= self._due:
            began = time.process_time()
            self._draw(self._result(_MOST_POINTS), footnote=False)
            pause = (time.process_time() - began) / _SHARE_OF_TIME
            self._due = time.monotonic() + min(max(pause, _LEAST_PAUSE), 10)

    def finish(self) -> None:
        self._draw(self._result(None), footnote=True)

    def remove(self) -> None:
        if self._handle is not None:
            self._handle.update({"text/plain": ""}, raw=True)

    def finish_with_cell(self) -> None:
        """Leave the finished figure, unless the rest of the cell plots the result itself."""
        from collab.results.convergence import ConvergenceResult

        events, plots_so_far = notebook().events, ConvergenceResult._plots_drawn

        def at_end(_: Any) -> None:
            events.unregister("post_run_cell", at_end)
            if ConvergenceResult._plots_drawn == plots_so_far:
                self.finish()
            else:
                self.remove()

        events.register("post_run_cell", at_end)

    def _draw(self, result: Result, footnote: bool) -> None:
        from matplotlib.figure import Figure

        from collab.results.plots.convergence import draw

        options: dict[str, Any] = {"x": "step", "y": "loss", "errors": False} | self._options
        # Not pyplot's, or the notebook would show it a second time when the cell ends.
        figure = Figure((9, 7 if options["errors"] else 5.6), layout="constrained")
        draw(result, figure.add_subplot(), footnote=footnote, **options)
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=100)
        bundle = {"image/png": picture.getvalue(), "text/plain": "<Figure: training so far>"}
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)


class Watch:
    """Gathers what `Recorder`s note on the ranks. Made by `collab.experiments.watch`."""

    def __init__(self, cluster: Cluster, workload: str | None, options: dict[str, Any]) -> None:
        self._cluster, self._options, self._runs = cluster, options, Runs()
        settings = {"workload": workload}
        self._meta = {"kind": "convergence", "settings": settings}
        self._meta["environment"] = cluster.environment
        self._figure: LiveFigure | None = None
        cluster.run(collect)  # left over from before
        cluster.listeners.append(self)

    def __call__(self, rank: int, item: Any) -> None:
        if not isinstance(item, Points):
            return
        self._runs.add(rank, item)
        if shell := notebook():
            if self._figure is None:
                self._figure = LiveFigure(self._drawable, **self._options)
                shell.events.register("post_run_cell", self._end_cell)
            self._figure.refresh()

    def result(self) -> Result:
        """All the runs so far. A run with the name, seed and rate of an older one replaces it."""
        self._fetch_the_rest()
        return self._runs.result(self._meta)

    def stop(self) -> None:
        """Take no more points. `result()` still gives those there are."""
        self._fetch_the_rest()
        if self in self._cluster.listeners:
            self._cluster.listeners.remove(self)

    def _drawable(self, most_points: int | None) -> Result:
        return self._runs.result(self._meta, most_points)

    def _fetch_the_rest(self) -> None:
        if self in self._cluster.listeners:
            with suppress(ClusterError, RankError):  # with the ranks gone, keep what has come
                for rank, batches in enumerate(self._cluster.run(collect)):
                    for batch in batches:
                        self._runs.add(rank, batch)

    def _end_cell(self, _: Any) -> None:
        notebook().events.unregister("post_run_cell", self._end_cell)
        figure, self._figure = self._figure, None
        self._fetch_the_rest()
        if figure is not None:
            figure.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<Watch of {len(self._runs.points)} recorded runs>"


def watch(
    cluster: Cluster, workload: str | None = None, *, x: str = "step", errors: bool = False
) -> Watch:
    """Draw what `Recorder`s note on the ranks, under the cell that is running.

    `workload` goes in the title; `x` and `errors` are as for `plot`. This takes the place of any
    earlier watch on the cluster.
    """
    from collab.results.plots.convergence import X_AXES
    from collab.results.plots.frame import check_choice

    require_cluster(cluster)
    check_choice("x", x, X_AXES)
    for listener in list(cluster.listeners):
        if isinstance(listener, Watch):
            listener.stop()
    return Watch(cluster, workload and str(workload), {"x": x, "errors": errors})
