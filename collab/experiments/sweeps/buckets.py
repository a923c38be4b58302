"""Timing the backward pass of `DataParallel` across bucket sizes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

import collab
from collab.arguments import require_count
from collab.compression import METHODS
from collab.costs import Link, cost
from collab.costs.units import parse_bytes
from collab.experiments.arguments import distinct, require_cluster
from collab.experiments.methods import brings_optimizer, labelled
from collab.experiments.on_ranks import buckets as on_ranks
from collab.experiments.sweeps.sweep import Sweep, step_seconds, warn_if_long
from collab.experiments.sweeps.training import require_workload, workload_on_ranks
from collab.experiments.workloads import for_buckets

_LINK = Link.parse("1 Gbit/s", "500 us")


def buckets(
    cluster: collab.Cluster,
    workload: Any = None,
    *,
    sizes: Iterable[int | str] | None = None,
    methods: Iterable[str] | Mapping[str, Any] = ("fp32",),
    link: Link | str | None = _LINK,
    steps: int = 5,
    progress: bool | None = None,
) -> collab.Result:
    """Time backward() at each bucket size: with overlap, and its compute and communication alone.

    `workload` is as for `convergence`; the default is a deep MLP. `sizes` are bytes, or such as
    "1 MiB", and by default run from about one bucket a tensor to one in all. `methods` are
    reducers. `link=None` measures the machine as it is. Each time is the median of `steps` steps.
    An interrupt returns what has been timed.
    """
    require_cluster(cluster)
    workload = for_buckets() if workload is None else workload
    require_workload(workload, cluster.device)
    specs = _reducers(methods)
    chosen = None if sizes is None else _sizes(sizes)
    require_count("steps", steps)
    link = None if link is None else Link.parse(link)
    if cluster.size < 2:
        raise ValueError("a single rank sends nothing, so buckets needs at least two")

    sweep = Sweep(cluster, "buckets", steps * len(specs), _medians)
    with (
        sweep.running("buckets", progress),
        workload_on_ranks(cluster, workload, specs) as settings,
    ):
        sweep.meta["settings"] = settings | {"steps": steps}
        chosen = chosen or cluster.run(on_ranks.default_sizes)[0]
        if link:
            # A round sends the gradient once for the naive way, and twice at each size. What a
            # compressed method sends is not known yet, and is left out.
            passes = len(specs) + 2 * len(chosen) * list(specs.values()).count("fp32")
            exact = cost("allreduce", None, settings["gradient_bytes"], cluster.size).bytes
            seconds = steps * passes * step_seconds(link, cluster.size, exact)
            warn_if_long(seconds, "fewer sizes or steps")
        for _, label in product(range(steps), specs):
            sweep.begin(label)
            rows, agreed = cluster.run(on_ranks.one_round, label, chosen, link)[0]
            sweep.finish({"method": label, "link": str(link or "")} | row for row in rows)
            if not agreed:
                differ = f"With {label} the ranks' gradients differ after backward()"
                sweep.note(f"{differ}, so its times may miss a rarer exchange.", UserWarning)
    return sweep.result()


def _medians(rows: list[dict[str, Any]], meta: dict[str, Any]) -> collab.Result:
    import pandas as pd

    point = ["method", "link", "bucket_bytes", "buckets"]
    table = pd.DataFrame(rows).groupby(point, sort=False, as_index=False).median()
    return collab.Result(table.assign(link_kept_up=table["link_kept_up"] > 0.5), meta)


def _reducers(methods: Any) -> dict[str, Any]:
    specs = labelled(methods)
    for label, spec in specs.items():
        if brings_optimizer(spec):
            raise ValueError(
                f"method {label!r} is an optimizer, and buckets take a reducer: one of "
                f"{', '.join(METHODS)}, a compressor or a factory `lambda comm: ...`"
            )
    return specs


def _sizes(sizes: Iterable[int | str]) -> list[int]:
    example = '["256 KiB", "4 MiB"]'
    parsed = sorted(distinct("sizes", map(parse_bytes, distinct("sizes", sizes, example)), example))
    require_count("a bucket holds at least 1 byte, so each of sizes", parsed[0])
    return parsed
