"""Results that hold a machine's predicted times of collectives, and any measured ones beside."""

from __future__ import annotations

from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from collab.costs.units import format_bytes, parse_bytes
from collab.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class PredictionResult(Result):
    """One row for each call: its `seconds`, NCCL's `choice`, and a column for every candidate."""

    required_columns = ("collective", "world_size", "bytes", "seconds", "choice")

    def errors(self, smallest: int | str = 0) -> pd.DataFrame:
        """For each curve from `smallest` bytes up: the median error, and the worst as a factor."""
        table = self.complete_table()
        if "measured_seconds" not in table:
            raise ValueError("nothing was measured here; use machine.compare(measurements)")
        table = table[table["bytes"] >= parse_bytes(smallest)]
        if table.empty:
            raise ValueError(f"no measured message has {smallest} or more")
        ratio = table["seconds"] / table["measured_seconds"]
        table = table.assign(error=(ratio - 1).abs(), factor=np.maximum(ratio, 1 / ratio))
        return table.groupby(["collective", "world_size"], as_index=False).agg(
            points=("error", "size"),
            median_error=("error", "median"),
            worst_factor=("factor", "max"),
        )

    def plot(self, ax: Axes | None = None, *, footnote: bool = True) -> Axes:  # type: ignore[override]
        """Draw time against size. A single curve with no measurements shows every candidate."""
        from collab.results.plots.prediction import draw

        return draw(self.complete_table(), self.meta, ax, footnote=footnote)

    def _finding(self, **options: Any) -> str:
        if "measured_seconds" in self.table:
            errors = [
                f"{row['median_error']:.0%} for {row['collective']} on {row['world_size']:,} ranks"
                for _, row in self.errors().iterrows()
            ]
            return f"The median error is {', '.join(errors)}."
        sentences = []
        for (collective, n), rows in self.complete_table().groupby(["collective", "world_size"]):
            runs = groupby(rows.sort_values("bytes").to_dict("records"), lambda row: row["choice"])
            spans = [f"{way} from {format_bytes(next(run)['bytes'])}" for way, run in runs]
            sentences.append(f"For {collective} on {n:,} ranks the choice is {', '.join(spans)}.")
        return " ".join(sentences)
