"""A machine's times of many calls, as a result that plots and saves."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pandas as pd

from collab.arguments import as_list, require_count
from collab.costs.units import parse_bytes
from collab.results import Result, provenance
from collab.results.prediction import PredictionResult
from collab.simulation.measurements import CALL, tidy

if TYPE_CHECKING:
    from collab.simulation.machine import Machine

SIZES = [2**power for power in range(10, 35)]


def sweep(
    machine: Machine, collective: str, ranks: int | Iterable[int], sizes: Any
) -> PredictionResult:
    """See `Machine.predict`."""
    calls = [
        (collective, require_count("ranks", n, 2), parse_bytes(size))
        for n in as_list(ranks)
        for size in (SIZES if sizes is None else as_list(sizes))
    ]
    if not calls:
        raise ValueError("nothing to predict: give at least one count of ranks and one size")
    return _priced(machine, pd.DataFrame(calls, columns=CALL), [])


def compare(machine: Machine, measurements: Any) -> PredictionResult:
    """See `Machine.compare`."""
    times, _ = tidy(measurements, machine.gpus_per_node)
    calls = times[CALL].assign(measured_seconds=times["seconds"])
    credit = provenance.describe(measurements.meta) if isinstance(measurements, Result) else []
    return _priced(machine, calls, [f"Points: {passage}" for passage in credit])


def _priced(machine: Machine, calls: pd.DataFrame, notes: list[str]) -> PredictionResult:
    ways = pd.DataFrame(
        [machine.candidates(name, size, n) for name, n, size in calls[CALL].itertuples(index=False)]
    )
    table = calls.assign(seconds=ways.min(axis=1), choice=ways.idxmin(axis=1))
    meta = {
        "kind": "prediction",
        "label": machine.name,
        "candidates": list(ways),
        "notes": [f"Predicted for {machine.hardware}", machine.accuracy, *notes],
    }
    return PredictionResult(table.join(ways), meta)
