"""Results that count the tokens which each rank's experts were given."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd

from collab.results import provenance
from collab.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class ExpertLoadResult(Result):
    """One row for each rank and expert that it keeps: the `tokens` computed, and those `dropped`.

    A token counts once for each expert that it chose.
    """

    required_columns = ("rank", "expert", "tokens", "dropped")

    def summary(self) -> pd.DataFrame:
        """For each source, the `busiest_rank`, and its tokens over the mean: the `imbalance`."""
        rows = {}
        for source, table in self._by_source().items():
            load, dropped = table.groupby("rank")["tokens"].sum(), table["dropped"].sum()
            rows[source] = {
                "busiest_rank": load.idxmax(),
                "imbalance": load.max() / load.mean() if load.any() else 1.0,
                "idle_experts": int((table.groupby("expert")["tokens"].sum() == 0).sum()),
                "dropped_share": dropped / max(dropped + load.sum(), 1),
            }
        return pd.DataFrame.from_dict(rows, orient="index")

    def plot(self, ax: Axes | None = None, *, footnote: bool = True) -> Axes:  # type: ignore[override]
        """Draw a bar for each rank, with a piece for each of its experts and one for the drops."""
        from collab.results.plots.expert_load import draw

        return draw(self._by_source(), self.meta, ax, footnote=footnote)

    def _by_source(self) -> dict[str, pd.DataFrame]:
        table = self.complete_table()
        counts = table[list(self.required_columns)].apply(pd.to_numeric, errors="coerce")
        if not (counts >= 0).all(axis=None):
            raise ValueError(f"{', '.join(self.required_columns)} must all be numbers from 0 up")
        if "source" not in table:
            return {provenance.default_name(self.meta): counts}
        return {str(name): rows for name, rows in counts.groupby(table["source"], sort=False)}

    def _finding(self, **options: Any) -> str:
        summary = self.summary()
        return " ".join(
            f"{f'{source}: rank' if len(summary) > 1 else 'Rank'} {row['busiest_rank']:.0f} "
            f"computes {row['imbalance']:.2f} times the mean number of tokens, and "
            f"{row['dropped_share']:.0%} are dropped."
            for source, row in summary.iterrows()
        )
