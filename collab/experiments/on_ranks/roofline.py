"""The ranks' half of `roofline`: rank 0 times an allreduce with itself."""

from contextlib import closing
from typing import Any

from collab.algorithms.counting import own_log
from collab.communication import Communicator
from collab.compression import CompressedAllreduce, OneBit
from collab.costs import format_bytes
from collab.experiments.on_ranks import bandwidth, calls
from collab.experiments.on_ranks.free_memory import require_memory

# The worker reads x and its state and writes its state, the server reads and writes its own, and
# decoding writes x: six passes, as in three copies. The signs are small enough to leave out.
_PASSES = 6
_ARRAYS = 12  # at most, with the plain version's intermediate values
_TIMEOUT = 60.0


class ThreeCopies:
    """Copies x to a second array, to a third and back, which on one rank is a correct allreduce."""

    def __init__(self) -> None:
        self._others: list[Any] = []

    def __call__(self, comm: Communicator, x: Any) -> None:
        first, second = self._others = self._others or [comm.xp.empty_like(x) for _ in range(2)]
        if comm.device == "cpu":
            # NumPy's copy would be a roof that the kernels break through: it has one thread, and
            # may fetch each line before overwriting it. This one stores as they do.
            from collab.compression._kernels.half.cpu import convert

            for source, target in ((x, first), (first, second), (second, x)):
                convert(source, target)
        else:
            first[...] = x
            second[...] = first
            x[...] = second


def _plain(comm: Communicator) -> CompressedAllreduce:
    return CompressedAllreduce(comm, OneBit(), fused=False)


def _resolved(spec: Any) -> Any:
    own = {"copy": ThreeCopies(), "1bit-plain": _plain}
    return own.get(spec, spec) if isinstance(spec, str) else spec


def check(world: Communicator, specs: dict[str, Any], largest: int) -> None:
    for label, spec in specs.items():
        calls.validate(label, _resolved(spec), "allreduce")
    needed = _ARRAYS * largest if world.rank == 0 else 0
    require_memory(world, f"arrays of {format_bytes(largest)}", "use smaller sizes", needed)


def measure(world: Communicator, spec: Any, size: int, seconds: float) -> dict[str, Any] | None:
    transport = "mpi" if world.device == "cpu" else "nccl"  # so that nothing leaves the device
    point = bandwidth.Point(
        "allreduce", _resolved(spec), size, transport, None, seconds, False, _TIMEOUT
    )
    with own_log(world), world.link(None):
        if (alone := world.subgroup([0])) is None:
            return None
        with closing(alone):
            timed = bandwidth.measure(alone, point)
    row = {"bytes": size, "moved_bytes": _PASSES * size, "seconds": timed["seconds"]}
    row["memory_gb_s"] = row["moved_bytes"] / row["seconds"] / 1e9
    return row | {name: timed[name] for name in ("seconds_low", "seconds_high")}
