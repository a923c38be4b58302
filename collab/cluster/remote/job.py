"""The main program of a profile's job. It starts the engines, and again when a notebook asks.

A restart therefore keeps the nodes, and does not wait in the queue again.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from collab.cluster import logs
from collab.cluster.job_folder import JOINED, REGISTERED, JobFolder
from collab.cluster.launcher import OPEN_MPI, find_launcher, find_library
from collab.cluster.local import supervisor
from collab.cluster.processes import ENGINE
from collab.cluster.remote.nodes import Nodes
from collab.errors import ClusterError

# How long nodes whose engines have died are kept for a restart.
_HOLD_SECONDS = 600
_TICK = 0.2
# MPICH 5.0 pads its network address with whatever follows it in memory. Now and then that makes a
# line too long for Slurm, which says this and leaves the ranks waiting. Another start cures it.
_GARBLED = "mpi/pmi2: invalid client request"
_RETRIES = 5
_SRUN_HINT = (
    "collab: the ranks did not find each other. If MPI is to blame, set srun_mpi in the profile "
    "to another of `srun --mpi=list`."
)
# Open MPI passes a variable to other hosts only if it is named.
_PASSED_ON = (
    *("PATH", "LD_LIBRARY_PATH", "PYTHON", "MPI4PY_", "COLLAB_", "CUDA_", "NCCL_", "GLOO_"),
    *("UCX_", "FI_", "OMP_", "IPYTHONDIR"),
)


def launch_command(nodes: Nodes, n: int, address: str) -> tuple[list[str], dict[str, str]]:
    """The srun or mpiexec command that starts `n` ranks, less the program, and its environment."""
    environment = dict(os.environ)
    is_open_mpi = find_library().vendor == OPEN_MPI
    if nodes.launcher == "slurm":
        mpi = nodes.srun_mpi or ("pmix" if is_open_mpi else "pmi2")
        command = ["srun", f"--mpi={mpi}", f"--ntasks={n}", "--kill-on-bad-exit", "--cpu-bind=none"]
        # srun takes neither from the job: sites turn the export off, and Slurm 22.05 the other.
        command.append("--export=ALL")
        if cpus := environment.get("SLURM_CPUS_PER_TASK"):
            command.append(f"--cpus-per-task={cpus}")
        return command, environment
    launcher = find_launcher(several_hosts=not nodes.on_loopback)
    if nodes.on_loopback:
        device = environment.get("COLLAB_DEVICE", "auto")
        return launcher.command(n, *nodes.options), launcher.environment(n, device)
    hosts = (nodes.hosts or ["localhost"])[:n]
    shares = [n // len(hosts) + (index < n % len(hosts)) for index in range(len(hosts))]
    slots = ",".join(f"{host}:{share}" for host, share in zip(hosts, shares, strict=True))
    if is_open_mpi:
        environment |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        names = [name for name in environment if name.startswith(_PASSED_ON) or name in nodes.env]
        flags = ["--host", slots, *(word for name in names for word in ("-x", name))]
    else:
        flags = ["-hosts", slots, "-localhost", address]
    return launcher.command(n, *flags, *nodes.options), environment


def run(job: JobFolder, plan: dict[str, Any]) -> int:
    """Returns the job's exit status."""
    command, environment = launch_command(Nodes(**plan["nodes"]), plan["n"], plan["address"])
    command += [*logs.exit_logger(), *ENGINE, "job", str(job.path)]
    log, retries = Path(plan["log"]), _RETRIES
    while True:
        job.clear()
        logged = log.stat().st_size
        job.write_state(generation=job.state().generation + 1, status=None)
        engines = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment)
        try:
            garbled = _start_is_garbled(job, plan, engines, logged)
            status = None if garbled else _watch(job, plan, engines)
        finally:
            # Ask first, since only the launcher can reach the ranks on other hosts.
            supervisor.end_all([engines], grace=5, files=set())
        if status is not None:
            return status
        retries = retries - 1 if garbled else _RETRIES
        if retries < 0:
            raise ClusterError("Slurm cannot read this MPI's requests: try another srun_mpi")


def _reached(job: JobFolder, *stages: str) -> int:
    """How many ranks are at one of these stages."""
    return sum(report["stage"] in stages for report in job.reports().values())


def _start_is_garbled(
    job: JobFolder, plan: dict[str, Any], engines: subprocess.Popen[bytes], logged: int
) -> bool:
    """Waits until the ranks have found each other, or it is clear that they will not."""
    while _GARBLED not in logs.read(Path(plan["log"]), logged):
        over = engines.poll() is not None or not Path(plan["connection"]).exists()
        if over or _reached(job, JOINED, REGISTERED) or job.restart_is_asked():
            return False
        time.sleep(_TICK)
    return True


def _watch(job: JobFolder, plan: dict[str, Any], engines: subprocess.Popen[bytes]) -> int | None:
    """Waits while the ranks run. Returns the job's exit status, or None for a restart."""
    give_up_at = None
    while not job.restart_is_asked():
        if not Path(plan["connection"]).exists():
            return 0  # the controller has stopped
        if give_up_at is None and (status := engines.poll()) is not None:
            ran = _reached(job, REGISTERED) == plan["n"]
            if plan["nodes"]["launcher"] == "slurm" and not _reached(job, JOINED, REGISTERED):
                print(_SRUN_HINT, flush=True)
            job.write_state(status=status, left=not ran)
            if not ran:
                return status or 1  # they would fail in the same way again
            give_up_at = time.monotonic() + _HOLD_SECONDS
        if give_up_at is not None and time.monotonic() > give_up_at:
            return engines.returncode
        time.sleep(_TICK)
    return None


def main() -> None:
    supervisor.adopt_orphans()
    supervisor.exit_on_signals(0)
    job = JobFolder(Path(sys.argv[1]))
    try:
        sys.exit(run(job, job.plan()))
    except (ClusterError, OSError) as error:
        sys.exit(f"collab: {error}")
    finally:
        job.write_state(left=True)


if __name__ == "__main__":
    main()
