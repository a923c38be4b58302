"""Joins the other ranks over MPI, and then runs ipyparallel's engine."""

import faulthandler
import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

from ipyparallel.engine.app import IPEngine

from collab.cluster.job_folder import JOINED, REGISTERED, JobFolder, read_json
from collab.cluster.processes import restore_allocation
from collab.cluster.remote.nodes import interface_towards
from collab.communication import world

_FLAGS = (
    "--mpi",
    "--log-level=ERROR",
    "--IPEngine.timeout=60",
    # The launcher and the hook do the job of this, without a process for each engine.
    "--IPEngine.enable_nanny=False",
)


def run_locally(folder: Path) -> None:
    """For `collab.start` on this host, where the engines start alongside the controller."""
    # Not through the launcher, which may pass it on a second after the engine has gone.
    _prepare(crash_log=os.open(folder / "engines.log", os.O_WRONLY | os.O_APPEND))
    world()
    restore_allocation()
    while (connection := read_json(folder / "security" / "ipcontroller-engine.json")) is None:
        time.sleep(0.01)
    os.environ["IPP_CONNECTION_INFO"] = json.dumps(connection)
    # The supervisor ends the engines with the controller.
    IPEngine.launch_instance(
        [f"--profile-dir={folder}", *_FLAGS, "--IPEngine.max_heartbeat_misses=0"]
    )


def run_in_job(job: JobFolder) -> None:
    """For a profile's job, on any host."""
    plan = job.plan()
    if found := interface_towards(plan["address"]):
        # torch would otherwise listen on every interface, or on what the host's name resolves to.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", found[0])
        os.environ["COLLAB_ADDRESS"] = found[1]
    _prepare(crash_log=os.dup(2))
    comm = world()
    restore_allocation()
    if comm.size != plan["n"]:
        sys.exit(
            f"collab: {plan['n']} engines were started, but this one is rank {comm.rank} of "
            f"{comm.size}: the launcher does not suit the MPI library."
        )
    job.report(comm.rank, JOINED)

    class Engine(IPEngine):
        async def complete_registration(self, *args: Any) -> None:
            await super().complete_registration(*args)
            # ipyparallel's handler would wait for the cell to end, and keep the nodes meanwhile.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            job.report(comm.rank, REGISTERED)

    Engine.launch_instance([f"--file={plan['connection']}", *_FLAGS, *plan["arguments"]])


def _prepare(crash_log: int) -> None:
    # The engine redirects its stderr to the notebook, which a crash would not reach in time.
    faulthandler.enable(crash_log, all_threads=False)
    # Engines cannot be debugged through the notebook, so spare each the import of the debugger.
    sys.modules["debugpy"] = None  # type: ignore[assignment]
    import ipykernel.debugger  # noqa: F401

    del sys.modules["debugpy"]
