"""The processes that a notebook starts on this host, held by a supervisor."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from collab.cluster.jobs import read_json, read_log
from collab.cluster.launcher import OPEN_MPI, Launcher

_CONTROLLER_FLAGS = (
    "--ip=127.0.0.1",
    "--location=127.0.0.1",
    "--nodb",
    "--usethreads",
    "--log-level=WARN",
    # An engine counts as registered only after a heartbeat.
    "--ping=100",
    "--HeartMonitor.max_heartmonitor_misses=600",
)
# -P, since a learner's random.py in the working folder must not break the start.
PYTHON = (sys.executable, "-P")
_BOOT = (*PYTHON, str(Path(__file__).with_name("boot.py")))
CONTROLLER = (*_BOOT, "ipyparallel.controller.app")
_ENGINE = (*_BOOT, "collab.cluster.engine")


class Supervised:
    """Commands that end together, and with this process. Each has a log in `folder`."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.gettempdir()) / f"collab-{secrets.token_hex(6)}"
        self._ending: dict[str, Any] | None = None
        self._owner = os.getpid()

    def _launch(
        self, commands: dict[str, list[str]], environment: dict[str, str], grace: float = 0
    ) -> None:
        self._supervisor = subprocess.Popen(
            [*PYTHON, str(Path(__file__).with_name("supervisor.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment | import_path(),
            text=True,
            start_new_session=True,  # Jupyter signals a kernel's whole process group
        )
        plan = {"folder": str(self.folder), "commands": commands, "owner": self._owner}
        print(json.dumps(plan | {"grace": grace}), file=self._supervisor.stdin, flush=True)

    def ending(self) -> str | None:
        """If the processes have ended by themselves, which did so first and what it printed."""
        if self._supervisor.poll() is None:
            return None
        self.stop()
        assert self._ending is not None
        name = "MPI launcher" if self._ending["name"] == "engines" else self._ending["name"]
        output = self._ending["output"].strip()
        return f"The {name} exited with status {self._ending['status']}" + (
            f" and printed:\n{output}" if output else "."
        )

    def stop(self) -> None:
        if self._ending is not None or os.getpid() != self._owner:
            return
        with contextlib.suppress(OSError):
            print(file=self._supervisor.stdin, flush=True)
        said, _ = self._supervisor.communicate()
        try:
            self._ending = json.loads(said)
        except ValueError:
            status = self._supervisor.returncode
            self._ending = {"name": "supervisor", "status": status, "output": said}


class Processes(Supervised):
    """A controller on loopback, and `n` engines under `mpiexec`."""

    def __init__(self, launcher: Launcher, n: int, device: str) -> None:
        super().__init__()
        commands = {
            "controller": [
                *CONTROLLER,
                f"--profile-dir={self.folder}",
                *_CONTROLLER_FLAGS,
            ],
            "engines": launcher.command(n, *_ENGINE, str(self.folder)),
        }
        environment = launcher.environment(n, device)
        environment["IPYTHONDIR"] = str(self.folder)
        if launcher.library.vendor == OPEN_MPI:
            environment["OMPI_MCA_orte_tmpdir_base"] = str(self.folder)
            environment["PRTE_MCA_prte_tmpdir_base"] = str(self.folder)
        self._launch(commands, environment)

    def connection(self) -> dict[str, Any] | None:
        return read_connection(self.folder, "client")

    def output(self) -> str:
        return read_log(self.folder / "engines.log")[-6000:]


def import_path() -> dict[str, str]:
    """The variable, if one is needed, with which a new process imports this very collab."""
    source = Path(__file__).parents[2]
    if source.name.endswith("-packages"):
        return {}
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(source), os.getenv("PYTHONPATH")]))}


def read_connection(folder: Path, role: str) -> dict[str, Any] | None:
    """The controller's addresses and key, once it has written them."""
    return read_json(folder / "security" / f"ipcontroller-{role}.json")
