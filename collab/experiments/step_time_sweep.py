"""Timing a training step by several methods across link speeds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from collab.compression.compressor import require_count
from collab.costs import Link
from collab.experiments import step_timing
from collab.experiments.arguments import distinct, require_cluster
from collab.experiments.convergence_sweep import in_words, prepare, released
from collab.experiments.methods import labelled
from collab.experiments.progress import Points
from collab.experiments.workloads import check_workload

if TYPE_CHECKING:
    from collab.cluster import Cluster
    from collab.results import Result

_LINKS = ("1 Gbit/s", "3 Gbit/s", "10 Gbit/s", "30 Gbit/s", "100 Gbit/s")


def step_time(
    cluster: Cluster,
    workload: Any = "wide-mlp",
    *,
    methods: Iterable[str] | Mapping[str, Any] = ("fp32", "1bit"),
    links: Iterable[Link | str] = _LINKS,
    steps: int = 5,
    progress: bool | None = None,
) -> Result:
    """Split the time of a training step into compute, codec and wire, on each emulated link.

    `workload` and `methods` are as for `convergence`; optimizers must be past their warm-up after
    four steps. The first method is the baseline for the break-even. Each time is the median of
    `steps` steps. An interrupt returns the methods that have finished.
    """
    import pandas as pd

    from collab.results import Result

    require_cluster(cluster)
    check_workload(workload, cluster.device)
    specs = labelled(methods)
    require_count("steps", steps)
    parsed = map(Link.parse, distinct("links", links, '["1 Gbit/s", "10 Gbit/s"]'))
    paced = sorted(distinct("links", parsed, ""), key=lambda link: link.bandwidth)
    if cluster.size < 2:
        raise ValueError("a single rank sends nothing, so step_time needs at least two")

    meta: dict[str, Any] = {"kind": "step_time", "environment": cluster.environment}
    points = Points(len(specs), meta)
    with points.measuring("step time", progress), released(cluster):
        settings = prepare(cluster, workload, specs, steps, 0)
        del settings["warmup"], settings["own_schedule"]
        meta["settings"] = settings | {"methods": {k: in_words(v) for k, v in specs.items()}}
        for label in specs:
            points.begin(label)
            measured = cluster.run(step_timing.measure, label, paced, steps)[0]
            points.finish(
                {"method": label, "link": str(link), "link_gbit_s": link.bandwidth * 8e-9} | row
                for link, row in zip(paced, measured, strict=True)
            )
    return Result(pd.DataFrame(points.rows), meta)
