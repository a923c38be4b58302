"""`collab.experiments.bandwidth`: which points to measure, and the result made of them."""

import math
import warnings
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

from collab.algorithms.cases import COLLECTIVES, granule
from collab.communication import Communicator
from collab.compression.compressor import describe, is_compressor
from collab.costs import Link, format_bytes
from collab.costs.units import parse_bytes
from collab.errors import LinkWarning, RankError
from collab.experiments.bandwidth_sweep import resources, timing
from collab.experiments.bandwidth_sweep.methods import is_one_shot, name_of_algorithm
from collab.experiments.bandwidth_sweep.plain_job import PlainJob
from collab.experiments.progress import Points

if TYPE_CHECKING:
    from collab.results import Result

_SMALLEST, _STEP = 256, 4
_LARGEST = {"cpu": 16 << 20, "cuda": 256 << 20}
_LONGEST_ON_LINK = 0.1  # seconds for one crossing at a default size
_COLUMNS = [
    *("method", "collective", "world_size", "transport", "link", "bytes", "seconds"),
    *("algbw_gb_s", "busbw_gb_s", "wire_bytes", "codec_seconds", "seconds_low", "seconds_high"),
    *("rounds", "path_bytes", "compressed", "link_kept_up", "checked", "calls"),
]


def bandwidth(
    cluster: Any,
    collective: str = "allreduce",
    *,
    methods: Any = "fp32",
    sizes: Iterable[int | str] | int | str | None = None,
    transports: Iterable[str] | str | None = None,
    link: Link | str | None = None,
    seconds: float = 0.15,
    checks: bool = False,
    timeout: float = 60.0,
    progress: bool | None = None,
) -> "Result":
    """Time a collective on float32 arrays of several sizes, as nccl-tests does.

    `methods` is a list, or a dict from labels, of: "fp32" (the library's own call), names of
    algorithms and of compressed methods, "one-shot" (through symmetric memory), compressors, and
    functions `(comm, x)` that do what the communicator's method does. `sizes` are bytes, or text
    such as "4 MiB". `transports` are "mpi", "nccl", "cuda-aware" and "torch". `link` is an
    emulated link, such as "1 Gbit/s".

    Each point is verified, warmed up, and timed for about `seconds`. Your own code is timed with
    the checks between ranks on, and ours without unless `checks=True`. `timeout` stops a call of
    yours that takes longer. An interrupt returns the points measured so far.

    Under mpiexec, all ranks call this with their communicator in place of `cluster`.
    """
    if isinstance(cluster, Communicator):
        cluster, progress = PlainJob(cluster), progress if cluster.rank == 0 else False
    elif not hasattr(cluster, "run"):
        raise TypeError(f"the first argument is the cluster from collab.start(), not {cluster!r}")
    if collective not in COLLECTIVES:
        raise ValueError(f"collective must be one of {', '.join(COLLECTIVES)}, not {collective!r}")
    for name, value in (("seconds", seconds), ("timeout", timeout)):
        if not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise ValueError(f"{name} must be a number of seconds above zero, not {value!r}")
    emulated = None if link is None else Link.parse(link)
    specs, routes = labelled(methods, collective), _transports(transports, cluster.device)
    if sizes is None:
        sizes = _default_sizes(cluster, emulated)
    chosen = whole_sizes(sizes, granule(collective, cluster.size))
    for refusal in cluster.run(resources.refusal, collective, specs, routes, chosen[-1], emulated):
        if refusal is not None:
            raise refusal

    settings: dict[str, Any] = {"collective": collective, "methods": list(specs), "sizes": chosen}
    settings |= {"transports": routes, "link": emulated and str(emulated)}
    settings |= {"seconds": seconds, "checks": checks}
    meta = {"kind": "bandwidth", "environment": cluster.environment, "settings": settings}
    shared = {"collective": collective, "world_size": cluster.size, "link": str(emulated or "")}
    # Sizes outermost, so that a drift in the machine's speed falls on all methods alike.
    plan = [
        (label, timing.Point(collective, spec, size, route, emulated, seconds, checks, timeout))
        for size in chosen
        for label, spec, route in _lines(specs, routes)
    ]
    points = Points(len(plan), meta)
    with points.measuring(collective, progress):
        for label, point in plan:
            points.begin(f"{label}, {format_bytes(point.size)}")
            try:
                measured = cluster.run(timing.measure, point)[0]
            except Exception as error:
                failure = located(error, label, point.size)
                failure.result = _result(points.rows, meta) if points.rows else None  # type: ignore[attr-defined]
                raise failure from failure.__cause__
            points.finish([{"method": label, "bytes": point.size, **shared, **measured}])
    return _result(points.rows, meta)


def _lines(specs: dict[str, Any], routes: list[str]) -> list[tuple[str, Any, str]]:
    """Every method on every transport; but symmetric memory uses none, and is measured once."""
    return [
        (label, spec, "mpi" if is_one_shot(spec) else route)
        for route in routes
        for label, spec in specs.items()
        if route == routes[0] or not is_one_shot(spec)
    ]


def _listed(value: Any) -> list[Any]:
    is_many = isinstance(value, Iterable) and not isinstance(value, str)
    return list(value) if is_many else [value]


def labelled(methods: Any, collective: str) -> dict[str, Any]:
    if isinstance(methods, Mapping):
        pairs = [(str(label), spec) for label, spec in methods.items()]
    else:
        pairs = [(_label(spec, collective), spec) for spec in _listed(methods)]
    labels = [label for label, _ in pairs]
    if not labels:
        raise ValueError('methods is empty: name at least one, such as "fp32"')
    if twice := [label for label in labels if labels.count(label) > 1]:
        raise ValueError(
            f"two methods are called {twice[0]!r}: pass a dict from labels to methods instead"
        )
    return dict(pairs)


def _label(spec: Any, collective: str) -> str:
    if isinstance(spec, str):
        return spec
    if is_compressor(spec) and not isinstance(spec, type):
        return describe(spec)
    inner = getattr(spec, "func", spec)  # a partial
    name = getattr(inner, "__name__", None) or getattr(spec, "name", None)  # or a Ref
    return name_of_algorithm(spec, collective) or str(name or f"{spec!r:.40}")


def _transports(transports: Any, device: str) -> list[str]:
    if transports is None:
        return ["mpi" if device == "cpu" else "nccl"]
    chosen = _listed(transports)
    if not chosen or not all(isinstance(t, str) and t in timing.TRANSPORTS for t in chosen):
        raise ValueError(
            f"transports must be some of {', '.join(timing.TRANSPORTS)}, not {transports!r}"
        )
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
    asked = [parse_bytes(size) for size in _listed(sizes)]
    if not asked or min(asked) < 1:
        raise ValueError(f"sizes must be one or more numbers of bytes above zero, not {sizes!r}")
    return sorted({max(size // multiple, 1) * multiple for size in asked})


def located(error: Exception, label: str, size: int) -> Exception:
    """The error, saying at which point of the sweep it arose."""
    cause = error.cause if isinstance(error, RankError) else error
    where = f"at {format_bytes(size)} ({size:,} bytes)"
    if isinstance(cause, timing.WrongResult):
        message = f"method {label!r} gave a wrong result {where}: {cause}"
    elif isinstance(error, RankError):
        message = f"method {label!r} failed {where}.\n{error}"
    else:
        error.add_note(f"Method {label!r} was being measured {where}.")
        return error
    error.args = (message,)
    return error


def _result(rows: list[dict[str, Any]], meta: dict[str, Any]) -> "Result":
    import pandas as pd

    from collab.results import Result
    from collab.results.bandwidth import with_bandwidths

    table = with_bandwidths(pd.DataFrame(rows))[_COLUMNS]
    order = {label: place for place, label in enumerate(meta["settings"]["methods"])}
    table = table.sort_values(["transport", "bytes"])
    table = table.sort_values("method", key=lambda c: c.map(order), kind="stable")
    notes = list(meta.get("notes", []))
    checked = table.loc[table["checked"], "method"].unique()
    if len(checked) and not table["checked"].all():
        notes.append(
            f"Only for {', '.join(checked)} do the times include the checks between ranks; "
            "checks=True times every method that way"
        )
    if not table["link_kept_up"].any():
        warnings.warn(
            f"the link ({table['link'].iloc[0]}) is faster than this machine, so these times are "
            "the machine's and not the link's. Choose a slower link.",
            LinkWarning,
            stacklevel=3,
        )
    return Result(table.reset_index(drop=True), meta | {"notes": notes})
