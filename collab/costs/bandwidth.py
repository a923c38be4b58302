"""Algorithm and bus bandwidth in GB/s (1e9 bytes per second), as nccl-tests defines them.

`size` is always the larger of one rank's send and receive buffers, in bytes.
"""

import math

# Each rank holds one piece of `size`, and its own piece never leaves it.
PIECEWISE = ("allgather", "allgatherv", "gather", "scatter", "reduce_scatter", "alltoall")
WHOLE = ("reduce", "broadcast", "send", "recv", "sendrecv")


def algorithm_bandwidth(size: float, seconds: float) -> float:
    """Size over time. NaN unless the time is above zero."""
    return size / seconds / 1e9 if seconds > 0 else math.nan


def bus_factor(collective: str, world_size: int) -> float:
    """The multiple of `size` that must cross the busiest rank's link. NaN if there is none."""
    if world_size < 1:
        raise ValueError(f"world_size must be at least 1, not {world_size!r}")
    others = (world_size - 1) / world_size
    if collective == "allreduce":
        return 2 * others
    if collective in PIECEWISE:
        return others
    return 1.0 if collective in WHOLE else math.nan


def bus_bandwidth(collective: str, size: float, seconds: float, world_size: int) -> float:
    """The link speed that an ideal algorithm would need to finish in this time.

    NaN for a barrier, an unknown operation or a time that is not above zero.
    """
    return algorithm_bandwidth(size, seconds) * bus_factor(collective, world_size)
