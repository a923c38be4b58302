"""What a call costs: with checks, without them, in lockstep, and as a raw mpi4py or NCCL call.

python benchmarks/checks.py [--ranks 2] [--device cuda]
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import collab
from collab.costs.units import format_bytes

ROUNDS = 41


@contextmanager
def raw_allreduce(comm: Any, x: Any) -> Iterator[Callable[[], None]]:
    """The library's own call. On GPUs, NCCL's environment must have been set by a call of ours."""
    from mpi4py import MPI

    if comm.device == "cpu":
        yield lambda: comm.mpi.Allreduce(MPI.IN_PLACE, x)
        return
    from cupy.cuda import get_current_stream, nccl

    unique_id = comm.mpi.bcast(nccl.get_unique_id() if comm.rank == 0 else None)
    raw = nccl.NcclCommunicator(comm.size, unique_id, comm.rank)
    where, stream = x.data.ptr, get_current_stream().ptr
    yield lambda: raw.allReduce(where, where, x.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream)
    raw.destroy()


def measure(comm: Any, size: int) -> dict[str, list[float]]:
    """Seconds per allreduce. The ways take turns, so that they all see the same noise."""
    on_gpu = comm.device != "cpu"
    wait = comm.xp.cuda.Device().synchronize if on_gpu else lambda: None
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
            for _ in range(ROUNDS):
                for name, (context, call) in ways.items():
                    with context():
                        mine = timed(call)
                    seconds[name].append(max(comm.mpi.allgather(mine)))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    with collab.start(options.ranks, options.device) as cluster:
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
