"""From the ranks' readings to the table of a convergence result."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

import collab
from collab.experiments.live.recorder import Reading, Readings

RunKey = tuple[str, int, float | None, str]  # method, seed, rate and link


class RecordedRuns:
    """Every rank's readings of every run."""

    def __init__(self, parts: Iterable[tuple[int, Readings]] = ()) -> None:
        self.readings: dict[RunKey, dict[int, list[Reading]]] = {}
        for rank, part in parts:
            self.add(rank, part)

    def add(self, rank: int, part: Readings) -> None:
        ranks = self.readings.setdefault((part.method, part.seed, part.lr, part.link), {})
        if part.first == 0:  # a run that is done again replaces the old one
            ranks.pop(rank, None)
        ranks.setdefault(rank, []).extend(part.readings)

    def result(self, meta: dict[str, Any], most_points: int | None = None) -> collab.Result:
        import pandas as pd

        from collab.results.divergence import has_diverged

        tables = []
        for (method, seed, lr, link), ranks in self.readings.items():
            table = pd.DataFrame(_over_ranks(list(ranks.values())))
            table.insert(0, "method", method)
            table.insert(1, "seed", seed)
            table["lr"] = math.nan if lr is None else lr
            table["diverged"] = has_diverged(table["loss"])
            table["link"] = link
            if most_points:
                table = table[:: -math.ceil(len(table) / most_points)][::-1]
            tables.append(table)
        if not tables:
            raise ValueError("nothing has been recorded: call a Recorder in a loop on the ranks")
        return collab.Result(pd.concat(tables, ignore_index=True), meta)


def _over_ranks(ranks: list[list[Reading]]) -> dict[str, np.ndarray]:
    """One row for each step that all these ranks have reached."""
    length = min(map(len, ranks))
    ranks = [readings[:length] for readings in ranks]
    values = np.array([[reading[:-1] for reading in readings] for readings in ranks], float)
    names = dict.fromkeys(name for readings in ranks for each in readings for name in each.metrics)
    metrics = {
        name: np.array([[each.metrics.get(name, np.nan) for each in rank] for rank in ranks])
        for name in names
    }
    step, loss, accuracy, worker, server, sent, seconds, held_out = values.transpose(2, 0, 1)
    with np.errstate(all="ignore"):
        return {
            "step": step[0].astype(int),
            "loss": loss.mean(axis=0),
            "worker_error_norm": np.sqrt((worker**2).mean(axis=0)),
            "server_error_norm": np.sqrt((server**2).sum(axis=0)),  # its chunks, end to end
            "total_bytes_sent": sent.max(axis=0).astype(int),
            "elapsed_seconds": seconds.max(axis=0),
            "accuracy": _mean_of_those_given(accuracy),
            "held_out_loss": _mean_of_those_given(held_out),
            **{name: _mean_of_those_given(given) for name, given in metrics.items()},
        }


def _mean_of_those_given(values: np.ndarray) -> np.ndarray:
    return np.nansum(values, axis=0) / (~np.isnan(values)).sum(axis=0)
