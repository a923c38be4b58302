"""The ranks of a plain MPI job, standing in for a cluster. Every rank runs the sweep itself."""

import datetime
import platform
from collections.abc import Callable
from importlib import metadata
from typing import Any

from collab.communication import Communicator, devices


class PlainJob:
    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self.size, self.device = comm.size, comm.device.partition(":")[0]

    def run(self, function: Callable[..., Any], /, *args: Any) -> list[Any]:
        return [function(self._comm, *args)]

    @property
    def environment(self) -> dict[str, Any]:
        """Those keys of `Cluster.environment` that a rank knows without asking the others."""
        device = self._comm.device
        known = {
            "world_size": self.size,
            "device": self.device,
            "cpu": devices.cpu_name(),
            "cores": devices.usable_cores(),
            "gpu": None if device == "cpu" else devices.properties(device)["name"].decode(),
            "versions": {"python": platform.python_version()}
            | {name: metadata.version(name) for name in ("collective-lab", "mpi4py", "numpy")},
            "date": datetime.date.today().isoformat(),
        }
        if not hasattr(self._comm, "mpi"):
            return known
        from collab.communication.job import job
        from collab.communication.transports.mpi import library_name

        return known | {
            "hosts": len(set(job().hosts)),
            "shared_gpu": job().family.shared_gpu,
            "oversubscribed": job().oversubscribed,
            "mpi": library_name(),
        }
