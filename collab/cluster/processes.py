"""The interpreter and the environment variables of the processes that collab starts."""

import os
import sys
from pathlib import Path

# -P, since a learner's random.py in the working folder must not break the start.
PYTHON = (sys.executable, "-P")
CONTROLLER = (*PYTHON, "-m", "collab.cluster.local.controller")
ENGINE = (*PYTHON, "-m", "collab.cluster.engine")
SCRIPT = (*PYTHON, "-u", "-m", "collab.cluster.script")

# How Open MPI, MPICH and Slurm tell a process its rank and the number of ranks.
RANK_AND_SIZE_VARIABLES = {
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "PMIX_RANK": "SLURM_STEP_NUM_TASKS",
}
RANK_VARIABLES = (*RANK_AND_SIZE_VARIABLES, "SLURM_PROCID")
THREAD_VARIABLES = [f"{name}_NUM_THREADS" for name in ("OMP", "OPENBLAS", "MKL", "NUMBA")]
# By these a launcher finds a batch job's other nodes, and would spread the ranks over them.
_ALLOCATION = (
    *("SLURM_JOBID", "SLURM_JOB_ID", "SLURM_NODELIST", "SLURM_JOB_NODELIST", "HYDRA_HOST_FILE"),
    *("PBS_JOBID", "PBS_NODEFILE", "LSB_JOBID", "LSB_HOSTS", "LSB_MCPU_HOSTS", "PE_HOSTFILE"),
)
_SAVED = "COLLAB_SAVED_"


def without_allocation() -> dict[str, str]:
    """This environment, with a batch job's variables renamed so that no launcher sees them."""
    return {
        _SAVED + name if name in _ALLOCATION else name: value for name, value in os.environ.items()
    }


def restore_allocation() -> None:
    """On a rank, once MPI is up: give those variables their names back, for the user's code."""
    for name in _ALLOCATION:
        if _SAVED + name in os.environ:
            os.environ[name] = os.environ.pop(_SAVED + name)


def import_path() -> dict[str, str]:
    """The variable, if one is needed, with which a new process imports this very collab."""
    source = Path(__file__).parents[2]
    if source.name.endswith("-packages"):
        return {}
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(source), os.getenv("PYTHONPATH")]))}
