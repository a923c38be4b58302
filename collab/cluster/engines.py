"""One generation of engines: starting them, checking who they are, and noticing their death."""

import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

import psutil

from collab.cluster import services
from collab.cluster.launcher import Launcher, find_launcher
from collab.cluster.processes import Processes
from collab.communication import places
from collab.costs.units import name_ranks
from collab.errors import ClusterError

T = TypeVar("T")
_START_SECONDS = 120


class Engines:
    ranks: list[dict[str, Any]]

    def __init__(self, n: int, device: str) -> None:
        self._launcher: Launcher = find_launcher()
        self._deadline = time.monotonic() + _START_SECONDS + n
        self._death: str | None = None
        self._processes = Processes(self._launcher, n, device)
        try:
            # Only now, so that loading ipyparallel here overlaps with the engines' start.
            from collab.cluster.client import Client

            self.client = Client(self._await("the controller", self._processes.connection))
            self._await(f"{n} engines", lambda: len(self.client.ids) >= n)
            ids = self.client.ids
            replies = self.client[ids].apply_async(services.introduce)
            self._await("the engines' replies", replies.ready)
            found = replies.get()
            self._verify(found, n)
            self.client.rank_of = {i: who["rank"] for i, who in zip(ids, found, strict=True)}
            self.ranks = sorted(found, key=lambda who: who["rank"])
            self._engine_processes = [psutil.Process(who["pid"]) for who in self.ranks]
        except BaseException:
            self.stop()
            raise

    def _await(self, what: str, probe: Callable[[], T | None]) -> T:
        while not (found := probe()):
            if ending := self._processes.ending():
                raise self._failure(ending)
            if time.monotonic() > self._deadline:
                raise self._failure(f"Timed out waiting for {what}.\n{self._processes.output()}")
            time.sleep(0.01)
        return found

    def _verify(self, found: list[dict[str, Any]], n: int) -> None:
        seen = sorted((who["rank"], who["size"]) for who in found)
        if seen != [(rank, n) for rank in range(n)]:
            claims = ", ".join(f"{rank} of {size}" for rank, size in seen)
            raise self._failure(
                f"The engines should be ranks 0 to {n - 1} of {n}, but they are {claims}: "
                "the launcher does not belong to the library."
            )

    def _failure(self, what: str) -> ClusterError:
        library = self._launcher.library
        return ClusterError(
            f"the cluster did not start. {what.strip()}\n\n"
            f"The launcher is {self._launcher.path}, and the library {library} ({library.path}). "
            "COLLAB_MPIEXEC chooses another launcher, and `collab doctor` checks the set-up."
        )

    def death(self) -> str | None:
        """Why the engines are gone, if they are. One death ends them all, as MPI cannot go on."""
        if self._death is None:
            dead = [rank for rank, each in enumerate(self._engine_processes) if not _alive(each)]
            ending = self._processes.ending()
            if dead or ending:
                self._death = self._explain_death(dead)
                self.stop()
        return self._death

    def _explain_death(self, dead: list[int]) -> str:
        who = name_ranks(dead) if 0 < len(dead) < len(self.ranks) else "an engine"
        last_words = _without_library_frames(self._processes.ending() or self._processes.output())
        return (
            f"{who} died: it crashed, exited or was killed, as happens when memory runs out. "
            f"MPI cannot go on without it.\n\n{last_words}"
        ).strip()

    def stop(self) -> None:
        self._processes.stop()
        if hasattr(self, "client"):
            self.client.close(linger=0)


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _without_library_frames(output: str) -> str:
    """A crash prints the whole Python stack, of which only the user's part helps."""

    def helps(line: str) -> bool:
        if frame := re.match(r'  File "(.*)", line', line):
            return places.is_users(frame[1])
        return bool(line.strip()) and not line.startswith("Extension modules:")

    return "\n".join(filter(helps, output.splitlines()))
