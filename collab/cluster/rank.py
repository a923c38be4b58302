"""What a profile's job runs on each rank. A script, since threads are set before NumPy loads."""

import gc
import json
import os
import socket
import sys
from pathlib import Path

import psutil

_RANK = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
_RANKS_HERE = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")
_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")


def _first(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def share_cores() -> None:
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    ranks = int(_first(*_RANKS_HERE) or os.environ.get("SLURM_GTIDS", "").count(",") + 1)
    threads = _first("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK") or str(max(cores // ranks, 1))
    for name in _THREADS:
        os.environ.setdefault(name, threads)


def main() -> None:
    folder = Path(sys.argv[1])
    if rank := _first(*_RANK):
        report = {"host": socket.gethostname(), "stage": "started"}
        (folder / f"rank-{int(rank)}").write_text(json.dumps(report))
    share_cores()
    gc.disable()  # collecting during the imports would only slow the start
    from collab.cluster import engine

    gc.freeze()
    gc.enable()
    engine.run_in_job(folder)


if __name__ == "__main__":
    main()
