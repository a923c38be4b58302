"""Finding the MPI library that mpi4py loads, and the launcher and settings that go with it."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from collab.cluster.processes import PYTHON, THREAD_VARIABLES, without_allocation
from collab.communication.device.hardware import usable_cores
from collab.errors import ClusterError

OPEN_MPI = "Open MPI"
INSTALL_HINT = "load your site's MPI module, or in the collab checkout run pip install '.[mpi]'"

# Run in a process of its own, because an MPI library takes over signal handlers when it loads.
_PROBE = """
import ctypes, json, mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
class Info(ctypes.Structure):
    _fields_ = [("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3)]
info = Info()
ctypes.CDLL(None).dladdr(ctypes.CDLL(MPI.__file__).MPI_Get_version, ctypes.byref(info))
print(json.dumps([*MPI.get_vendor(), (info.file or b"").decode()]))
"""


@dataclass(frozen=True)
class Library:
    vendor: str
    version: tuple[int, ...]
    path: Path

    def __str__(self) -> str:
        return f"{self.vendor} {'.'.join(map(str, self.version))}"


@dataclass(frozen=True)
class Launcher:
    path: str
    library: Library

    def command(self, n: int, *program: str) -> list[str]:
        """The command that starts `n` ranks of `program`, each free to use every core."""
        flags = []
        if self.library.vendor == OPEN_MPI:
            flags = ["--oversubscribe", "--bind-to", "none"]
        elif Path(self.path).name == "mpiexec.gforker":
            flags = ["-exitinfo"]
        return [self.path, "-n", str(n), *flags, *program]

    def environment(self, n: int, device: str, folder: Path | None = None) -> dict[str, str]:
        """The variables for `n` ranks on this host. What the user has set is left alone.

        The launcher keeps its files in `folder`, so that they go with it if the job is killed.
        """
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(usable_cores() // n, 1))
        defaults = dict.fromkeys(THREAD_VARIABLES, threads)
        # Shared memory only, so that the ranks open no network port.
        if self.library.vendor == OPEN_MPI:
            shared_memory = "vader" if self.library.version < (5,) else "sm"
            defaults |= {
                "OMPI_ALLOW_RUN_AS_ROOT": "1",
                "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
                "OMPI_MCA_pml": "ob1",
                "OMPI_MCA_btl": f"self,{shared_memory}",
                "OMPI_MCA_mpi_yield_when_idle": "1",
            }
            if device == "cuda":  # keep whatever CUDA components this build has
                defaults["OMPI_MCA_btl"] = "^tcp,openib,ofi,uct"
        else:
            defaults |= {
                "UCX_TLS": "self,sm" if device == "cpu" else "^tcp,ib",
                "FI_TCP_IFACE": "lo",
                "FI_SOCKETS_IFACE": "lo",
            }
        chosen = {"COLLAB_DEVICE": device}
        if folder and self.library.vendor == OPEN_MPI:
            names = ["OMPI_MCA_orte_tmpdir_base", "PRTE_MCA_prte_tmpdir_base"]
            chosen |= dict.fromkeys(names, str(folder))
        return {**defaults, **without_allocation(), **chosen}


def find_library() -> Library:
    return _probe(os.environ.get("MPI4PY_LIBMPI"), os.environ.get("LD_LIBRARY_PATH"))


@cache
def _probe(*settings_that_matter: str | None) -> Library:
    probe = subprocess.run([*PYTHON, "-c", _PROBE], capture_output=True, text=True)
    if probe.returncode:
        last_lines = probe.stderr[probe.stderr.rfind("Error: ") :].removeprefix("Error: ").strip()
        raise ClusterError(f"mpi4py found no MPI library: {INSTALL_HINT}. It said:\n{last_lines}")
    vendor, version, path = json.loads(probe.stdout.splitlines()[-1])
    return Library(vendor, tuple(version), Path(path).resolve())


def find_launcher(several_hosts: bool = False) -> Launcher:
    """COLLAB_MPIEXEC if it is set; else the one beside the library; else the one on PATH."""
    library = find_library()
    if chosen := os.environ.get("COLLAB_MPIEXEC"):
        if path := shutil.which(chosen):
            return Launcher(path, library)
        raise ClusterError(f"COLLAB_MPIEXEC is {chosen!r}, which is not a program")
    # gforker is the one MPICH launcher that listens on no port, and so it cannot leave the host.
    of_mpich = [".mpich", ".hydra"] if several_hosts else [".gforker", ".mpich", ".hydra"]
    suffixes = [".openmpi"] if library.vendor == OPEN_MPI else of_mpich
    beside = [str(prefix / "bin") for prefix in list(library.path.parents)[1:4]]
    for folder in [*beside, None]:
        for suffix in [*suffixes, ""]:
            if path := shutil.which(f"mpiexec{suffix}", path=folder):
                return Launcher(path, library)
    raise ClusterError(
        f"found {library} at {library.path}, but no mpiexec for it: put its launcher on PATH, "
        "or name it in COLLAB_MPIEXEC"
    )
