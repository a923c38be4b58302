"""What training runs came to: where they ended, and what they spent to reach a target."""

import math
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from collab.arguments import require_choice
from collab.results import printing
from collab.results.divergence import has_diverged

_SETTINGS = {
    "source": "Source",
    "workload": "Workload",
    "lr": "Rate",
    "world_size": "Ranks",
    "link": "Emulated link",
}
_COSTS = {"step": "steps", "total_bytes_sent": "bytes", "elapsed_seconds": "seconds"}
_NO_METRICS = {*_SETTINGS, *_COSTS, "method", "seed", "worker_error_norm", "server_error_norm"}
_HEADINGS = {
    "loss": "Training loss",
    "held_out_loss": "Validation loss",
    "accuracy": "Held-out accuracy",
}
_SPREADS = {"range": ("median", "min", "max"), "std": ("mean", "std")}


def heading(column: str) -> str:
    return {**_HEADINGS, **_SETTINGS, "method": "Method"}.get(column, column)


def is_loss(metric: str) -> bool:
    return metric.endswith("loss")


def metrics(table: pd.DataFrame) -> list[str]:
    """The loss, and every other measure of the model that has a value somewhere."""
    names = dict.fromkeys([*_HEADINGS, *table.select_dtypes("number")])
    found = (name for name in names if isinstance(name, str) and name not in _NO_METRICS)
    return [name for name in found if name == "loss" or table[name].notna().any()]


def require_metric(table: pd.DataFrame, y: str, target: float | None) -> None:
    if y in _HEADINGS and y not in metrics(table):
        raise ValueError(f"this result has no {y}; it has {', '.join(metrics(table))}")
    require_choice("y", y, metrics(table))
    if target is not None and not (isinstance(target, Real) and math.isfinite(target)):
        raise ValueError(f"target must be a value of {y} to reach, not {target!r}")


def summary(table: pd.DataFrame, target: float | None, y: str, spread: str) -> pd.DataFrame:
    """See `ConvergenceResult.summary`."""
    require_choice("spread", spread, _SPREADS)
    table = table.astype({"loss": float})
    require_metric(table, y, target)
    keys = ["method", *(name for name in _SETTINGS if name in table and table[name].nunique() > 1)]
    measured, rises, ends = metrics(table), _rises(table, y), []
    for key, run in table.groupby([*keys, "seed"], sort=False, dropna=False):
        run = run.sort_values("step", kind="stable")
        end = dict(zip(keys, key, strict=False)) | _end_of(run, measured)
        ends.append(end if target is None else end | _cost_to_reach(run, y, target, rises))
    runs = pd.DataFrame(ends).dropna(axis="columns", how="all")
    by_method = runs.groupby(keys, sort=False, dropna=False)

    centre, *others = _SPREADS[spread]
    figures = [name for name in runs.columns if name not in (*keys, "diverged", "reached")]
    result = by_method[figures].agg(centre)
    if "total_bytes_sent" in result:
        result["total_bytes_sent"] = result["total_bytes_sent"].round().astype("Int64")
    result["seeds"] = by_method.size()
    for name in ["diverged", "reached"] if target is not None else ["diverged"]:
        result[name] = by_method[name].sum()
    for name in figures:
        beside = {f"{name}_{statistic}": statistic for statistic in others}
        if name not in _COSTS and not beside.keys() & figures:  # a user's metric keeps its name
            result = result.assign(**{key: by_method[name].agg(how) for key, how in beside.items()})
    return result


def _end_of(run: pd.DataFrame, measured: list[str]) -> dict[Any, Any]:
    """A run's last value of each metric, which need not be from its last step."""
    end = run[[*measured, "total_bytes_sent", "elapsed_seconds"]].ffill().iloc[-1].to_dict()
    if math.isnan(run["loss"].iloc[-1]):  # what it had before says nothing of where it ended
        end |= {name: np.inf if is_loss(name) else np.nan for name in measured if run[name].any()}
        end["loss"] = np.inf
    return end | {"diverged": has_diverged(run["loss"])}


def _rises(table: pd.DataFrame, y: str) -> bool:
    """Whether more is better. For a user's metric, only the way that training moves it tells."""
    if y == "accuracy" or is_loss(y):
        return y == "accuracy"
    typical = table.groupby("step")[y].median().dropna()
    return bool(typical.iloc[-1] > typical.iloc[0])


def _cost_to_reach(run: pd.DataFrame, y: str, target: float, rises: bool) -> dict[str, Any]:
    there = run[run[y] >= target if rises else run[y] <= target]
    known = {column: name for column, name in _COSTS.items() if run[column].notna().any()}
    costs = {
        f"{name}_to_target": float(there[column].iloc[0]) if len(there) else np.inf
        for column, name in known.items()
    }
    return costs | {"reached": len(there) > 0}


def printed(
    rows: pd.DataFrame, target: float | None = None, y: str = "loss", spread: str = "range"
) -> printing.Printed:
    """A summary as text, with each spread beside its figure."""
    seeds, (centre, *others) = rows["seeds"], _SPREADS[spread]
    figures = list(rows.columns[: list(rows).index("seeds")])
    spreads = set(rows) - set(figures)
    cells = printing.as_text(rows.index.to_frame())
    for name in figures:
        word = printing.wording(name, rows[name])
        beside = [column for each in others if (column := f"{name}_{each}") in spreads]
        values = rows[[name, *beside]].astype(object).to_numpy()
        cells[name] = [_with_spread(*map(word, row)) for row in values]
    cells["seeds"] = seeds.astype(str)
    for name in rows.columns.intersection(["diverged", "reached"]):
        cells[name] = rows[name].astype(str) + " of " + cells["seeds"]

    headings, notes = {name: heading(name) for name in map(str, rows.index.names)}, []
    if seeds.max() > 1:
        count = f"{'up to ' if seeds.nunique() > 1 else ''}{seeds.max()} seeds"
        means = f"Means of {count}, ± one standard deviation."
        notes.append(means if centre == "mean" else f"Medians of {count}, with their range.")
    if target is None:
        totals = {"total_bytes_sent": "Sent", "elapsed_seconds": "Time"}
        headings |= {name: totals.get(name, heading(name)) for name in figures}
    else:
        costs = {"steps_to_target": "Steps", "bytes_to_target": "Sent", "seconds_to_target": "Time"}
        headings[y] = heading(y)
        headings |= {name: f"{word} to {target:g}" for name, word in costs.items() if name in rows}
        headings |= {"reached": "Reached"} if (rows["reached"] < seeds).any() else {}
        notes.append(f"The target is {heading(y).lower()} {target:g}.")
    headings |= {"diverged": "Diverged"} if rows["diverged"].any() else {}
    return printing.Printed(cells, headings, notes)


def _with_spread(figure: str, *spread: str) -> str:
    """`spread` is nothing, a standard deviation, or the least and the most."""
    if not (spread and all(spread)) or spread == (figure, figure):
        return figure
    return f"{figure} ± {spread[0]}" if len(spread) == 1 else f"{figure} ({' to '.join(spread)})"
