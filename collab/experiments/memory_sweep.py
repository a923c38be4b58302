"""Measuring the memory and the traffic of each ZeRO stage across rank counts."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from collab.compression.compressor import require_count
from collab.experiments import memory_runs
from collab.experiments.arguments import distinct, require_cluster
from collab.experiments.convergence_sweep import released
from collab.experiments.progress import Points
from collab.experiments.workloads import check_workload

if TYPE_CHECKING:
    from collab.cluster import Cluster
    from collab.results import Result

_STAGES = (0, 1, 2, 3)


def memory(
    cluster: Cluster,
    workload: Any = None,
    *,
    stages: Iterable[int] = _STAGES,
    ranks: Iterable[int] | None = None,
    progress: bool | None = None,
) -> Result:
    """Train with Adam at each ZeRO stage, and measure what a rank holds and what it sends.

    Stage 0 is plain `DataParallel`. `workload` is as for `convergence`: by default an MLP of 16
    layers and 4.2 million parameters. `ranks` are the rank counts: by default the powers of two,
    and the whole cluster. An interrupt returns the rank counts that have finished.
    """
    import pandas as pd

    from collab.results import Result

    require_cluster(cluster)
    if workload is not None:
        check_workload(workload, cluster.device)
    chosen = distinct("stages", stages, "[0, 3]")
    if unknown := [stage for stage in chosen if stage not in _STAGES]:
        raise ValueError(f"there is no stage {unknown[0]!r}; there are 0, 1, 2 and 3")
    chosen = sorted(map(int, chosen))
    if ranks is None:
        ranks = {cluster.size, *(2**power for power in range(cluster.size.bit_length()))}
    counts = distinct("ranks", ranks, "[1, 2, 4]")
    for n in counts:
        require_count("each of ranks", n)
        if n > cluster.size:
            raise ValueError(f"ranks asks for {n}, and the cluster has {cluster.size}")

    meta: dict[str, Any] = {"kind": "memory", "environment": cluster.environment}
    points = Points(len(counts), meta)
    with points.measuring("memory", progress), released(cluster):
        settings = meta["settings"] = cluster.run(memory_runs.prepare, workload)[0]
        sizes = {name: settings.pop(name) for name in ("parameter_bytes", "trained_bytes")}
        settings["gauge"] = "resident set" if cluster.device == "cpu" else "CUDA allocations"
        for n in sorted(map(int, counts)):
            points.begin(f"n = {n}")
            measured = cluster.run(memory_runs.measure, n, chosen)[0]
            points.finish({"world_size": n} | row | sizes for row in measured)
    return Result(pd.DataFrame(points.rows), meta)
