"""The folder through which a profile's job, its ranks and the notebook keep each other informed.

They may be on different hosts, and a rank that cannot reach the controller can still write a file.
"""

import contextlib
import json
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from collab.files import write_privately

# A rank's stages, in order: Python runs, MPI is up, and the controller knows the engine.
STARTED, JOINED, REGISTERED = "started", "joined", "registered"


class JobState(NamedTuple):
    generation: int = 0  # how often the job has started the ranks
    status: int | None = None  # the exit status of their launcher, once it has exited
    left: bool = False  # whether the job as a whole has ended


@dataclass(frozen=True)
class JobFolder:
    path: Path

    def plan(self) -> dict[str, Any]:
        return dict(json.loads((self.path / "plan.json").read_text()))

    def write_plan(self, **plan: Any) -> None:
        self._write("plan.json", plan)

    def state(self) -> JobState:
        return JobState(**read_json(self.path / "state.json") or {})

    def write_state(self, **changes: Any) -> None:
        with contextlib.suppress(FileNotFoundError):  # ipcluster has removed the folder
            self._write("state.json", self.state()._asdict() | changes)

    def ask_for_restart(self) -> None:
        self._write("restart", {})

    def restart_is_asked(self) -> bool:
        return "restart" in self._names()

    def clear(self) -> None:
        """Remove the ranks' reports and the request for a restart."""
        for name in self._names():
            if name == "restart" or name.startswith("rank-"):
                (self.path / name).unlink(missing_ok=True)

    def report(self, rank: int, stage: str) -> None:
        with contextlib.suppress(OSError):
            self._write(f"rank-{rank}", {"host": socket.gethostname(), "stage": stage})

    def reports(self) -> dict[int, dict[str, Any]]:
        names = [name for name in self._names() if name.startswith("rank-")]
        found = {int(name.removeprefix("rank-")): read_json(self.path / name) for name in names}
        return {rank: report for rank, report in found.items() if report}

    def _write(self, name: str, content: dict[str, Any]) -> None:
        write_privately(self.path / name, json.dumps(content).encode())

    def _names(self) -> list[str]:
        # NFS remembers that a name was missing, but checks a listing with the server.
        try:
            return [path.name for path in self.path.iterdir()]
        except FileNotFoundError:
            return []


def read_json(path: Path) -> dict[str, Any] | None:
    """None while the file is missing or half written."""
    try:
        content = json.loads(path.read_text())
    except (OSError, ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) else None
