"""The network ports of emulated nodes, which ranks book in a file that they all open.

Two groups that cross between nodes at the same time never meet in a call, so only a record outside
both can tell the second that the port is taken.
"""

import fcntl
import json
import os
import secrets
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path


class NodePorts:
    """One rank's access to the bookings of all ranks of `job` on this computer."""

    def __init__(self, job: str) -> None:
        self.path = Path(tempfile.gettempdir(), f"collab-ports-{job}-{socket.gethostname()}")
        self._owner, self._has_booked = secrets.token_hex(4), False

    def book(self, seconds: Mapping[str, float], now: float) -> float:
        """Take each port for so long, as soon as it is free. Returns when the last is through."""
        self._has_booked = True
        with self._bookings() as everyones:
            own = everyones.setdefault(self._owner, {})
            for port, held in seconds.items():
                own[port] = max(now, *(each.get(port, now) for each in everyones.values())) + held
        return max(own[port] for port in seconds)

    def leave(self) -> None:
        """Withdraw this rank's bookings, so that an interrupted call holds nobody up later."""
        if self._has_booked:
            with self._bookings() as everyones:
                everyones.pop(self._owner, None)

    @contextmanager
    def _bookings(self) -> Iterator[dict[str, dict[str, float]]]:
        """By owner and port, when the latest ends. The last owner to leave removes the file."""
        while True:
            with os.fdopen(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                if not os.fstat(file.fileno()).st_nlink:  # removed while this rank waited for it
                    continue
                before = file.read()
                yield (everyones := json.loads(before or b"{}"))
                if everyones:  # padded, since a file that is cut short may be sent to the disk
                    os.pwrite(file.fileno(), json.dumps(everyones).encode().ljust(len(before)), 0)
                else:
                    self.path.unlink()
                return
