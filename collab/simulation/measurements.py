"""Measured times of collectives, from wherever a user has them, as one plain table."""

import warnings
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from collab.arguments import require_name
from collab.costs.collectives import FORMULAS
from collab.results import Result, load, provenance, read_log, storage
from collab.results.bandwidth import LIBRARY_METHODS, BandwidthResult, with_bandwidths
from collab.results.logs.text import collective_named

CALL = ["collective", "world_size", "bytes"]
ARGONNE = (
    "Measured and published by the Argonne Leadership Computing Facility "
    "(github.com/argonne-lcf/alcf-nccl-tests, at 385be33)"
)


def measured_times(cluster: str = "polaris") -> BandwidthResult:
    """nccl-tests on A100s at Argonne: "polaris", with 4 GPUs a node, or "sophia", with 8."""
    with files(__package__).joinpath("data/alcf-nccl-times.csv").open() as file:
        table = pd.read_csv(file)
    require_name("measured cluster", cluster, list(table["machine"].unique()))
    rows = table[table["machine"] == cluster].rename(columns={"gpus": "world_size"})
    rows = rows[[*CALL, "gpus_per_node"]].assign(
        seconds=rows["microseconds"] / 1e6, method=provenance.NCCL_TESTS, transport="nccl", link=""
    )
    meta = {"kind": "bandwidth", "label": cluster.title(), "notes": [ARGONNE]}
    return BandwidthResult(with_bandwidths(rows), meta | {"environment": {"gpu": "A100 40GB"}})


def tidy(measurements: Any, gpus_per_node: int) -> tuple[pd.DataFrame, str]:
    """The median `seconds` of each call and its emulated `link`, and the GPU if one is named.

    `measurements` is a bandwidth result, a DataFrame, the path of either or of a log, or a list.
    """
    given = list(measurements) if isinstance(measurements, list | tuple) else [measurements]
    if not given:
        raise ValueError("there are no measurements")
    parts = [_opened(part) for part in given]
    table = pd.concat([_rows_of(part) for part in parts], ignore_index=True)
    for name in ("machine", "transport", "link"):
        values = table[name].dropna().unique().tolist() if name in table else []
        if len(values) > 1:
            raise ValueError(f"these measurements mix the {name}s {values}; give the rows of one")
    if "gpus_per_node" in table and (
        stated := {*table["gpus_per_node"].dropna()} - {gpus_per_node}
    ):
        raise ValueError(f"gpus_per_node is {gpus_per_node}, but rows say {min(stated):g}")

    # One rank sends nothing, and a library returns at once from an empty message.
    usable = table["collective"].isin(FORMULAS) & (table["world_size"] > 1) & (table["bytes"] > 0)
    if not usable.any():
        raise ValueError(
            f"no measurement has two ranks or more, some bytes, and one of {', '.join(FORMULAS)}"
        )
    calls = table[usable].groupby(CALL, as_index=False)[["seconds"]].median()
    sources = [provenance.sources(part.meta) for part in parts if isinstance(part, Result)]
    places = [meta.get("environment") or {} for source in sources for meta in source.values()]
    on_gpus = [place for place in places if place.get("gpu") and place.get("device") != "cpu"]
    for place in on_gpus:
        _check_hosts(place.get("world_size"), place.get("hosts"), gpus_per_node)
    gpus = sorted({str(place["gpu"]) for place in on_gpus})
    if len(gpus) > 1:
        warnings.warn(f"these measurements mix the GPUs {gpus}, as one machine", stacklevel=3)
    return calls.assign(link=table["link"].iloc[0]), gpus[0] if len(gpus) == 1 else ""


def _opened(part: Any) -> BandwidthResult | pd.DataFrame:
    if isinstance(part, str | PathLike) and Path(part).suffix.lower() == ".csv":
        part = pd.read_csv(part)
    elif isinstance(part, str | PathLike):
        part = load(part) if storage.looks_like_result(part) else read_log(part)
    if not isinstance(part, BandwidthResult | pd.DataFrame):
        raise TypeError(
            "measurements are bandwidth results, paths of logs, or a DataFrame with the columns "
            f"collective, world_size, bytes and seconds, not a {type(part).__name__}"
        )
    return part


def _rows_of(part: BandwidthResult | pd.DataFrame) -> pd.DataFrame:
    """The library's own calls. An algorithm or compressor of the user's is not the machine's."""
    table = part.complete_table() if isinstance(part, Result) else part
    if missing := [name for name in (*CALL, "seconds") if name not in table]:
        raise ValueError(f"the measurements lack {missing}; their columns are {list(table)}")
    table = table.assign(link=table["link"].fillna("") if "link" in table else "")
    for name, what in (("model", "predictions"), ("compressed", "compressed calls")):
        if name in table and len(table) and (table := table[~table[name].eq(True)]).empty:
            raise ValueError(f"these are all {what}; a machine is fitted to plain measured calls")
    if "method" in table and table["method"].nunique() > 1:
        methods = table["method"].unique().tolist()
        if (table := table[table["method"].isin(LIBRARY_METHODS)]).empty:
            raise ValueError(f"none of {methods} is the library's call; give the rows of one")
    for name in ("world_size", "bytes", "seconds"):
        numbers = pd.to_numeric(table[name], errors="coerce").astype(float)
        fine = np.isfinite(numbers) & (numbers >= 0)
        if name == "world_size":
            fine &= numbers % 1 == 0
        elif name == "seconds":
            fine &= (numbers > 0) | (table["bytes"] == 0) | (table["world_size"] == 1)
        if not fine.all():
            row, value = next(iter(table.loc[~fine, name].items()))
            raise ValueError(f"row {row} of the measurements has {name} = {value!r}")
        table = table.assign(**{name: numbers})
    names = {name: collective_named(str(name)) or name for name in table["collective"].unique()}
    if unknown := [name for name in names.values() if name not in {*FORMULAS, "barrier"}]:
        warnings.warn(f"left out, as there is no model of them: {unknown}", stacklevel=2)
    return table.assign(collective=table["collective"].map(names)).astype({"world_size": int})


def _check_hosts(ranks: int | None, hosts: int | None, gpus_per_node: int) -> None:
    if ranks and hosts and -(-ranks // gpus_per_node) != hosts:
        warnings.warn(
            f"gpus_per_node is {gpus_per_node}, but a run had {ranks} ranks on "
            f"{provenance.count(hosts, 'host')}, so its times are put down to the wrong link",
            stacklevel=2,
        )
