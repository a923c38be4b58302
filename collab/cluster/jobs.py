"""The folder through which a profile's job, its ranks and the notebook keep each other informed.

They may be on different hosts, and a rank that cannot reach the controller can still write a file.
"""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from collab.files import write_privately

# A rank's stages, in order. rank.py writes the first, before it can import this.
STARTED, JOINED, REGISTERED = "started", "joined", "registered"
NOT_STARTED = {"generation": 0, "status": None, "left": False}


@dataclass(frozen=True)
class JobFolder:
    path: Path

    def plan(self) -> dict[str, Any]:
        return dict(json.loads((self.path / "plan.json").read_text()))

    def write_plan(self, **plan: Any) -> None:
        write_privately(self.path / "plan.json", json.dumps(plan).encode())

    def state(self) -> dict[str, Any]:
        """`generation` counts the starts; `status` is the launcher's once it has exited; `left`
        is set when the job as a whole ends."""
        return read_json(self.path / "state.json") or dict(NOT_STARTED)

    def write_state(self, **changes: Any) -> None:
        with contextlib.suppress(FileNotFoundError):  # ipcluster has removed the folder
            write_privately(self.path / "state.json", json.dumps(self.state() | changes).encode())

    def ask_for_restart(self) -> None:
        write_privately(self.path / "restart", b"")

    def restart_is_asked(self) -> bool:
        return "restart" in self._names()

    def clear(self) -> None:
        """Forget a generation of ranks."""
        for name in self._names():
            if name == "restart" or name.startswith("rank-"):
                (self.path / name).unlink(missing_ok=True)

    def report(self, rank: int, host: str, stage: str) -> None:
        with contextlib.suppress(OSError):
            note = json.dumps({"host": host, "stage": stage})
            write_privately(self.path / f"rank-{rank}", note.encode())

    def reports(self) -> dict[int, dict[str, Any]]:
        names = [name for name in self._names() if name.startswith("rank-")]
        found = {int(name.removeprefix("rank-")): read_json(self.path / name) for name in names}
        return {rank: report for rank, report in found.items() if report}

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


def read_log(log: Path, start: int = 0) -> str:
    """From byte `start`, and at most the last megabyte."""
    try:
        with log.open("rb") as file:
            file.seek(max(start, file.seek(0, os.SEEK_END) - (1 << 20)))
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def excerpt(text: str) -> str:
    """Both ends of a long log, since the first rank to fail is the cause and the others follow."""
    lines = [line[:500] for line in text.splitlines()]
    return "\n".join(lines if len(lines) <= 70 else [*lines[:40], "...", *lines[-30:]])
