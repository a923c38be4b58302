"""Fitting time = rounds * latency + bytes / bandwidth to one curve."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import nan
from typing import Any

import numpy as np
import pandas as pd

from collab.costs import cost
from collab.costs.collectives import FORMULAS
from collab.costs.formulas import Cost
from collab.results.curves import Curve

Formula = Callable[[float, int], Cost]
ONE_BIT_METHODS = ("1bit", "1bit-no-ef")
SCALE_BYTES = 4
# A term that is never this share of the time is lost in the noise of the other.
VISIBLE_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Fit:
    """A curve's fitted link. `points` has a row for each size, with the model's time in `model`."""

    formula: str
    points: pd.DataFrame
    cost_at: Formula | None = None
    latency: float = nan
    per_byte: float = nan
    shows_latency: bool = False
    shows_bandwidth: bool = False
    typical_error: float = nan
    note: str = ""

    def obstacle_to_prediction(self) -> str:
        """Why this fit says nothing about other rank counts, or "" if it does."""
        if not (self.shows_latency and self.shows_bandwidth):
            return self.note
        return "" if self.cost_at else "no formula says how its cost grows with the ranks"

    def predict(self, size: int, world_size: int) -> dict[str, Any]:
        """The model's columns for one call. Codec time stays as it was measured for that size."""
        assert self.cost_at is not None
        call = self.cost_at(size, world_size)
        sizes, codec = self.points.index.to_numpy(float), self.points["codec"].to_numpy()
        codec_seconds = float(np.interp(size, sizes, codec) * max(1, size / sizes[-1]))
        seconds = call.rounds * self.latency + call.bytes * self.per_byte + codec_seconds
        return {"seconds": seconds, "rounds": float(call.rounds), "codec_seconds": codec_seconds}


def robust_fit(rounds: np.ndarray, volume: np.ndarray, seconds: np.ndarray) -> tuple[float, float]:
    """Latency and time per byte with the least relative error, paying little heed to spikes.

    Given their ratio, the best scale is a median, so only the ratio needs a search.
    """
    reach = np.log(volume[volume > 0] / rounds[volume > 0])
    low, high = reach.min() - 12, reach.max() + 12
    for _ in range(4):
        grid, step = np.linspace(low, high, 201, retstep=True)
        misses = np.log(seconds) - np.log(np.exp(grid)[:, None] * rounds + volume)
        scales = np.median(misses, axis=1, keepdims=True)
        best = np.log1p(np.abs(misses - scales) / 0.2).sum(axis=1).argmin()
        low, high = grid[best] - step, grid[best] + step
    return float(np.exp(scales[best, 0] + grid[best])), float(np.exp(scales[best, 0]))


def _choose_formula(curve: Curve, points: pd.DataFrame) -> tuple[str, Formula | None]:
    """A curve's cost formula, with its name. None means the rounds and bytes that were counted."""
    collective, n = curve.key["collective"], int(curve.key["world_size"])
    method = str(curve.key["method"]).removesuffix(f"_{collective}").replace("_", "-")
    if method in FORMULAS[collective]:
        return method, partial(cost, collective, method)
    counted = bool((points["wire_bytes"] > 0).all())
    if method in ONE_BIT_METHODS and counted:
        # An all-to-all and an allgather of the signs, with one scale in each rank's chunk.
        chunks = points["wire_bytes"].iloc[-1] / cost("allreduce", "ring", 1, n).bytes
        ratio = max(chunks - SCALE_BYTES * n, 0) / max(points.index[-1], 1)
        return "two-stage plus codec", lambda size, ranks: cost(
            "allreduce", "ring", size * ratio + SCALE_BYTES * ranks, ranks
        )
    if counted and curve.rows["compressed"].any():
        return "counted bytes plus codec", None
    usual = partial(cost, collective, None)
    last = points.iloc[-1]
    expected = usual(points.index[-1], n)
    as_usual = np.allclose(last[["rounds", "wire_bytes"]], [expected.rounds, expected.bytes], 0.01)
    if counted and (points["rounds"] > 0).all() and not as_usual:
        return "counted rounds and bytes", None
    return f"{next(iter(FORMULAS[collective]))} (assumed)", usual


def fit_curve(curve: Curve) -> Fit:
    """Fit one curve of a bandwidth table. Where that cannot be done, the note says why."""
    rows, n = curve.rows, int(curve.key["world_size"])
    # Libraries return at once from an empty message, so its time is not the link's latency.
    rows = rows[(rows["bytes"] > 0) & (rows["seconds"] > 0) & np.isfinite(rows["seconds"])]
    rows = rows.assign(codec=rows["codec_seconds"].fillna(0))
    # Time follows the slowest chain of messages, which can be longer than what any rank sends.
    if "path_bytes" in rows:
        rows = rows.assign(wire_bytes=rows["path_bytes"].fillna(rows["wire_bytes"]))
    points = rows.groupby("bytes")[["seconds", "codec", "rounds", "wire_bytes"]].median()
    points = points[points["seconds"] > points["codec"]]
    if curve.key["collective"] not in FORMULAS:
        return Fit("", points, note=f"{curve.key['collective']} has no cost formula")
    if n < 2:
        return Fit("", points, note="one rank uses no link")
    if len(points) < 3:
        return Fit("", points, note="a fit needs three sizes or more")

    name, formula = _choose_formula(curve, points)
    if formula:
        costs = [formula(size, n) for size in points.index]
        rounds, volume = np.array([(call.rounds, call.bytes) for call in costs]).T
    else:
        usual_rounds = cost(curve.key["collective"], None, 1, n).rounds
        rounds = points["rounds"].where(points["rounds"] > 0, usual_rounds).to_numpy()
        volume = points["wire_bytes"].to_numpy()
    on_link = (points["seconds"] - points["codec"]).to_numpy()
    latency, per_byte = robust_fit(rounds, volume, on_link)

    modelled = rounds * latency + volume * per_byte
    share = rounds * latency / modelled
    shows_latency, shows_bandwidth = share.max() > VISIBLE_SHARE, share.min() < 1 - VISIBLE_SHARE
    notes = {
        "measure smaller sizes to see the latency": not shows_latency,
        "measure larger sizes to see the bandwidth": not shows_bandwidth,
        "some points show the machine, not the emulated link": not rows["link_kept_up"].all(),
    }
    points = points.assign(model=modelled + points["codec"])
    return Fit(
        name,
        points,
        formula,
        latency,
        per_byte,
        bool(shows_latency),
        bool(shows_bandwidth),
        typical_error=float((points["model"] / points["seconds"] - 1).abs().median()),
        note="; ".join(note for note, applies in notes.items() if applies),
    )
