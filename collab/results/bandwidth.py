"""Results that time a collective at several message sizes."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from math import nan
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from collab.costs import algorithm_bandwidth, bus_bandwidth, format_bytes
from collab.costs.units import parse_bytes
from collab.results import provenance
from collab.results.curves import Curve, Wording, split
from collab.results.fitting import fit_curve
from collab.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_RANKS = 100_000
WORDING: Wording = {
    "method": str,
    "collective": str,
    "world_size": lambda n: provenance.count(int(n), "rank"),
    "bytes": format_bytes,
    "transport": str,
    "link": lambda link: link and f"emulated {link}",
    "dtype": str,
    "run": lambda run: f"run {run:g}" if run > 1 else "",
    "model": lambda model: "model" if model else "",
}


def with_bandwidths(table: pd.DataFrame) -> pd.DataFrame:
    """`table` with both bandwidths worked out from its sizes, times and rank counts."""
    calls = table[["collective", "bytes", "seconds", "world_size"]].to_numpy(object).tolist()
    return table.assign(
        algbw_gb_s=[algorithm_bandwidth(size, seconds) for _, size, seconds, _ in calls],
        busbw_gb_s=[bus_bandwidth(*call) for call in calls],
    )


def _as_list(values: Any) -> list[Any]:
    return list(values) if pd.api.types.is_list_like(values) else [values]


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

        return draw(self, ax, x=x, y=y, model=model, footnote=footnote)

    def _finding(self, **options: Any) -> str:
        from collab.results.plots.bandwidth import finding

        return finding(self, options.get("x"), options.get("y"), options.get("model", False))

    def curves(self, along: str = "bytes") -> list[Curve]:
        """The table's rows in groups within which only `along` varies."""
        wording = {name: words for name, words in WORDING.items() if name != along}
        return split(self.complete_table(), self.meta, wording)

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
        world_size: int | Iterable[int],
        sizes: int | str | Iterable[int | str] | None = None,
    ) -> BandwidthResult:
        """What each fitted curve would be on other rank counts, up to 100,000, as a model.

        `sizes` defaults to the measured ones for one rank count, and to the largest for several.
        """
        counts = _as_list(world_size)
        if not counts or not all(
            isinstance(n, Integral) and 2 <= int(n) <= MOST_RANKS for n in counts
        ):
            raise ValueError(
                f"world_size must be whole numbers from 2 to {MOST_RANKS:,}, not {world_size!r}"
            )
        rows, left_out = [], []
        for curve in self.curves():
            fit = fit_curve(curve)
            if obstacle := fit.obstacle_to_prediction():
                left_out.append(f"{curve.label} ({obstacle})")
                continue
            measured = sorted(set(curve.rows["bytes"]) - {0})
            default = measured if len(counts) == 1 else measured[-1:]
            rows += [
                curve.key
                | {"world_size": int(n), "bytes": size, "model": True}
                | {"compressed": bool(curve.rows["compressed"].any())}
                | fit.predict(size, int(n))
                for n in counts
                for size in map(parse_bytes, default if sizes is None else _as_list(sizes))
            ]
        if not rows:
            raise ValueError(f"nothing to predict from: {'; '.join(left_out) or 'no sizes given'}")
        if left_out:
            warnings.warn(f"left out of the prediction: {'; '.join(left_out)}", stacklevel=2)
        meta = {**self.meta, "model": True}
        if "sources" in meta:
            meta["sources"] = {name: {**m, "model": True} for name, m in meta["sources"].items()}
        return BandwidthResult(with_bandwidths(pd.DataFrame(rows)), meta)
