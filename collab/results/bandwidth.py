"""Results that time a collective at several message sizes."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from math import nan
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from collab.arguments import as_list, require_count
from collab.costs import algorithm_bandwidth, bus_bandwidth
from collab.costs.collectives import COLLECTIVES
from collab.costs.network import Network, preset
from collab.costs.units import parse_bytes
from collab.results.curves import Curve, bandwidth_curves
from collab.results.fitting import fit_curve
from collab.results.provenance import TOOLS
from collab.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_RANKS = 100_000
# The methods that are a library's own call, whose algorithm the library chooses.
LIBRARY_METHODS = ("fp32", "library", *TOOLS)
_FIRST_COLUMNS = (
    *("method", "collective", "world_size", "transport", "link", "bytes", "seconds"),
    *("algbw_gb_s", "busbw_gb_s", "wire_bytes", "codec_seconds"),
)


def with_bandwidths(table: pd.DataFrame) -> pd.DataFrame:
    """`table` with both bandwidths worked out from its sizes, times and rank counts."""
    calls = table[["collective", "bytes", "seconds", "world_size"]].to_numpy(object).tolist()
    table = table.assign(
        algbw_gb_s=[algorithm_bandwidth(size, seconds) for _, size, seconds, _ in calls],
        busbw_gb_s=[bus_bandwidth(*call) for call in calls],
    )
    return table.reindex(columns=list(dict.fromkeys([*_FIRST_COLUMNS, *table.columns])))


class BandwidthResult(Result):
    """One row for each method and message size."""

    required_columns = ("method", "collective", "world_size", "bytes", "seconds")
    column_defaults: ClassVar[dict[str, Any]] = {
        "transport": "",
        "link": "",
        "wire_bytes": nan,
        "codec_seconds": nan,
        "seconds_low": nan,
        "seconds_high": nan,
        "compressed": False,
        "rounds": nan,
        "link_kept_up": True,
        "model": False,
    }

    def plot(  # type: ignore[override]
        self,
        ax: Axes | None = None,
        *,
        x: str | None = None,
        y: str | None = None,
        model: bool = False,
        footnote: bool = True,
    ) -> Axes:
        """Draw "busbw", "algbw" or "seconds" against "bytes" or "world_size"; return the Axes.

        `y` is "busbw" unless there is a single rank, whose bus bandwidth is zero. `x` is "bytes"
        unless there are more rank counts than sizes. `model=True` draws the fit over the points.
        """
        from collab.results.plots.bandwidth import draw

        return draw(self.complete_table(), self.meta, ax, x=x, y=y, model=model, footnote=footnote)

    def _finding(
        self, x: str | None = None, y: str | None = None, model: bool = False, **_: Any
    ) -> str:
        from collab.results.plots.bandwidth import finding

        return finding(self.complete_table(), self.meta, x, y, model)

    def curves(self, along: str = "bytes") -> list[Curve]:
        """The table's rows in groups within which only `along` varies."""
        return bandwidth_curves(self.complete_table(), self.meta, along)

    def fit(self) -> pd.DataFrame:
        """The link's latency and bandwidth that explain each curve best, and by which formula.

        A figure that the sizes do not determine is NaN, and `note` says why.
        """
        rows = []
        for curve in self.curves():
            fit = fit_curve(curve)
            rows.append(
                {name: value for name, value in curve.key.items() if name != "model"}
                | {
                    "formula": fit.formula,
                    "latency_us": fit.latency * 1e6 if fit.shows_latency else nan,
                    "bandwidth_gb_s": 1e-9 / fit.per_byte if fit.shows_bandwidth else nan,
                    "typical_error": fit.typical_error,
                    "note": fit.note,
                }
            )
        return pd.DataFrame(rows)

    def predict(
        self,
        world_size: int | Iterable[int] | None = None,
        sizes: int | str | Iterable[int | str] | None = None,
        *,
        machine: Network | str | None = None,
    ) -> BandwidthResult:
        """What each curve would be on other rank counts, up to 100,000, as a model.

        Each goes by its own fitted link and formula, or else by `machine`, which knows NCCL's
        algorithms. `sizes` defaults to the measured ones for one rank count, and to the largest
        for several. With `machine`, `world_size` defaults to the measured one.
        """
        if machine is not None and not isinstance(machine, Network):
            machine = preset(str(machine))
        rows, left_out = [], []
        for curve in self.curves():
            as_measured = machine is not None and world_size is None
            asked = [curve.key["world_size"]] if as_measured else as_list(world_size)
            counts = [require_count("world_size", n, 2, MOST_RANKS) for n in asked or [world_size]]
            model = fit_curve(curve) if machine is None else _OnMachine(curve, machine)
            if obstacle := model.obstacle_to_prediction():
                left_out.append(f"{curve.label} ({obstacle})")
                continue
            measured = sorted(set(curve.rows["bytes"]) - {0})
            default = measured if len(counts) == 1 else measured[-1:]
            rows += [
                curve.key
                | {"world_size": n, "bytes": size, "model": True}
                | {"compressed": bool(curve.rows["compressed"].any())}
                | model.predict(size, n)
                for n in counts
                for size in map(parse_bytes, default if sizes is None else as_list(sizes))
            ]
        if not rows:
            raise ValueError(f"nothing to predict from: {'; '.join(left_out) or 'no sizes given'}")
        if left_out:
            warnings.warn(f"left out of the prediction: {'; '.join(left_out)}", stacklevel=2)
        table, meta = pd.DataFrame(rows), {**self.meta, "model": True}
        if machine is not None:  # where the curves were measured no longer matters
            table = table.drop(columns=["source", "run"], errors="ignore").drop_duplicates()
            notes = [f"Predicted for {machine.hardware}", machine.accuracy]
            meta = {"kind": "bandwidth", "model": True, "label": machine.name, "notes": notes}
        elif "sources" in meta:
            meta["sources"] = {name: {**m, "model": True} for name, m in meta["sources"].items()}
        return BandwidthResult(with_bandwidths(table), meta)


@dataclass(frozen=True)
class _OnMachine:
    """A curve's calls as a machine prices them. It stands where a `Fit` would."""

    curve: Curve
    machine: Network

    def _seconds(self, size: int, world_size: int) -> list[float]:
        method, collective = self.curve.key["method"], self.curve.key["collective"]
        ways = self.machine.candidates(collective, size, world_size)
        return [t for way, t in ways.items() if method in (*LIBRARY_METHODS, way.split()[0])]

    def obstacle_to_prediction(self) -> str:
        known = self.curve.key["collective"] in COLLECTIVES and self._seconds(1, 2)
        return "" if known else "a machine prices only the library's own calls and algorithms"

    def predict(self, size: int, world_size: int) -> dict[str, Any]:
        return {"seconds": min(self._seconds(size, world_size)), "transport": "", "link": ""}
