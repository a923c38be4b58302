"""The processes of a cluster on this host, held by a supervisor."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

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


class Processes:
    def __init__(self, launcher: Launcher, n: int, device: str) -> None:
        self.folder = Path(tempfile.gettempdir()) / f"collab-{secrets.token_hex(6)}"
        self._ending: dict[str, Any] | None = None
        self._owner = os.getpid()
        # -P, since a learner's random.py in the working folder must not break the start.
        python = (sys.executable, "-P")
        profile = f"--profile-dir={self.folder}"
        commands = {
            "controller": [
                *python,
                *_main_of("ipyparallel.controller.app"),
                profile,
                *_CONTROLLER_FLAGS,
            ],
            "engines": launcher.command(
                n, *python, *_main_of("collab.cluster.engine"), str(self.folder)
            ),
        }
        environment = launcher.environment(n, device)
        environment["IPYTHONDIR"] = str(self.folder)
        if launcher.library.vendor == OPEN_MPI:
            environment["OMPI_MCA_orte_tmpdir_base"] = str(self.folder)
            environment["PRTE_MCA_prte_tmpdir_base"] = str(self.folder)
        source = Path(__file__).parents[2]
        if not source.name.endswith("-packages"):
            paths = [str(source), environment.get("PYTHONPATH")]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

        self._supervisor = subprocess.Popen(
            [*python, str(Path(__file__).with_name("supervisor.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            text=True,
            start_new_session=True,  # Jupyter signals a kernel's whole process group
        )
        plan = {"folder": str(self.folder), "commands": commands, "owner": self._owner}
        print(json.dumps(plan), file=self._supervisor.stdin, flush=True)

    def connection(self) -> dict[str, Any] | None:
        return read_connection(self.folder, "client")

    def output(self) -> str:
        with contextlib.suppress(OSError):
            return (self.folder / "engines.log").read_text(errors="replace")[-6000:]
        return ""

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


def read_connection(folder: Path, role: str) -> dict[str, Any] | None:
    """The controller's addresses and key, once it has written them."""
    try:
        return dict(json.loads((folder / "security" / f"ipcontroller-{role}.json").read_text()))
    except (OSError, ValueError):
        return None


def _main_of(module: str) -> tuple[str, str]:
    """Collecting garbage during the imports would only slow the start."""
    return (
        "-c",
        f"import gc; gc.disable(); import {module} as m; gc.freeze(); gc.enable(); m.main()",
    )
