"""Following the training loops that a user writes, from the notebook."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any, Self

import collab
from collab.arguments import require_choice
from collab.errors import ClusterError, RankError
from collab.experiments.arguments import require_cluster
from collab.experiments.live.figure import LiveFigure, after_cell, notebook
from collab.experiments.live.recorder import Readings, collect
from collab.experiments.live.runs import RecordedRuns


class Watch:
    """Gathers what `Recorder`s note on the ranks. Made by `collab.experiments.watch`."""

    def __init__(
        self, cluster: collab.Cluster, workload: str | None, options: dict[str, Any]
    ) -> None:
        self._cluster, self._options, self._runs = cluster, options, RecordedRuns()
        settings = {"workload": workload}
        self._meta = {"kind": "convergence", "settings": settings}
        self._meta["environment"] = cluster.environment
        self._figure: LiveFigure | None = None
        cluster.run(collect)  # left over from before
        cluster.listeners.append(self)

    def __call__(self, rank: int, item: Any) -> None:
        if not isinstance(item, Readings):
            return
        self._runs.add(rank, item)
        if notebook():
            if self._figure is None:
                self._figure = LiveFigure(partial(self._runs.result, self._meta), **self._options)
                after_cell(self._end_cell)
            self._figure.refresh()

    def result(self) -> collab.Result:
        """All the runs so far. One with the name, seed, rate and link of another replaces it."""
        self._fetch_the_rest()
        return self._runs.result(self._meta)

    def stop(self) -> None:
        """Take no more readings. `result()` still gives those there are."""
        self._fetch_the_rest()
        if self in self._cluster.listeners:
            self._cluster.listeners.remove(self)

    def _fetch_the_rest(self) -> None:
        if self in self._cluster.listeners:
            with suppress(ClusterError, RankError):  # with the ranks gone, keep what has come
                for rank, batches in enumerate(self._cluster.run(collect)):
                    for batch in batches:
                        self._runs.add(rank, batch)

    def _end_cell(self, _: Any) -> None:
        figure, self._figure = self._figure, None
        self._fetch_the_rest()
        if figure is not None:
            figure.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<Watch of {len(self._runs.readings)} recorded runs>"


def watch(
    cluster: collab.Cluster,
    workload: str | None = None,
    *,
    x: str = "step",
    y: str = "loss",
    errors: bool = False,
) -> Watch:
    """Draw what `Recorder`s note on the ranks, under the cell that is running.

    `workload` goes in the title; `x`, `y` and `errors` are as for `plot`. This takes the place
    of any earlier watch on the cluster.
    """
    from collab.results.plots.convergence import X_AXES

    require_cluster(cluster)
    require_choice("x", x, X_AXES)
    for listener in list(cluster.listeners):
        if isinstance(listener, Watch):
            listener.stop()
    return Watch(cluster, workload and str(workload), {"x": x, "y": y, "errors": errors})
