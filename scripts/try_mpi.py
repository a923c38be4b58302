"""Run a two-rank job on the MPI that mpi4py loads. Print its name, or fail with the reason."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import mpi4py

# A launcher of another MPI starts two lone ranks, each of which would get 1.
JOB = "from mpi4py import MPI; raise SystemExit(MPI.COMM_WORLD.allreduce(1) != 2)"
OPEN_MPI_ON_ANY_MACHINE = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def main() -> None:
    mpi4py.rc.initialize = False
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        sys.exit(str(error))
    vendor, version = MPI.get_vendor()
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    command = [shutil.which("mpiexec", path=path), "-n", "2", sys.executable, "-c", JOB]
    subprocess.run(command, env=os.environ | OPEN_MPI_ON_ANY_MACHINE, check=True, timeout=60)
    print(vendor, ".".join(map(str, version)))


if __name__ == "__main__":
    main()
