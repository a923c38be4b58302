"""The emulated link beside the same transfers over TCP on a veth link shaped with tbf.

    sudo python benchmarks/link.py           # 100 Mbit/s and 1 Gbit/s; 1, 4 and 16 MB
    python benchmarks/link.py --no-network   # only the CPU used while waiting, and the overlap

The reference is plain torch.distributed over Gloo, with one rank in each of two network
namespaces that this script makes and removes. It needs Linux, root, ip and tc. The emulated ranks
are MPI over shared memory, as in a notebook. The exit status is 1 if any pair differs by over 10%.

The two are not meant to be equal. tbf counts headers, 66 bytes for every 1448 of payload, and
the acknowledgements of the other direction; the emulation counts payload. And after a pause tbf
lets one burst through at once, which favours it at small sizes. TCP uses CUBIC, Linux's default,
whatever the host is set to. It needs idle cores to fill a link of 1 Gbit/s.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from shaped import BURST, join, run_all, run_on_link, shape

import collab
from collab.cluster.launcher import find_launcher
from collab.costs.units import format_bandwidth, parse_bandwidth, parse_bytes

TOLERANCE = 0.10
HEADERS = 66 / 1448
WARM_UP = 2
Transfers = dict[str, Callable[[], Any]]


def times_of(transfers: Transfers, barrier: Callable[[], Any], repeats: int) -> dict[str, Any]:
    """When each transfer began and ended here, on a clock that all ranks of a host share."""
    times: dict[str, Any] = {name: [] for name in transfers}
    for name, transfer in transfers.items():
        for _ in range(WARM_UP + repeats):
            barrier()
            start = time.monotonic()
            transfer()
            times[name].append((start, time.monotonic()))
    return {name: pairs[WARM_UP:] for name, pairs in times.items()}


def shaped_rank(options: argparse.Namespace) -> dict[str, Any]:
    import torch
    import torch.distributed as dist

    rank, other = options.rank, 1 - options.rank
    join(rank, options.folder)

    def transfers(size: int) -> Transfers:
        x, y = torch.zeros(size // 4), torch.zeros(size // 4)
        return {
            "one way": lambda: (dist.recv if rank else dist.send)(x, other),
            "exchange": lambda: [w.wait() for w in (dist.irecv(y, other), dist.isend(x, other))],
            "allreduce": lambda: dist.all_reduce(x),
        }

    times = {}
    for rate in options.rates:
        shape(rate, options.burst)
        for size in options.sizes:
            times[f"{rate} {size}"] = times_of(transfers(size), dist.barrier, options.repeats)
    dist.barrier()
    dist.destroy_process_group()
    return times


def emulated_rank(options: argparse.Namespace) -> dict[str, Any]:
    comm = collab.world()
    options.rank, other = comm.rank, 1 - comm.rank

    def transfers(size: int) -> Transfers:
        x, y = np.zeros(size // 4, "float32"), np.zeros(size // 4, "float32")
        return {
            "one way": lambda: (comm.recv if comm.rank else comm.send)(x, other),
            "exchange": lambda: comm.sendrecv(x, other, out=y, source=other),
            "allreduce": lambda: comm.allreduce(x),
        }

    times = {}
    for rate in () if options.no_network else options.rates:
        with comm.link(rate):
            for size in options.sizes:
                times[f"{rate} {size}"] = times_of(transfers(size), comm.barrier, options.repeats)
    return {**times, "waiting": while_waiting(comm, options.repeats)}


def while_waiting(comm: Any, repeats: int) -> dict[str, list[float]]:
    """Median wall and CPU seconds of a paced allreduce, of matrix products, and of both."""
    x, matrix = np.zeros(250_000, "float32"), np.ones((512, 512), "float32")

    def compute() -> None:
        for _ in range(products):
            matrix @ matrix

    def asynchronous(meanwhile: Callable[[], None]) -> None:
        handle = comm.allreduce(x, async_op=True)
        meanwhile()
        handle.wait()

    products, start = 0, time.process_time()
    while time.process_time() - start < 0.2:
        matrix @ matrix
        products += 1
    ways: Transfers = {
        "blocking": lambda: comm.allreduce(x),
        "async": lambda: asynchronous(lambda: time.sleep(0.2)),
        "compute": compute,
        "both": lambda: asynchronous(compute),
    }
    samples: dict[str, list[Any]] = {name: [] for name in ways}
    with comm.link("40 Mbit/s"):  # 0.2 s for the 1 MB that each rank sends
        for _ in range(repeats):
            for name, way in ways.items():
                comm.barrier()
                wall, cpu = time.monotonic(), time.process_time()
                way()
                samples[name].append((time.monotonic() - wall, time.process_time() - cpu))
    return {name: np.median(pairs, axis=0).tolist() for name, pairs in samples.items()}


def measure(role: str, folder: Path, congestion: str) -> list[dict[str, Any]]:
    rank = [sys.executable, __file__, *sys.argv[1:], "--role", role, "--folder", str(folder)]
    if role == "emulated":
        launcher = find_launcher()
        run_all([launcher.command(2, *rank)], launcher.environment(2, "cpu"))
    else:
        run_on_link(rank, congestion)
    return [json.loads((folder / f"{role}-{number}.json").read_text()) for number in range(2)]


def median_seconds(ranks: list[dict[str, Any]], case: str, transfer: str) -> float:
    """From when both ranks have begun until both have finished."""
    starts, ends = np.max([rank[case][transfer] for rank in ranks], axis=0).T
    return float(statistics.median(ends - starts))


def compare(options: argparse.Namespace, shaped: list[Any], emulated: list[Any]) -> bool:
    print(f"Medians of {options.repeats}; TCP uses {options.congestion}.")
    print(f"Headers add {HEADERS:.1%} to tbf's times,", end=" ")
    print(f"and its burst takes {options.burst:,} bytes' worth off.\n")
    print(f"{'link':>11}{'MB':>5}  {'transfer':<10}{'payload ms':>11}{'tbf ms':>9}", end="")
    print(f"{'emulated ms':>13}{'difference':>12}")
    differences = []
    for rate in options.rates:
        bandwidth = parse_bandwidth(rate)
        for size in options.sizes:
            case = f"{rate} {size}"
            for transfer in shaped[0][case]:
                real, ours = (median_seconds(ranks, case, transfer) for ranks in (shaped, emulated))
                differences.append(ours / real - 1)
                print(
                    f"{format_bandwidth(bandwidth, bits=True):>11}{size / 1e6:>5g}  {transfer:<10}"
                    f"{size / bandwidth * 1e3:>11.1f}{real * 1e3:>9.1f}{ours * 1e3:>13.1f}"
                    f"{differences[-1]:>+12.1%}"
                )
    worst = max(differences, key=abs)
    met = abs(worst) <= TOLERANCE
    print(f"\nLargest difference {worst:+.1%}: {'within' if met else 'OUTSIDE'} {TOLERANCE:.0%}.\n")
    return met


def report_waiting(waiting: dict[str, list[float]]) -> None:
    wall = {name: pair[0] * 1e3 for name, pair in waiting.items()}
    for way in ("blocking", "async"):
        share = waiting[way][1] / waiting[way][0]
        print(f"CPU during a paced {way} allreduce of 1 MB: {share:.1%} of a core, copies included")
    alone = (wall["blocking"], wall["compute"])
    print(
        f"Allreduce {alone[0]:.0f} ms, compute {alone[1]:.0f} ms, together {wall['both']:.0f} ms: "
        f"{(sum(alone) - wall['both']) / min(alone):.0%} of the shorter is hidden"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rates", nargs="+", default=["100 Mbit/s", "1 Gbit/s"])
    parser.add_argument(
        "--sizes", nargs="+", type=parse_bytes, default=[10**6, 4 * 10**6, 16 * 10**6]
    )
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--burst", type=parse_bytes, default=BURST, help="tbf's bucket, in bytes")
    parser.add_argument("--congestion", default="cubic", help="TCP's congestion control")
    parser.add_argument("--no-network", action="store_true")
    for name, kind in (("--role", str), ("--rank", int), ("--folder", Path)):
        parser.add_argument(name, type=kind, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        times = (shaped_rank if options.role == "shaped" else emulated_rank)(options)
        (options.folder / f"{options.role}-{options.rank}.json").write_text(json.dumps(times))
        return
    if not options.no_network and os.geteuid():
        sys.exit("Making network namespaces needs root; --no-network runs the rest without.")

    with tempfile.TemporaryDirectory() as folder:
        shaped = None if options.no_network else measure("shaped", Path(folder), options.congestion)
        emulated = measure("emulated", Path(folder), options.congestion)
    met = shaped is None or compare(options, shaped, emulated)
    report_waiting(emulated[0]["waiting"])
    print(f"Load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    sys.exit(not met)


if __name__ == "__main__":
    main()
