"""Algorithm and bus bandwidth in GB/s (1e9 bytes per second), as nccl-tests defines them.

`size` is always the larger of one rank's send and receive buffers: bytes, or such as "4 MiB".
"""

import math

from collab.costs.collectives import COLLECTIVES, FORMULAS
from collab.costs.units import as_bytes, as_seconds

# Each rank holds one piece of `size`, and its own piece never leaves it.
PIECEWISE = tuple(name for name in FORMULAS if not COLLECTIVES[name].in_place)


def algorithm_bandwidth(size: str | float, seconds: str | float) -> float:
    """Size over time. NaN unless the time is above zero."""
    size, seconds = as_bytes(size), as_seconds(seconds)
    return size / seconds / 1e9 if seconds > 0 else math.nan


def bus_factor(collective: str, world_size: int) -> float:
    """The multiple of `size` that must cross the busiest rank's link. NaN if there is none."""
    if world_size < 1:
        raise ValueError(f"world_size must be at least 1, not {world_size!r}")
    if collective == "allreduce" or collective in PIECEWISE:  # their usual algorithms are ideal
        return COLLECTIVES[collective].usual_cost(world_size, 1).bytes
    return 1.0 if collective in FORMULAS else math.nan


def bus_bandwidth(
    collective: str, size: str | float, seconds: str | float, world_size: int
) -> float:
    """The link speed that an ideal algorithm would need to finish in this time.

    NaN for a barrier, an unknown operation or a time that is not above zero.
    """
    return algorithm_bandwidth(size, seconds) * bus_factor(collective, world_size)
