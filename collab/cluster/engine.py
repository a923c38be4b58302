"""What `mpiexec` runs on each rank: ipyparallel's engine, without waiting for the controller."""

import faulthandler
import json
import os
import sys
import time
from pathlib import Path

from ipyparallel.engine.app import IPEngine

from collab.cluster.processes import read_connection
from collab.communication import world


def main() -> None:
    folder = Path(sys.argv[1])
    # The engine redirects its stderr to the notebook, which a crash would not reach in time.
    faulthandler.enable(os.dup(2), all_threads=False)
    # Engines cannot be debugged through the notebook, so spare each the import of the debugger.
    sys.modules["debugpy"] = None  # type: ignore[assignment]
    import ipykernel.debugger  # noqa: F401

    del sys.modules["debugpy"]
    world()
    while (connection := read_connection(folder, "engine")) is None:
        time.sleep(0.01)
    os.environ["IPP_CONNECTION_INFO"] = json.dumps(connection)
    IPEngine.launch_instance(
        [
            f"--profile-dir={folder}",
            "--mpi",
            "--log-level=ERROR",
            "--IPEngine.timeout=60",
            # The supervisor and the hook do the jobs of these, without a process for each engine.
            "--IPEngine.enable_nanny=False",
            "--IPEngine.max_heartbeat_misses=0",
        ]
    )
