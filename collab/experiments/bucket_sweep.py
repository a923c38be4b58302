"""Timing the backward pass of `DataParallel` across bucket sizes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import product
from typing import TYPE_CHECKING, Any

from collab.cluster.shipping import Ref
from collab.compression import METHODS
from collab.compression.compressor import require_count
from collab.costs import Link
from collab.costs.units import parse_bytes
from collab.experiments import bucket_timing
from collab.experiments.arguments import distinct, require_cluster
from collab.experiments.convergence_sweep import in_words, released
from collab.experiments.methods import OPTIMIZERS, labelled, makes_optimizer
from collab.experiments.progress import Points
from collab.experiments.workloads import check_workload

if TYPE_CHECKING:
    from collab.cluster import Cluster
    from collab.results import Result

_LINK = Link.parse("1 Gbit/s", "500 us")


def buckets(
    cluster: Cluster,
    workload: Any = None,
    *,
    sizes: Iterable[int | str] | None = None,
    methods: Iterable[str] | Mapping[str, Any] = ("fp32",),
    link: Link | str | None = _LINK,
    steps: int = 5,
    progress: bool | None = None,
) -> Result:
    """Time backward() at each bucket size: with overlap, and its compute and communication alone.

    `workload` is as for `convergence`; the default is a deep MLP. `sizes` are bytes, or such as
    "1 MiB", and by default run from about one bucket a tensor to one in all. `methods` are
    reducers. `link=None` measures the machine as it is. Each time is the median of `steps` steps.
    An interrupt returns what has been timed.
    """
    import pandas as pd

    from collab.results import Result

    require_cluster(cluster)
    if workload is not None:
        check_workload(workload, cluster.device)
    specs = _reducers(methods)
    chosen = None if sizes is None else _sizes(sizes)
    require_count("steps", steps)
    link = None if link is None else Link.parse(link)
    if cluster.size < 2:
        raise ValueError("a single rank sends nothing, so buckets needs at least two")

    meta: dict[str, Any] = {"kind": "buckets", "environment": cluster.environment}
    with released(cluster):
        about, telling = cluster.run(bucket_timing.prepare, workload, specs)[0]
        names = {label: in_words(spec) for label, spec in specs.items()}
        meta["settings"] = about | {"steps": steps, "methods": names}
        rounds = Points(steps * len(specs), meta)
        with rounds.measuring("buckets", progress):
            for _, label in product(range(steps), specs):
                rounds.begin(label)
                timed = cluster.run(bucket_timing.one_round, label, chosen or telling, link)[0]
                rounds.finish({"method": label, "link": str(link or "")} | row for row in timed)
    point = ["method", "link", "bucket_bytes", "buckets"]
    table = pd.DataFrame(rounds.rows).groupby(point, sort=False, as_index=False).median()
    return Result(table.assign(link_kept_up=table["link_kept_up"] > 0.5), meta)


def _reducers(methods: Any) -> dict[str, Any]:
    specs = labelled(methods)
    for label, spec in specs.items():
        named = isinstance(spec, str) and spec in OPTIMIZERS
        if named or (not isinstance(spec, Ref) and makes_optimizer(label, spec)):
            raise ValueError(
                f"method {label!r} is an optimizer, and buckets take a reducer: one of "
                f"{', '.join(METHODS)}, a compressor or a factory `lambda comm: ...`"
            )
    return specs


def _sizes(sizes: Iterable[int | str]) -> list[int]:
    example = '["256 KiB", "4 MiB"]'
    parsed = sorted(distinct("sizes", map(parse_bytes, distinct("sizes", sizes, example)), example))
    require_count("each of sizes", parsed[0])
    return parsed
