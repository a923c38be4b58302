"""Results that split a training step's time into compute, codec and wire."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from collab.costs.units import format_gbit, format_seconds
from collab.results import provenance
from collab.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class StepTimeResult(Result):
    """One row for each method and link. The first method is the baseline."""

    required_columns = (
        *("method", "link_gbit_s", "compute_seconds", "codec_seconds"),
        *("wire_seconds", "wire_bytes"),
    )
    column_defaults: ClassVar[dict[str, Any]] = {"link_kept_up": True}

    def bars(self) -> pd.DataFrame:
        """The seconds of a step as the plot draws them: a row for each link, slowest first.

        Where the machine was slower than the link, the wire's part is bytes over speed.
        """
        table = self.complete_table()
        if table.duplicated(["method", "link_gbit_s"]).any():
            raise ValueError(
                "a method is here twice on one link: choose one with .where(source=...), or give "
                "the methods labels of their own"
            )
        modelled = table["wire_bytes"] * 8e-9 / table["link_gbit_s"]
        wire = table["wire_seconds"].where(table["link_kept_up"], modelled)
        table["seconds"] = table["compute_seconds"] + table["codec_seconds"] + wire
        bars = table.pivot(index="link_gbit_s", columns="method", values="seconds")
        return bars.reindex(columns=table["method"].unique())

    def break_even(self) -> pd.Series:
        """For each method, the link speed in Gbit/s below which it is faster than the baseline.

        That is where the bytes it saves take as long as its extra codec and compute time, unless
        the measured steps cross elsewhere. It is 0 for a method that saves no bytes, and infinite
        for one that costs no extra time.
        """
        bars, table = self.bars(), self.complete_table()
        table["work"] = table["compute_seconds"] + table["codec_seconds"]
        typical = table.groupby("method", sort=False)[["wire_bytes", "work"]].median()
        baseline, speeds = typical.iloc[0], {}
        for method, own in typical.iloc[1:].iterrows():
            saved = (baseline["wire_bytes"] - own["wire_bytes"]) * 8e-9
            gains = (bars[baseline.name] - bars[method]).dropna()
            extra = own["work"] - baseline["work"]
            speeds[method] = _crossing(saved, extra, gains) if saved > 0 else 0.0
        return pd.Series(speeds, dtype=float, name="break_even_gbit_s")

    def plot(self, ax: Axes | None = None, *, footnote: bool = True) -> Axes:  # type: ignore[override]
        """Draw each method's step as a stacked bar at each link speed, and mark the break-even."""
        from collab.results.plots.step_time import draw

        table, words = self.complete_table(), (self._verdicts(), self._doubts())
        return draw(table, self.meta, self.break_even(), *words, ax, footnote=footnote)

    def _verdicts(self) -> dict[Any, str]:
        """Each method's break-even, in words."""
        codec = self.table.groupby("method", sort=False)["codec_seconds"].median()
        verdicts = {}
        for method, speed in self.break_even().items():
            if 0 < speed < math.inf:
                unit = 10 ** math.floor(math.log10(speed) - 1)  # round down, to promise no more
                verdicts[method] = f"pays below {format_gbit(int(speed / unit + 1e-6) * unit)}"
            elif not speed:
                verdicts[method] = "saves no bytes"
            elif codec.to_dict()[method] > codec.iloc[0]:  # its compute hid that, perhaps by chance
                verdicts[method] = "pays on every link measured"
            else:
                verdicts[method] = "pays on any link"
        return verdicts

    def _doubts(self) -> list[str]:
        """A sentence for each method that is also faster somewhere above its break-even."""
        bars, notes = self.bars(), []
        for method, speed in self.break_even().loc[lambda speeds: speeds > 0].items():
            ahead = bars.index[(bars.index > speed * 1.001) & (bars[method] < bars.iloc[:, 0])]
            if links := " and ".join(map(format_gbit, ahead)):
                notes.append(f"{method} is ahead again at {links}, so its break-even is uncertain.")
        return notes

    def _finding(self, **options: Any) -> str:
        bars = self.bars()
        steps = [
            f"{format_seconds(step)} with {name}" for name, step in bars.iloc[0].dropna().items()
        ]
        words = f"At {format_gbit(bars.index[0])} a step takes {provenance.listed(steps)}."
        if verdicts := [f"{name} {verdict}" for name, verdict in self._verdicts().items()]:
            words += f" Against {bars.columns[0]}, {provenance.listed(verdicts)}."
        return words


def _crossing(saved_gbit: float, extra_seconds: float, gains: pd.Series) -> float:
    """The speed at which the gain, saved ÷ speed - extra, is zero.

    `gains` are the measured ones by link, and overrule the formula: the answer lies between the
    slowest link with no gain and the link before it.
    """
    losing = gains.index[gains <= 0]
    high = losing[0] if len(losing) else math.inf
    low = max(gains.index[gains.index < high], default=0.0)
    speed = saved_gbit / extra_seconds if extra_seconds > 0 else math.inf
    if low < speed <= high or math.isclose(speed, high):
        return speed
    if low and high < math.inf:  # a gain is a straight line against 1 / speed
        share = gains[low] / (gains[low] - gains[high])
        return 1 / ((1 - share) / low + share / high)
    nearest = low or high
    extra_there = saved_gbit / nearest - gains[nearest]
    return saved_gbit / extra_there if extra_there > 0 else math.inf
