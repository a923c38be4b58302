"""What a call costs: with checks, without them, in lockstep, and as a raw mpi4py or NCCL call.

python benchmarks/checks.py [--ranks 2] [--device cuda]
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from ratios import print_target

import collab
from collab.communication import device
from collab.costs.units import format_bytes, parse_bytes


@contextmanager
def raw_allreduce(comm: Any, x: Any) -> Iterator[Callable[[], None]]:
    """The library's own call. On GPUs, NCCL's environment must have been set by a call of ours."""
    from mpi4py import MPI

    if comm.device == "cpu":
        mpi = comm.mpi
        yield lambda: mpi.Allreduce(MPI.IN_PLACE, x)
        return
    nccl = device.current_gpu().nccl()
    unique_id = comm.mpi.bcast(nccl.get_unique_id() if comm.rank == 0 else None)
    raw = nccl.NcclCommunicator(comm.size, unique_id, comm.rank)
    where, stream = x.data.ptr, device.current_gpu().current_stream("cupy").ptr
    yield lambda: raw.allReduce(where, where, x.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream)
    raw.destroy()


def measure(comm: Any, size: int, rounds: int) -> dict[str, list[float]]:
    """Seconds per allreduce. The ways take turns, so that they all see the same noise."""
    on_gpu = comm.device != "cpu"
    wait = device.named(comm.device).synchronize
    x = comm.xp.zeros(size // 4, "float32")
    calls = max(200 * 2**14 // (size + 2**14), 2**25 // max(size, 2**22), 1)

    def ours() -> None:
        comm.allreduce(x)

    def timed(call: Callable[[], None]) -> float:
        call()
        wait()
        began = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        return (time.perf_counter() - began) / calls

    with comm.using(transport="nccl" if on_gpu else "mpi"):
        ours()
        wait()
        with raw_allreduce(comm, x) as raw:
            ways = {
                "checked": (nullcontext, ours),
                "check=False": (lambda: comm.using(check=False), ours),
                "lockstep": (comm.lockstep, ours),
                "raw NCCL" if on_gpu else "mpi4py": (nullcontext, raw),
            }
            seconds: dict[str, list[float]] = {name: [] for name in ways}
            for _ in range(rounds):
                for name, (context, call) in ways.items():
                    with context():
                        mine = timed(call)
                    seconds[name].append(max(comm.mpi.allgather(mine)))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--sizes", type=parse_bytes, nargs="+", default=[8, 4 << 20, 16 << 20, 64 << 20]
    )
    parser.add_argument("--rounds", type=int, default=41)
    options = parser.parse_args()
    with collab.start(options.ranks, options.device) as cluster:
        print(cluster)
        for size in options.sizes:
            seconds = cluster.run(measure, size, options.rounds)[0]
            print(f"{format_bytes(size)}: the median round, and what the checked call adds")
            ratios = {}
            for name, times in seconds.items():
                pairs = list(zip(seconds["checked"], times, strict=True))
                extra = statistics.median(checked - other for checked, other in pairs)
                ratios[name] = ratio = statistics.median(
                    checked / other for checked, other in pairs
                )
                print(
                    f"  {name:12}{statistics.median(times) * 1e6:10.1f} us"
                    f"{extra * 1e6:+10.1f} us{ratio:8.2f}x"
                )
            if size >= 4 << 20 or (size == 8 and options.device == "cpu"):
                print_target(f"Time against {name}", ratios[name], most=1.1 if size > 8 else 6)


if __name__ == "__main__":
    main()
