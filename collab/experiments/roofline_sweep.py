"""Timing the 1-bit allreduce on one rank, against plain copies of the bytes that it must move."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import closing
from numbers import Real
from typing import TYPE_CHECKING, Any

from collab.algorithms.cases import ITEM_BYTES
from collab.algorithms.counting import own_log
from collab.communication import Communicator
from collab.compression import CompressedAllreduce, OneBit
from collab.costs import format_bytes
from collab.experiments import room
from collab.experiments.arguments import require_cluster
from collab.experiments.bandwidth_sweep import methods as allreduce_methods
from collab.experiments.bandwidth_sweep import timing
from collab.experiments.bandwidth_sweep.sweep import labelled, located, whole_sizes
from collab.experiments.progress import Points

if TYPE_CHECKING:
    from collab.cluster import Cluster
    from collab.results import Result

# The worker reads x and its state and writes its state, the server reads and writes its own, and
# decoding writes x: six passes, as in three copies. The signs are small enough to leave out.
_PASSES = 6
_ARRAYS = 12  # at most, with the plain version's intermediate values
_SMALLEST, _LARGEST = 8 << 10, {"cpu": 32 << 20, "cuda": 512 << 20}
_TIMEOUT = 60.0


class ThreeCopies:
    """There and back by way of two arrays, which on one rank is a correct allreduce."""

    def __init__(self) -> None:
        self._stops: list[Any] = []

    def __call__(self, comm: Communicator, x: Any) -> None:
        first, second = self._stops = self._stops or [comm.xp.empty_like(x) for _ in range(2)]
        if comm.device == "cpu":
            # NumPy's copy would be a roof that the kernels break through: it has one thread, and
            # may fetch each line before overwriting it. This one stores as they do.
            from collab.compression.half_kernels import convert

            for source, target in ((x, first), (first, second), (second, x)):
                convert(source, target)
        else:
            first[...] = x
            second[...] = first
            x[...] = second


def _plain(comm: Communicator) -> CompressedAllreduce:
    return CompressedAllreduce(comm, OneBit(), fused=False)


def roofline(
    cluster: Cluster,
    *,
    methods: Any = ("1bit", "1bit-plain"),
    sizes: Iterable[int | str] | int | str | None = None,
    seconds: float = 0.15,
    progress: bool | None = None,
) -> Result:
    """How near a compressed allreduce comes to the speed of memory, on rank 0 alone.

    The roof, method "copy", is three copies of the array: they move the bytes that a 1-bit
    allreduce must, and compute nothing. "1bit" is the fused kernels and "1bit-plain" the same
    arithmetic in array operations. Other `methods`, `sizes` and `seconds` are as for `bandwidth`.
    An interrupt returns the sizes that have finished.
    """
    import pandas as pd

    from collab.results import Result

    require_cluster(cluster)
    if not (isinstance(seconds, Real) and 0 < float(seconds) < math.inf):
        raise ValueError(f"seconds must be a number of seconds above zero, not {seconds!r}")
    specs = {"copy": "copy"} | labelled(methods, "allreduce")
    if specs["copy"] != "copy":
        raise ValueError("'copy' is the roof's label: give your method another")
    if sizes is None:
        sizes = [size for k in range(20) if (size := _SMALLEST * 4**k) <= _LARGEST[cluster.device]]
        if isinstance(cluster.run(_refusal, specs, sizes[-1])[0], room.NoRoom):
            sizes.pop()  # a small GPU
    chosen = whole_sizes(sizes, ITEM_BYTES)
    if refusal := cluster.run(_refusal, specs, chosen[-1])[0]:
        raise refusal

    alone = {"world_size": 1, "hosts": 1, "shared_gpu": False, "oversubscribed": False, "mpi": None}
    settings = {"methods": list(specs), "sizes": chosen, "seconds": seconds}
    meta = {"kind": "roofline", "environment": cluster.environment | alone, "settings": settings}
    points = Points(len(chosen), meta)
    with points.measuring("roofline", progress):
        for size in chosen:
            points.begin(format_bytes(size))
            points.finish(cluster.run(_measure, specs, size, seconds)[0])
    return Result(pd.DataFrame(points.rows), meta)


def _resolved(spec: Any) -> Any:
    own = {"copy": ThreeCopies(), "1bit-plain": _plain}
    return own.get(spec, spec) if isinstance(spec, str) else spec


def _refusal(world: Communicator, specs: dict[str, Any], largest: int) -> Exception | None:
    needed = _ARRAYS * largest if world.rank == 0 else 0
    try:
        for label, spec in specs.items():
            allreduce_methods.validate(label, _resolved(spec), "allreduce")
        room.require(world, f"arrays of {format_bytes(largest)}", "use smaller sizes", needed)
    except (TypeError, ValueError) as error:
        return error
    return None


def _measure(world: Communicator, specs: dict[str, Any], size: int, seconds: float) -> list[Any]:
    with own_log(world), world.link(None):
        alone = world.subgroup([0])
        if alone is None:
            return []
        with closing(alone):
            return [_row(alone, label, spec, size, seconds) for label, spec in specs.items()]


def _row(alone: Communicator, label: str, spec: Any, size: int, seconds: float) -> dict[str, Any]:
    transport = "mpi" if alone.device == "cpu" else "nccl"  # so that nothing leaves the device
    point = timing.Point(
        "allreduce", _resolved(spec), size, transport, None, seconds, False, _TIMEOUT
    )
    try:
        timed = timing.measure(alone, point)
    except Exception as error:
        raise located(error, label, size) from error.__cause__
    moved = _PASSES * size
    row = {"method": label, "bytes": size, "moved_bytes": moved, "seconds": timed["seconds"]}
    row["memory_gb_s"] = moved / timed["seconds"] / 1e9
    return row | {name: timed[name] for name in ("seconds_low", "seconds_high")}
