"""`collab.experiments.bandwidth`: which points to measure, and the result made of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import collab
from collab.algorithms.cases import COLLECTIVES, granule
from collab.arguments import as_list, require_choice
from collab.communication import Communicator
from collab.compression.registry import describe_method
from collab.costs import Link, cost, format_bytes
from collab.costs.formulas import Cost
from collab.costs.units import parse_bytes
from collab.errors import LinkWarning, RankError
from collab.experiments.arguments import duration, require_cluster
from collab.experiments.on_ranks import bandwidth as on_ranks
from collab.experiments.on_ranks.calls import is_one_shot, name_of_algorithm
from collab.experiments.sweeps.mpiexec import MpiexecRanks
from collab.experiments.sweeps.sweep import LONG_SECONDS, Sweep, refusing, warn, warn_if_long

_SMALLEST, _STEP = 256, 4
_LARGEST = {"cpu": 16 << 20, "cuda": 256 << 20}
_LONGEST_ON_LINK = 0.1  # seconds for one crossing at a default size
_PACED_CALLS = 4  # the fewest for a point: a warm-up and three batches
_SAMPLE_BYTES = 64 << 10


def bandwidth(
    cluster: Any,
    collective: str = "allreduce",
    *,
    methods: Any = "fp32",
    sizes: Iterable[int | str] | int | str | None = None,
    transports: Iterable[str] | str | None = None,
    link: Link | str | None = None,
    seconds: float | str = 0.15,
    checks: bool = False,
    timeout: float | str = 60.0,
    progress: bool | None = None,
) -> collab.Result:
    """Time a collective on float32 arrays of several sizes, as nccl-tests does.

    `methods` is a list, or a dict from labels, of: "fp32" (the library's own call), names of
    algorithms and of compressed methods, "one-shot" (through symmetric memory), compressors, and
    functions `(comm, x)` that do what the communicator's method does. `sizes` are bytes, or text
    such as "4 MiB". `transports` are "mpi", "nccl", "cuda-aware" and "torch"; by default the
    one that `comm` would use. `link` is an emulated link, such as "1 Gbit/s".

    Each point is verified, warmed up, and timed for about `seconds`. Your own code is timed with
    the checks between ranks on, and ours without unless `checks=True`. `timeout` stops a call of
    yours that takes longer. An interrupt returns the points measured so far.

    Under mpiexec, all ranks call this with their communicator in place of `cluster`.
    """
    if isinstance(cluster, Communicator):
        cluster, progress = MpiexecRanks(cluster), progress if cluster.rank == 0 else False
    else:
        require_cluster(cluster)
    require_choice("collective", collective, COLLECTIVES)
    seconds, timeout = duration("seconds", seconds), duration("timeout", timeout)
    emulated = None if link is None else Link.parse(link)
    specs, routes = labelled(methods, collective), _transports(transports, cluster)
    if sizes is None:
        sizes = _default_sizes(cluster, emulated)
    chosen = whole_sizes(sizes, granule(collective, cluster.size))
    with refusing(TypeError, ValueError):
        cluster.run(on_ranks.check, collective, specs, routes, chosen[-1], emulated)

    settings: dict[str, Any] = {"collective": collective, "methods": list(specs), "sizes": chosen}
    settings |= {"transports": routes, "link": emulated and str(emulated)}
    settings |= {"seconds": seconds, "checks": checks}
    shared = {"collective": collective, "world_size": cluster.size, "link": str(emulated or "")}
    # Sizes outermost, so that a drift in the machine's speed falls on all methods alike.
    plan = [
        (label, on_ranks.Point(collective, spec, size, route, emulated, seconds, checks, timeout))
        for size in chosen
        for label, spec, route in _curves(specs, routes)
    ]
    if emulated:
        warn_if_long(_seconds_on_link(cluster, plan, emulated), "smaller sizes")
    sweep = Sweep(cluster, "bandwidth", len(plan), _tabulate)
    sweep.meta["settings"] = settings
    with sweep.running(collective, progress):
        for label, point in plan:
            sweep.begin(f"{label}, {format_bytes(point.size)}")
            with naming_the_point(label, point.size):
                measured = cluster.run(on_ranks.measure, point)[0]
            sweep.finish([{"method": label, "bytes": point.size, **shared, **measured}])
    return sweep.result()


def _seconds_on_link(cluster: Any, plan: list[tuple[str, on_ranks.Point]], link: Link) -> float:
    """The least time for which the link will hold up these points."""
    n, link = cluster.size, link.between(0, cluster.size - 1)
    usual = [cost(point.collective, None, point.size, n) for _, point in plan]
    seconds = _PACED_CALLS * sum(call.seconds(link) for call in usual)
    if seconds < LONG_SECONDS / n:
        return seconds
    # It may matter, so see on a small message what share of it each method really sends.
    size = whole_sizes(_SAMPLE_BYTES, granule(plan[0][1].collective, n))[0]
    shares = {}
    for label, point in dict(plan).items():
        try:
            row = cluster.run(on_ranks.measure, replace(point, size=size, link=None, seconds=1e-3))[
                0
            ]
        except RankError:  # the sweep will meet this too, and say where
            return seconds
        shares[label] = max(row["wire_bytes"], row["path_bytes"]) / size
    return _PACED_CALLS * sum(
        Cost(call.rounds, shares[label] * point.size).seconds(link)
        for (label, point), call in zip(plan, usual, strict=True)
    )


def _curves(specs: dict[str, Any], routes: list[str]) -> list[tuple[str, Any, str]]:
    """The label, method and transport of each curve. "one-shot" uses no transport, so has one."""
    return [
        (label, spec, "mpi" if is_one_shot(spec) else route)
        for route in routes
        for label, spec in specs.items()
        if route == routes[0] or not is_one_shot(spec)
    ]


def labelled(methods: Any, collective: str) -> dict[str, Any]:
    if isinstance(methods, Mapping):
        pairs = [(str(label), spec) for label, spec in methods.items()]
    else:
        pairs = [
            (name_of_algorithm(spec, collective) or describe_method(spec), spec)
            for spec in as_list(methods)
        ]
    labels = [label for label, _ in pairs]
    if not labels:
        raise ValueError('methods is empty: name at least one, such as "fp32"')
    if twice := [label for label in labels if labels.count(label) > 1]:
        raise ValueError(
            f"two methods are called {twice[0]!r}: pass a dict from labels to methods instead"
        )
    return dict(pairs)


def _transports(transports: Any, cluster: Any) -> list[str]:
    device = cluster.device
    if transports is None:  # as `comm` chooses: NCCL is not made for ranks that share a GPU
        return ["mpi" if device == "cpu" or cluster.environment.get("shared_gpu") else "nccl"]
    chosen = as_list(transports)
    for transport in chosen or [transports]:
        require_choice("each of transports", transport, on_ranks.TRANSPORTS)
    if device == "cpu" and (need_gpu := sorted({"nccl", "cuda-aware"}.intersection(chosen))):
        raise ValueError(f"the {need_gpu[0]} transport needs GPUs, and these ranks run on the CPU")
    return list(dict.fromkeys(chosen))


def _default_sizes(cluster: Any, link: Link | None) -> list[int]:
    # Ranks that share a GPU talk over sockets, no faster than CPUs do.
    largest: float = _LARGEST["cpu" if cluster.environment.get("shared_gpu") else cluster.device]
    if link is not None:
        largest = min(largest, link.bandwidth * _LONGEST_ON_LINK)
    sizes = [_SMALLEST * _STEP**power for power in range(20)]
    return sizes[: max(3, sum(size <= largest for size in sizes))]


def whole_sizes(sizes: Any, multiple: int) -> list[int]:
    """Ascending, and rounded down to whole elements as nccl-tests does, but to one at least."""
    asked = [parse_bytes(size) for size in as_list(sizes)]
    if not asked or min(asked) < 1:
        raise ValueError(f"sizes must be one or more numbers of bytes above zero, not {sizes!r}")
    return sorted({max(size // multiple, 1) * multiple for size in asked})


@contextmanager
def naming_the_point(label: str, size: int) -> Iterator[None]:
    """Make an error say at which method and size it arose."""
    where = f"at {format_bytes(size)} ({size:,} bytes)"
    try:
        yield
    except Exception as error:
        cause = error.cause if isinstance(error, RankError) else error
        if isinstance(cause, on_ranks.WrongResult):
            error.args = (f"method {label!r} gave a wrong result {where}: {cause}",)
        elif isinstance(error, RankError):
            error.args = (f"method {label!r} failed {where}.\n{error}",)
        else:
            error.add_note(f"Method {label!r} was being measured {where}.")
        raise


def _tabulate(rows: list[dict[str, Any]], meta: dict[str, Any]) -> collab.Result:
    import pandas as pd

    from collab.results.bandwidth import with_bandwidths

    table = with_bandwidths(pd.DataFrame(rows))
    order = {label: place for place, label in enumerate(meta["settings"]["methods"])}
    table = table.sort_values(["transport", "bytes"])
    table = table.sort_values("method", key=lambda c: c.map(order), kind="stable")
    notes = list(meta["notes"])
    checked = table.loc[table["checked"], "method"].unique()
    if len(checked) and not table["checked"].all():
        notes.append(
            f"Only for {', '.join(checked)} do the times include the checks between ranks; "
            "checks=True times every method that way"
        )
    if not table["link_kept_up"].any():
        warn(
            f"the link ({table['link'].iloc[0]}) is faster than this machine, so these times are "
            "the machine's and not the link's. Choose a slower link.",
            LinkWarning,
        )
    return collab.Result(table.reset_index(drop=True), meta | {"notes": notes})
