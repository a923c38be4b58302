"""The hardware, software and settings that a measurement depends on."""

import contextlib
import datetime
import os
import platform
import socket
import sys
from functools import cache
from importlib import metadata
from typing import Any

from collab.communication import device
from collab.communication.device import hardware

_PACKAGES = ("collective-lab", "mpi4py", "numpy", "numba", "torch", "cupy-cuda12x", "cupy-cuda13x")


def of_rank(device_name: str) -> dict[str, Any]:
    """What this process knows of itself, as plain data."""
    threads = os.environ.get("OMP_NUM_THREADS", "")
    mpi, own = sys.modules.get("collab.communication.backends.mpi"), device.named(device_name)
    return {
        "host": socket.gethostname(),
        "device": own.kind,
        "gpu": own.model,
        "gpu_identity": own.identity,
        "cpu": hardware.cpu_name(),
        "cores": hardware.usable_cores(),
        "affinity": hardware.affinity(),
        "threads_per_rank": int(threads) if threads.isdigit() else None,
        "mpi": mpi and mpi.library_name(),
    }


def of_ranks(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    """Every rank's `of_rank` summed up, as results record it."""
    hosts = [rank["host"] for rank in ranks]
    alike = ("device", "gpu", "cpu", "cores", "threads_per_rank", "mpi")
    return {
        "world_size": len(ranks),
        "hosts": len(set(hosts)),
        **{key: ranks[0][key] for key in alike},
        "shared_gpu": hardware.any_shared([(rank["host"], rank["gpu_identity"]) for rank in ranks]),
        "oversubscribed": bool(
            hardware.crowded_hosts(
                (rank["host"], rank["cores"], rank["affinity"]) for rank in ranks
            )
        ),
        "affinity": [rank["affinity"] for rank in ranks],
        "versions": dict(_versions()),
        "date": datetime.date.today().isoformat(),
    }


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
