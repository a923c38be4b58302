"""Fitting a machine's constants to measured times.

The form is NCCL's own, so how a call grows with the ranks is physics and is not fitted. What is
fitted does not depend on the number of ranks: the links, and what a message of some size costs.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from collab.costs.bandwidth import bus_factor
from collab.costs.collectives import COLLECTIVES
from collab.costs.links import Link
from collab.costs.nccl import NETWORK_SHARE, NVLINK_SHARE, Tuning
from collab.results.fitting import robust_fit
from collab.simulation.least_squares import least_squares

if TYPE_CHECKING:
    from collab.simulation.machine import Machine

# Each constant is a first guess times a factor. This is how far the factor's logarithm may stray,
# so that a constant on which the measurements are silent stays at its guess.
SPREADS = {
    "port": 2, "nic_latency": 1, "inside": 1, "inside_latency": 2, "start": 0.7, "per_step": 3,
    "per_peer": 0.5, "overlap": 2, "tree_share": 0.2, "direct_share": 0.4,
}  # fmt: skip
DELAYS, DELAY_SPREAD = 10, 2.5  # a rise for each doubling from 1 KiB to 1 MiB
PULL = 0.7  # of the first guesses, where a measurement's is 1
FEWEST_SIZES, MOST_POINTS, POOR_FIT = 4, 300, 0.3


def fit(blank: Machine, times: pd.DataFrame, network_is_known: bool) -> Machine:
    """`blank` with the constants that explain `times` best, and words for how far to trust them."""
    if times["bytes"].nunique() < FEWEST_SIZES:
        raise ValueError(f"a fit needs {FEWEST_SIZES} message sizes or more, small and large")
    times = times.assign(across=times["world_size"] > blank.gpus_per_node)
    crosses, stays = times["across"].any(), not times["across"].all()
    if crosses and network_is_known:
        raise ValueError("these measurements cross the network, so it is fitted: leave network out")
    emulated = times["link"].iloc[0]
    machine = _fit_links(blank, times) if emulated else _fit_nccl(blank, times)

    errors = [machine.seconds(*call) for call in _calls(times)] / times["seconds"] - 1
    error = errors.abs().median()
    doubts = _doubts(times, error)
    if not crosses:
        network = blank.network if network_is_known else machine.within_node
        machine = machine.replace(network=network)
        if not network_is_known:
            doubts.append(
                "No measurement left a node, so the port is taken to be as fast as a link within "
                "one: give network=, or gpus_per_node=1 to count each rank as a node."
            )
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=3)
    fewest, most = times["world_size"].agg(["min", "max"])
    ranks = f"{fewest:,} to {most:,}" if fewest < most else f"{most:,}"
    sentences = [
        f"Fitted to {', '.join(times['collective'].unique())} on {ranks} ranks, with a median "
        f"error of {error:.0%} there.",
        *doubts,
    ]
    if not stays and blank.gpus_per_node > 1:
        sentences.append("The link within a node is assumed, as nothing was measured on one node.")
    return machine.replace(name=blank.name, basis=" ".join(sentences))


def _calls(times: pd.DataFrame) -> list[tuple[str, float, int]]:
    columns = [times[name].tolist() for name in ("collective", "bytes", "world_size")]
    return list(zip(*columns, strict=True))


def _doubts(times: pd.DataFrame, error: float) -> list[str]:
    """What the measurements cannot show. Time is flat under latency, and rises with the bytes."""
    curves = times.groupby(["collective", "world_size"])
    pace = (times["seconds"] / times["bytes"]).groupby([times["collective"], times["world_size"]])
    found = {
        f"The model misses these measurements by {error:.0%}.": error > POOR_FIT,
        "No message was large enough to show the bandwidth: measure larger ones.": (
            curves["seconds"].max() < 3 * curves["seconds"].min()
        ).all(),
        "No message was small enough to show the latency: measure smaller ones.": (
            pace.max() < 2 * pace.min()
        ).all(),
    }
    return [doubt for doubt, applies in found.items() if applies]


def _fit_links(blank: Machine, times: pd.DataFrame) -> Machine:
    """An emulated link paces every call as the textbook algorithm, so that is what is fitted."""
    links, plain = {}, blank.replace(tuning=None)
    # At a byte a second and no latency, a call's seconds are its bytes through the busiest port.
    counter = plain.replace(network=Link(1), within_node=Link(1))
    for across, rows in times.groupby("across"):
        calls = _calls(rows)
        rounds = np.array([COLLECTIVES[name].usual_cost(n, 1).rounds for name, _, n in calls])
        volume = np.array([counter.seconds(*call) for call in calls])
        latency, per_byte = robust_fit(rounds, volume, rows["seconds"].to_numpy())
        links["network" if across else "within_node"] = Link(1 / per_byte, latency)
    return plain.replace(**links)


def _fit_nccl(blank: Machine, times: pd.DataFrame) -> Machine:
    times = times.sample(min(len(times), MOST_POINTS), random_state=0)
    calls, measured = _calls(times), np.log(times["seconds"].to_numpy())
    machine_at = _machines(blank, times)
    spreads = np.array([*SPREADS.values(), *[DELAY_SPREAD] * DELAYS])

    def residuals(point: np.ndarray, tolerance: float) -> np.ndarray:
        machine = machine_at(point)
        misses = np.log([_by_algorithm(machine.candidates(*call)) for call in calls]).T - measured
        # Cauchy's loss pays little heed to an outlier. And NCCL chooses by its own table, so it
        # sometimes runs the slower algorithm: at a price, a point may be put down to that one.
        losses = np.log1p((misses / tolerance) ** 2) + np.array([[0], [1]])
        roots = np.sign(misses) * np.sqrt(losses)
        return np.concatenate([np.choose(losses.argmin(axis=0), roots), PULL * point / spreads])

    # From a start where the tree is far too quick, every small allreduce would be put down to the
    # ring and stay there. So the search sets out from the best of a few latencies.
    starts = np.outer(range(4), [name == "nic_latency" for name in SPREADS] + [False] * DELAYS)
    start = min(starts.astype(float), key=lambda point: np.square(residuals(point, 0.5)).sum())
    rough = least_squares(lambda point: residuals(point, 0.5), start)
    return machine_at(least_squares(lambda point: residuals(point, 0.15), rough))


def _by_algorithm(candidates: dict[str, float]) -> list[float]:
    """The seconds of the quicker algorithm and of the slower, each under its best protocol."""
    best: dict[str, float] = {}
    for name, seconds in sorted(candidates.items(), key=lambda item: item[1]):
        best.setdefault(name.split()[0], seconds)
    return [min(best.values()), max(best.values())]


def _machines(blank: Machine, times: pd.DataFrame) -> Callable[[np.ndarray], Machine]:
    """A function from the factors' logarithms to a machine. Zeros give the first guess."""
    rates = [bus_factor(name, n) * size for name, size, n in _calls(times)] / times["seconds"]
    steps = times["seconds"] / (times["world_size"] - 1)
    across = times["across"]
    network, inside = (
        Link(float(rates[rows].max()), float(steps[rows].min())) if rows.any() else None
        for rows in (across, ~across)
    )

    def machine_at(point: np.ndarray) -> Machine:
        factors = np.exp(point).tolist()
        factor = dict(zip(SPREADS, factors, strict=False))
        links, constants = {}, {}
        if inside:
            links["within_node"] = Link(
                inside.bandwidth / NVLINK_SHARE * factor["inside"],
                inside.latency / 4 * factor["inside_latency"],
                _in_bits=False,
            )
        if network:
            step = network.latency * factor["per_step"]
            port = network.bandwidth / NETWORK_SHARE * factor["port"]
            links["network"] = Link(port, step * factor["nic_latency"])
            rises = 0.05 * step * np.array([0, *factors[len(SPREADS) :]])
            constants = {
                "per_step": step,
                "per_peer": step * factor["per_peer"],
                "delays": tuple(rises.cumsum().tolist()),
                "direct_share": factor["direct_share"],
            }
            if not inside and port > blank.within_node.bandwidth * NVLINK_SHARE:
                links["within_node"] = Link(2 * port, _in_bits=False)  # it carried these bytes too
        overlap = factor["overlap"] / (1 + factor["overlap"])
        tuning = Tuning(
            start=factor["start"], overlap=overlap, tree_share=factor["tree_share"], **constants
        )
        return blank.replace(tuning=tuning, **links)

    return machine_at
