"""One generation of engines: starting them, checking who they are, and noticing their death."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import psutil

from collab.cluster import services
from collab.cluster.interrupts import load_client
from collab.cluster.launcher import Launcher, find_launcher
from collab.cluster.processes import Processes
from collab.communication import places
from collab.costs.units import name_ranks
from collab.errors import ClusterError

if TYPE_CHECKING:
    from collab.cluster.client import Client

T = TypeVar("T")
# The list that ends a Python crash report, and the C stack that UCX prints.
_NOISE = re.compile(r"Extension modules:|==== backtrace|={20,}$| ?\d+ +(0x\w+ |/\S+\()")


class Engines(ABC):
    client: "Client"
    ranks: list[dict[str, Any]]
    _death: str | None = None

    @property
    def origin(self) -> str:
        """Where the engines come from, if not from this host."""
        return ""

    @abstractmethod
    def death(self) -> str | None:
        """Why the engines are gone, if they are. One death ends them all, as MPI cannot go on."""

    def renew(self) -> bool:
        """Replace the engines and keep their nodes. False if it takes a new cluster."""
        return False

    def stop(self) -> None:
        if hasattr(self, "client"):
            self.client.close(linger=0)

    @abstractmethod
    def _check_start(self, what: str) -> None:
        """Raise if it is no use waiting for `what` any longer."""

    @abstractmethod
    def _verify(self, found: list[dict[str, Any]]) -> None:
        """Raise unless these engines are all the ranks of one job."""

    def _await(self, what: str, probe: Callable[[], T | None]) -> T:
        while not (found := probe()):
            self._check_start(what)
            time.sleep(0.01)
        return found

    def _enrol(self, ids: list[int]) -> None:
        replies = self.client[ids].apply_async(services.introduce)
        self._await("the engines' replies", replies.ready)
        found = replies.get(return_exceptions=True)
        if errors := [each for each in found if isinstance(each, Exception)]:
            raise ClusterError(f"the engines cannot be used as ranks: {errors[0]}")
        self._verify(found)
        on_cpu = [who for who in found if who["device"] == "cpu"]
        if 0 < len(on_cpu) < len(found):
            raise ClusterError(
                f"some ranks have a GPU, but not {name_ranks(who['rank'] for who in on_cpu)}: "
                f"on {on_cpu[0]['host']}, {on_cpu[0]['why_no_gpu'] or 'COLLAB_DEVICE is cpu'}"
            )
        self.client.rank_of = {i: who["rank"] for i, who in zip(ids, found, strict=True)}
        self.ranks = sorted(found, key=lambda who: who["rank"])


class LocalEngines(Engines):
    """On this host, listening on loopback only."""

    def __init__(self, n: int, device: str, timeout: float) -> None:
        self._launcher: Launcher = find_launcher()
        self._deadline = time.monotonic() + timeout + n
        self._processes = Processes(self._launcher, n, device)
        try:
            # Only now, so that loading ipyparallel here overlaps with the engines' start.
            connect = load_client()
            connection = self._await("the controller", self._processes.connection)
            try:
                self.client = connect(connection)
            except TimeoutError:
                ending = self._processes.ending()
                raise self._failure(ending or "The controller does not answer.") from None
            self._await(f"{n} engines", lambda: len(self.client.ids) >= n)
            self._enrol(self.client.ids)
            self._engine_processes = [psutil.Process(who["pid"]) for who in self.ranks]
        except BaseException:
            self.stop()
            raise

    def _check_start(self, what: str) -> None:
        if ending := self._processes.ending():
            raise self._failure(ending)
        if time.monotonic() > self._deadline:
            raise self._failure(f"Timed out waiting for {what}.\n{self._processes.output()}")

    def _verify(self, found: list[dict[str, Any]]) -> None:
        n, seen = len(found), sorted((who["rank"], who["size"]) for who in found)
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
        if self._death is None:
            dead = [rank for rank, each in enumerate(self._engine_processes) if not _alive(each)]
            ending = self._processes.ending()
            if dead or ending:
                self._death = self._explain_death(dead)
                self.stop()
        return self._death

    def _explain_death(self, dead: list[int]) -> str:
        who = name_ranks(dead) if 0 < len(dead) < len(self.ranks) else "an engine"
        last_words = without_library_frames(self._processes.ending() or self._processes.output())
        return (
            f"{who} died: it crashed, exited or was killed, as happens when memory runs out. "
            f"MPI cannot go on without it.\n\n{last_words}"
        ).strip()

    def stop(self) -> None:
        self._processes.stop()
        super().stop()


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def without_library_frames(output: str) -> str:
    """A crash prints the whole Python stack, of which only the user's part helps."""

    def helps(line: str) -> bool:
        if frame := re.match(r'  File "(.*)", line', line):
            return places.is_users(frame[1])
        return bool(line.strip()) and not _NOISE.match(line)

    return "\n".join(filter(helps, output.splitlines()))
