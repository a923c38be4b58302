"""Where each rank begins: python -m collab.cluster.engine (local | job) FOLDER.

The imports are light until the number of threads is set, since NumPy reads it as it loads.
"""

import gc
import os
import subprocess
import sys
from pathlib import Path

from collab.cluster.job_folder import STARTED, JobFolder
from collab.cluster.processes import PYTHON, RANK_VARIABLES, THREAD_VARIABLES

# Asked of another process, since that import loads NumPy.
_COUNT_CORES = (
    "from collab.communication.device.hardware import usable_cores; print(usable_cores())"
)


def _first_set(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _share_cores() -> None:
    """Divide this node's cores among its ranks, unless the user or Slurm has."""
    if not (threads := _first_set("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK")):
        cores = int(subprocess.check_output([*PYTHON, "-c", _COUNT_CORES]).split()[-1])
        ranks_here = _first_set("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")
        ranks = int(ranks_here or os.environ.get("SLURM_GTIDS", "").count(",") + 1)
        threads = str(max(cores // ranks, 1))
    for name in THREAD_VARIABLES:
        os.environ.setdefault(name, threads)


if __name__ == "__main__":
    in_job, folder = sys.argv[1] == "job", Path(sys.argv[2])
    if in_job:
        if rank := _first_set(*RANK_VARIABLES):
            JobFolder(folder).report(int(rank), STARTED)
        _share_cores()
        # First, while little has been freed: MPICH 5.0 sends Slurm whatever follows its address
        # in memory, and the remains of other imports can make that too long (see remote/job.py).
        import mpi4py.MPI  # noqa: F401
    gc.disable()  # collecting during the imports would only slow the start
    from collab.cluster import ipyparallel_private  # noqa: F401  (loads ipyparallel quickly)
    from collab.cluster.engine import main

    gc.freeze()
    gc.enable()
    if in_job:
        main.run_in_job(JobFolder(folder))
    else:
        main.run_locally(folder)
