"""Timing a training step by several methods across link speeds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import collab
from collab.arguments import require_count
from collab.costs import Link
from collab.experiments.arguments import distinct, require_cluster
from collab.experiments.methods import LOCAL_STEPS, labelled
from collab.experiments.on_ranks import step_time as on_ranks
from collab.experiments.on_ranks.convergence import try_methods
from collab.experiments.sweeps.sweep import Sweep, step_seconds, warn_if_long
from collab.experiments.sweeps.training import require_workload, workload_on_ranks

_LINKS = ("1 Gbit/s", "3 Gbit/s", "10 Gbit/s", "30 Gbit/s", "100 Gbit/s")


def step_time(
    cluster: collab.Cluster,
    workload: Any = "wide-mlp",
    *,
    methods: Iterable[str] | Mapping[str, Any] = ("fp32", "1bit"),
    links: Iterable[Link | str] = _LINKS,
    steps: int = 5,
    local_steps: int = LOCAL_STEPS,
    progress: bool | None = None,
) -> collab.Result:
    """Split the time of a training step into compute, codec and wire, on each emulated link.

    `workload`, `methods` and `local_steps` are as for `convergence`. The first method is the
    baseline for the break-even. Each time is the median of `steps` steps; for a method that
    communicates only now and then, it is the mean over whole cycles. An interrupt returns the
    methods that have finished.
    """
    require_cluster(cluster)
    require_workload(workload, cluster.device)
    specs = labelled(methods)
    require_count("steps", steps)
    require_count("local_steps", local_steps)
    parsed = map(Link.parse, distinct("links", links, '["1 Gbit/s", "10 Gbit/s"]'))
    paced = sorted(distinct("links", parsed, ""), key=lambda link: link.bandwidth)
    if cluster.size < 2:
        raise ValueError("a single rank sends nothing, so step_time needs at least two")

    sweep = Sweep(cluster, "step_time", len(specs))
    with (
        sweep.running("step time", progress),
        workload_on_ranks(cluster, workload, specs) as settings,
    ):
        step_bytes, scale, *_ = cluster.run(try_methods, local_steps)[0]
        sweep.meta["settings"] = settings | {
            "steps": steps,
            "local_steps": local_steps,
            "scale": scale,
        }
        each = (step_seconds(link, cluster.size, sent) for link in paced for sent in step_bytes)
        warn_if_long(steps * sum(each), "fewer steps")
        for label in specs:
            sweep.begin(label)
            measured, doubt = cluster.run(on_ranks.measure, label, paced, steps, local_steps)[0]
            if doubt:
                sweep.note(doubt, UserWarning)
            elif (period := measured[0]["period"]) > 1:
                sweep.note(f"For {label}, means over whole cycles of {period} steps.")
            sweep.finish(
                {"method": label, "link": str(link), "link_gbit_s": link.bandwidth * 8e-9} | row
                for link, row in zip(paced, measured, strict=True)
            )
    return sweep.result()
