"""Running commands under local/supervisor.py, so that they end when the notebook does."""

import contextlib
import json
import os
import secrets
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from collab.cluster import logs
from collab.cluster.processes import PYTHON, import_path

_SUPERVISOR = Path(__file__).parents[2] / "local" / "supervisor.py"


class Supervised:
    """Commands that end together, and with this process. Each has a log in `folder`."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.gettempdir()) / f"collab-{secrets.token_hex(6)}"
        self._ending: dict[str, Any] | None = None
        self._owner = os.getpid()

    def launch(
        self, commands: dict[str, list[str]], environment: dict[str, str], grace: float = 0
    ) -> None:
        self._supervisor = subprocess.Popen(
            [*PYTHON, str(_SUPERVISOR)],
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
        output = logs.excerpt(self._ending["output"].strip())
        return f"The {name} {logs.describe_exit(self._ending['status'])}." + (
            f" It printed:\n{output}" if output else ""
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

    def output(self, name: str) -> str:
        """What one of the commands has printed."""
        if log := logs.read(self.folder / f"{name}.log"):
            return log
        ending = self._ending if self.ending() else None  # the supervisor has removed the log
        return ending["output"] if ending and ending["name"] == name else ""
