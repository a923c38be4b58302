"""Time and memory at the usual tensor size, step count and log length, and at ten times each.

    python benchmarks/scaling.py [tensor] [steps] [log]

Linear growth is 10 times and quadratic 100. The script fails if anything grows more than 20 times:
the room above 10 is for caches, which hold the small case and not the large one. Memory is the peak
above the start: a rank's resident memory, or what tracemalloc sees in the notebook. Linux only.

Raw MPI is shown for comparison and not judged. Past glibc's 32 MiB mmap threshold, MPICH's scratch
buffer is fresh memory in every call, and faulting its pages in costs `allreduce` the same.
"""

import argparse
import ctypes
import gc
import re
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np

import collab
from collab.costs import format_bytes, format_seconds

RANKS, FACTOR, LIMIT = 2, 10, 20
# A bucket of 8 MiB, a run on digits, and two events for each of its steps.
ELEMENTS, STEPS, EVENTS = 2**21, 600, 1_200
RAW = "raw MPI Allreduce"
LEAST_BYTES = 2**20  # growth below this is the allocator's noise


class Cost(NamedTuple):
    seconds: float
    peak: int


Rows = Iterator[tuple[str, Cost]]


def fastest(work: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def resident(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", status)[0])


def forget_peak(comm: Any = None) -> int:
    """Hand freed memory back and reset the high-water mark. Returns what is resident now."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS")


def in_notebook(work: Callable[[], Any]) -> Cost:
    seconds = fastest(work, 1)
    if seconds < 0.3:  # long work is steady enough
        seconds = min(seconds, fastest(work, 1))
    tracemalloc.start()  # which slows Python down, so it has a run of its own
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return Cost(seconds, peak)


def tensor_call(comm: Any, name: str, elements: int) -> Callable[[], Any]:
    x = np.random.default_rng(comm.rank).standard_normal(elements, "float32")
    if name == "raw":
        from mpi4py import MPI

        return partial(comm.mpi.Allreduce, MPI.IN_PLACE, x)
    if name == "ring":
        return partial(collab.algorithms.ring_allreduce, comm, x, "mean")
    if name != "OneBitAdam":
        reducer, scratch = collab.compression.as_reducer(comm, name), np.empty_like(x)
        return lambda: (np.copyto(scratch, x), reducer(scratch))
    import warnings

    import torch

    warnings.simplefilter("ignore", collab.training.FreezeWarning)
    gradients = torch.from_numpy(x).chunk(10)
    params = [torch.zeros_like(gradient, requires_grad=True) for gradient in gradients]
    for param, gradient in zip(params, gradients, strict=True):
        param.grad = gradient
    return collab.training.OneBitAdam(params, comm, freeze_step=1).step


def tensor_on_rank(comm: Any, name: str, elements: int) -> tuple[float, int]:
    fastest(tensor_call(comm, name, 1024), 2)  # imports and compiles
    before = forget_peak()
    call = tensor_call(comm, name, elements)
    return fastest(call, 4), resident("VmHWM") - before


def tensor(cluster: collab.Cluster, scale: int, folder: Path) -> Rows:
    names = {
        "raw": RAW,
        "fp32": "allreduce",
        "ring": "ring_allreduce",
        "1bit": "1-bit allreduce",
        "OneBitAdam": "OneBitAdam.step",
    }
    for name, words in names.items():
        seconds, peaks = zip(*cluster.run(tensor_on_rank, name, ELEMENTS * scale), strict=True)
        yield words, Cost(max(seconds), max(peaks))


def on_cluster(cluster: collab.Cluster, work: Callable[[], Any]) -> Cost:
    before = cluster.run(forget_peak)
    began = time.perf_counter()
    work()
    seconds = time.perf_counter() - began
    after = cluster.run(lambda comm: resident("VmHWM"))
    return Cost(seconds, int(max(np.subtract(after, before))))


def files(result: collab.Result, folder: Path) -> Rows:
    yield "save and load", in_notebook(lambda: collab.load(result.save(folder / "result.json")))
    yield "export as CSV", in_notebook(partial(result.export, folder / "table.csv"))
    yield "export as SVG", in_notebook(partial(result.export, folder / "plot.svg"))


def steps(cluster: collab.Cluster, scale: int, folder: Path) -> Rows:
    train = partial(collab.experiments.convergence, cluster, methods=["1bit"], seeds=[0])
    train("digits", steps=5, progress=False)
    run = partial(train, "digits", steps=STEPS * scale, progress=False)
    yield "convergence", on_cluster(cluster, run)


def record(comm: Any, events: int) -> None:
    x = np.ones(16, "float32")
    comm.log.start()
    for _ in range(events // 4):
        with comm.log.span("step"):
            comm.allreduce(x, "mean")
            comm.sendrecv(x, (comm.rank + 1) % comm.size, out=x, source=(comm.rank - 1) % comm.size)
    comm.log.stop()


def log(cluster: collab.Cluster, scale: int, folder: Path) -> Rows:
    collab.results.explore_step_time().export(folder / "plot.svg")  # imports, and loads fonts
    cluster.run(lambda comm: comm.log.clear())
    yield "recording", on_cluster(cluster, partial(cluster.run, record, EVENTS * scale))
    yield "cluster.trace", in_notebook(cluster.trace)
    trace = cluster.trace()
    for view in (trace.summary, trace.stragglers, trace.traffic):
        yield view.__name__, in_notebook(view)
    yield "to_perfetto", in_notebook(partial(trace.to_perfetto, folder / "perfetto.json"))
    yield from files(trace, folder)

    rows = [f"{8 * k} {5 + k / 100:.2f}" for k in range(1, EVENTS * scale + 1)]
    header = ["# OSU MPI Allreduce Latency Test v7.4", "# Size Avg Latency(us)"]
    (folder / "osu.log").write_text("\n".join([*header, *rows, ""]))
    yield "read_log", in_notebook(partial(collab.read_log, folder / "osu.log", world_size=RANKS))


PARTS = {
    "tensor": (tensor, ELEMENTS, "floats"),
    "steps": (steps, STEPS, "steps"),
    "log": (log, EVENTS, "events a rank"),
}


def report(name: str, small: Cost, large: Cost) -> bool:
    """Print a row, and return whether its growth is within the limit."""
    slower, larger = large.seconds / small.seconds, large.peak / max(small.peak, LEAST_BYTES)
    times = "".join(f"{format_seconds(cost.seconds):>10}" for cost in (small, large))
    peaks = "".join(f"{format_bytes(cost.peak):>10}" for cost in (small, large))
    growth = f"{larger:7.1f}x" if large.peak > LEAST_BYTES else f"{'-':>8}"
    holds = name == RAW or max(slower, larger) <= LIMIT
    print(f"  {name:18}{times}{slower:7.1f}x  {peaks}{growth}{'' if holds else '  MISS'}")
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    chosen = parser.parse_args().parts or list(PARTS)
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    matplotlib.use("agg")
    holds = []
    with collab.start(RANKS, "cpu") as cluster, tempfile.TemporaryDirectory() as folder:
        print(cluster)
        for part in chosen:
            measure, usual, unit = PARTS[part]
            small, large = (dict(measure(cluster, scale, Path(folder))) for scale in (1, FACTOR))
            print(f"\n{usual:,} and {usual * FACTOR:,} {unit}")
            print(
                f"{'time':>30}{'at 10x':>10}{'growth':>8}{'memory':>12}{'at 10x':>10}{'growth':>8}"
            )
            holds += [report(name, small[name], large[name]) for name in small]
            sys.stdout.flush()
    return 0 if all(holds) else 1


if __name__ == "__main__":
    sys.exit(main())
