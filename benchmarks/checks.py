"""What a call costs: with checks, without them, in lockstep, and as a raw mpi4py call.

python benchmarks/checks.py [--ranks 2]
"""

import argparse
import statistics
import time
from contextlib import nullcontext
from typing import Any

import numpy as np

import collab
from collab.costs.units import format_bytes

ROUNDS = 41


def measure(comm: Any, size: int) -> dict[str, list[float]]:
    """Seconds per allreduce. The ways take turns, so that they all see the same noise."""
    from mpi4py import MPI

    x, calls = (
        np.zeros(size // 4, np.float32),
        max(200 * 2**14 // (size + 2**14), 2**25 // max(size, 2**22), 1),
    )

    def ours() -> None:
        comm.allreduce(x)

    ways = {
        "checked": (nullcontext, ours),
        "check=False": (lambda: comm.using(check=False), ours),
        "lockstep": (comm.lockstep, ours),
        "mpi4py": (nullcontext, lambda: comm.mpi.Allreduce(MPI.IN_PLACE, x)),
    }
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, (context, call) in ways.items():
            with context():
                call()
                began = time.perf_counter()
                for _ in range(calls):
                    call()
                elapsed = time.perf_counter() - began
            seconds[name].append(comm.allreduce(elapsed, "max") / calls)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    with collab.start(parser.parse_args().ranks, "cpu") as cluster:
        print(cluster)
        for size in (8, 4 << 20, 16 << 20, 64 << 20):
            seconds = cluster.run(measure, size)[0]
            print(
                f"{format_bytes(size)}: median of {ROUNDS} rounds, and what the checked call adds"
            )
            for name, times in seconds.items():
                pairs = list(zip(seconds["checked"], times, strict=True))
                extra = statistics.median(checked - other for checked, other in pairs)
                ratio = statistics.median(checked / other for checked, other in pairs)
                print(
                    f"  {name:12}{statistics.median(times) * 1e6:10.1f} us"
                    f"{extra * 1e6:+10.1f} us{ratio:8.2f}x"
                )


if __name__ == "__main__":
    main()
