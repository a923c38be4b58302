"""Results that set each ZeRO stage's memory and traffic beside the formulas for them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from collab.costs import cost, format_bytes
from collab.results import provenance
from collab.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class MemoryResult(Result):
    """One row for each stage and rank count, of the rank that held or sent the most."""

    required_columns = (
        *("stage", "world_size", "held_bytes", "peak_bytes", "bytes_sent"),
        *("parameter_bytes", "trained_bytes"),
    )

    def against_formulas(self) -> pd.DataFrame:
        """The table with `held_formula` and `sent_formula`: bytes for a rank that trains by Adam.

        A frozen parameter has no gradient and no state, and travels only at stage 3.
        """
        table = self.complete_table()
        stage, n = table["stage"], table["world_size"]
        if not (stage.isin(range(4)) & (n >= 1)).all():
            raise ValueError("a memory result needs stages from 0 to 3, and at least one rank")
        weights, gradients = table["parameter_bytes"], table["trained_bytes"]

        def share(sharded_from: int) -> Any:
            return np.where(stage >= sharded_from, 1 / n, 1)

        held = 2 * gradients * share(1) + gradients * share(2) + weights * share(3)
        # An allreduce is a reduce-scatter and an allgather of equal bytes. Stage 1 gathers again.
        moved = np.choose(
            stage.astype(int),
            [2 * gradients, 3 * gradients, 2 * gradients, gradients + 2 * weights],
        )
        sent = [cost("allgather", "ring", *call).bytes for call in zip(moved, n, strict=True)]
        return table.assign(held_formula=held, sent_formula=sent)

    def plot(self, ax: Axes | None = None, *, footnote: bool = True) -> Axes:  # type: ignore[override]
        """Draw the memory of each stage as bars, the bytes sent beneath, and both formulas."""
        from collab.results.plots.memory import draw

        return draw(self.against_formulas(), self.meta, ax, footnote=footnote)

    def _finding(self, **options: Any) -> str:
        table = self.against_formulas()
        n = int(table["world_size"].max())
        rows = table[table["world_size"] == n].sort_values("stage").drop_duplicates("stage")
        stages = [
            f"stage {row['stage']:.0f} holds {format_bytes(row['held_bytes'])} (formula "
            f"{format_bytes(row['held_formula'])}) and sends {format_bytes(row['bytes_sent'])}"
            for _, row in rows.iterrows()
        ]
        return f"For each rank and step on {provenance.count(n, 'rank')}, {'; '.join(stages)}."
