"""Timing the 1-bit allreduce on one rank, against plain copies of the bytes that it must move."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import collab
from collab.algorithms.cases import ITEM_BYTES
from collab.costs import format_bytes
from collab.experiments.arguments import duration, require_cluster
from collab.experiments.on_ranks import roofline as on_ranks
from collab.experiments.on_ranks.free_memory import NotEnoughMemory
from collab.experiments.sweeps.bandwidth import labelled, naming_the_point, whole_sizes
from collab.experiments.sweeps.sweep import Sweep, refusing

_SMALLEST, _LARGEST = 8 << 10, {"cpu": 32 << 20, "cuda": 512 << 20}


def roofline(
    cluster: collab.Cluster,
    *,
    methods: Any = ("1bit", "1bit-plain"),
    sizes: Iterable[int | str] | int | str | None = None,
    seconds: float | str = 0.15,
    progress: bool | None = None,
) -> collab.Result:
    """How near a compressed allreduce comes to the speed of memory, on rank 0 alone.

    The roof, method "copy", is three copies of the array: they move the bytes that a 1-bit
    allreduce must, and compute nothing. "1bit" is the fused kernels and "1bit-plain" the same
    arithmetic in array operations. Other `methods`, `sizes` and `seconds` are as for `bandwidth`.
    An interrupt returns the sizes that have finished.
    """
    require_cluster(cluster)
    seconds = duration("seconds", seconds)
    specs = {"copy": "copy"} | labelled(methods, "allreduce")
    if specs["copy"] != "copy":
        raise ValueError("'copy' is the roof's label: give your method another")

    def check(largest: int) -> None:
        with refusing(TypeError, ValueError):
            cluster.run(on_ranks.check, specs, largest)

    if sizes is None:
        sizes = [size for k in range(20) if (size := _SMALLEST * 4**k) <= _LARGEST[cluster.device]]
        try:
            check(sizes[-1])
        except NotEnoughMemory:  # a small GPU
            sizes.pop()
    chosen = whole_sizes(sizes, ITEM_BYTES)
    check(chosen[-1])

    def row(label: str, size: int) -> dict[str, Any]:
        with naming_the_point(label, size):
            return {"method": label} | cluster.run(on_ranks.measure, specs[label], size, seconds)[0]

    alone = {"world_size": 1, "hosts": 1, "shared_gpu": False, "oversubscribed": False, "mpi": None}
    sweep = Sweep(cluster, "roofline", len(chosen))
    sweep.meta["environment"] = cluster.environment | alone
    sweep.meta["settings"] = {"methods": list(specs), "sizes": chosen, "seconds": seconds}
    with sweep.running("roofline", progress):
        for size in chosen:
            sweep.begin(format_bytes(size))
            sweep.finish(row(label, size) for label in specs)
    return sweep.result()
