"""Run a two-rank job as collab would launch it, and print the outcome as JSON."""

import json
import subprocess
import sys
import tempfile

from collab.cluster.launcher import Launcher, find_launcher
from collab.errors import ClusterError

PATIENCE = 60
# The launcher of another MPI starts two lone ranks without complaint, and each would print 1.
JOB = "from mpi4py import MPI; print(f'<ranks={MPI.COMM_WORLD.allreduce(1)}>')"


def run_job(launcher: Launcher) -> None:
    # A file, because a stuck rank would hold a pipe open after its launcher had gone.
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        job = subprocess.Popen(
            launcher.command(2, sys.executable, "-c", JOB),
            env=launcher.environment(2, "cpu"),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            job.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            job.terminate()  # unlike kill, this lets the launcher end its ranks
        log.seek(0)
        output = log.read()
    if job.returncode != 0 or output.count("<ranks=2>") != 2:
        raise ClusterError(f"{launcher.path} ran no two-rank job on {launcher.library}\n{output}")


def main() -> None:
    try:
        launcher = find_launcher()
        run_job(launcher)
    except (ClusterError, OSError) as error:
        print(json.dumps({"works": False, "detail": str(error).strip()}))
    else:
        print(json.dumps({"works": True, "detail": str(launcher.library)}))


if __name__ == "__main__":
    main()
