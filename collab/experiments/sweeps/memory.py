"""Measuring the memory and the traffic of each ZeRO stage across rank counts."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import collab
from collab.arguments import require_count
from collab.experiments.arguments import distinct, require_cluster
from collab.experiments.on_ranks import memory as on_ranks
from collab.experiments.sweeps.sweep import Sweep
from collab.experiments.sweeps.training import require_workload, workload_on_ranks
from collab.experiments.workloads import for_memory

_STAGES = (0, 1, 2, 3)


def memory(
    cluster: collab.Cluster,
    workload: Any = None,
    *,
    stages: Iterable[int] = _STAGES,
    ranks: Iterable[int] | None = None,
    progress: bool | None = None,
) -> collab.Result:
    """Train with Adam at each ZeRO stage, and measure what a rank holds and what it sends.

    Stage 0 is plain `DataParallel`. `workload` is as for `convergence`: by default an MLP of 16
    layers and 4.2 million parameters. `ranks` are the rank counts: by default the powers of two,
    and the whole cluster. An interrupt returns the rank counts that have finished.
    """
    require_cluster(cluster)
    workload = for_memory(cluster.size) if workload is None else workload
    require_workload(workload, cluster.device)
    chosen = distinct("stages", stages, "[0, 3]")
    if unknown := [stage for stage in chosen if stage not in _STAGES]:
        raise ValueError(f"there is no stage {unknown[0]!r}; there are 0, 1, 2 and 3")
    chosen = sorted(map(int, chosen))
    if ranks is None:
        ranks = {cluster.size, *(2**power for power in range(cluster.size.bit_length()))}
    counts = distinct("ranks", ranks, "[1, 2, 4]")
    for n in counts:
        if require_count("each of ranks", n) > cluster.size:
            raise ValueError(f"ranks asks for {n}, and the cluster has {cluster.size}")

    sweep = Sweep(cluster, "memory", len(counts))
    with (
        sweep.running("memory", progress),
        workload_on_ranks(cluster, workload, {"adam": "adam"}) as settings,
    ):
        about, parameter_bytes = cluster.run(on_ranks.prepare)[0]
        sweep.meta["settings"] = {"workload": settings["workload"]} | about
        sizes = {"parameter_bytes": parameter_bytes, "trained_bytes": settings["gradient_bytes"]}
        for n in sorted(map(int, counts)):
            sweep.begin(f"n = {n}")
            measured = cluster.run(on_ranks.measure, n, chosen)[0]
            sweep.finish({"world_size": n} | row | sizes for row in measured)
    return sweep.result()
