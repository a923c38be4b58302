"""Start-up against stock ipyparallel, the CPU of idle engines, and the clean-up after a kill.

python benchmarks/cluster.py [--ranks 4] [--only start_up]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import collab
from collab.cluster.launcher import find_launcher
from collab.cluster.notebook.engines.local import is_alive

OURS = """
import collab
with collab.start({n}, "cpu") as cluster:
    print(cluster.run(lambda comm: comm.allreduce(1))[0], flush=True)
    input()
"""
STOCK = """
import ipyparallel
def total():
    from mpi4py import MPI
    return MPI.COMM_WORLD.allreduce(1)
cluster = ipyparallel.Cluster(n={n}, engines="mpi", log_level=50)
cluster.config.MPILauncher.mpi_cmd = [{launcher!r}]
cluster.config.MPILauncher.mpi_args = {flags!r}
with cluster as client:
    print(client[:].apply_sync(total)[0], flush=True)
    input()
"""


def launch(script: str, n: int, environment: dict[str, str]) -> tuple[psutil.Popen, float]:
    """A new Python process, and the seconds until it had an allreduce's result."""
    began = time.perf_counter()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    owner = psutil.Popen([sys.executable, "-c", script], env=environment, text=True, **pipes)
    assert int(owner.stdout.readline()) == n
    return owner, time.perf_counter() - began


def start_up(n: int) -> None:
    launcher, seconds = find_launcher(), {"collab": [], "stock": []}
    stock = STOCK.format(n=n, launcher=launcher.path, flags=launcher.command(n)[3:])
    with tempfile.TemporaryDirectory() as folder:
        environment = {**launcher.environment(n, "cpu"), "IPYTHONDIR": folder}
        for _ in range(3):
            for name, script in (("collab", OURS.format(n=n)), ("stock", stock)):
                owner, elapsed = launch(script, n, environment)
                owner.communicate("\n")
                seconds[name].append(elapsed)
    ours, theirs = map(statistics.median, seconds.values())
    print(f"to the first result: {ours:.2f} s, stock {theirs:.2f} s, {theirs / ours:.1f}x as fast")


def idle(n: int) -> None:
    with collab.start(n, "cpu") as cluster:
        print(cluster)
        cluster.run(lambda comm: comm.barrier(async_op=True).wait())
        engines = [psutil.Process(pid) for pid in cluster.run(lambda comm: os.getpid())]
        others = [each for each in psutil.Process().children(recursive=True) if each not in engines]
        for each in engines + others:
            each.cpu_percent()
        time.sleep(10)
        busiest, rest = max(e.cpu_percent() for e in engines), sum(o.cpu_percent() for o in others)
    print(f"idle: {busiest:.1f}% of a core for the busiest engine, {rest:.1f}% for all the rest")


def clean_up(n: int) -> None:
    before = set(Path("/dev/shm").glob("*"))
    owner, _ = launch(OURS.format(n=n), n, dict(os.environ))
    processes, began = owner.children(recursive=True), time.perf_counter()
    owner.kill()
    owner.communicate()
    while any(map(is_alive, processes)) and time.perf_counter() - began < 30:
        time.sleep(0.01)
    files = set(Path("/dev/shm").glob("*")) - before
    print(
        f"{time.perf_counter() - began:.2f} s after killing the owner: "
        f"{sum(map(is_alive, processes))} of {len(processes)} processes "
        f"and {len(files)} shared-memory files left"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parts = {part.__name__: part for part in (idle, start_up, clean_up)}
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    os.environ.pop("COLLAB_PROFILE", None)  # this is about one host
    for name in [arguments.only] if arguments.only else parts:
        parts[name](arguments.ranks)
