"""Engines that the notebook starts on its own host, listening on loopback only."""

import time

import psutil

from collab.cluster import logs
from collab.cluster.job_folder import read_json
from collab.cluster.launcher import find_launcher
from collab.cluster.notebook.engines.base import Engines, load_client
from collab.cluster.notebook.engines.supervised import Supervised
from collab.cluster.processes import CONTROLLER, ENGINE
from collab.costs.units import name_ranks
from collab.errors import ClusterError

_TIME_TO_ANSWER = 1
_TIME_TO_LEARN_WHY = 5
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


class LocalEngines(Engines):
    def __init__(self, n: int, device: str, timeout: float) -> None:
        self._launcher, self._processes = find_launcher(), Supervised()
        self._deadline = time.monotonic() + timeout + n
        self._launch(n, device)
        try:
            connect = load_client()  # only now, so that it overlaps with the engines' start
            file = self._processes.folder / "security" / "ipcontroller-client.json"
            connection = self._await("the controller", lambda: read_json(file))
            try:
                self.client = connect(connection)
            except TimeoutError:
                ending = self._processes.ending()
                raise self._failure(ending or "The controller does not answer.") from None
            self._await(f"{n} engines", lambda: self._count_engines() >= n)
            self._set_up_ranks(self.client.ids)
            self._engine_processes = [psutil.Process(info["pid"]) for info in self.ranks]
        except BaseException:
            self.stop()
            raise

    def _launch(self, n: int, device: str) -> None:
        """Start a controller and, without waiting for it, `n` engines under `mpiexec`."""
        folder = self._processes.folder
        logger = logs.exit_logger(folder / "engines.log", output_too=True)
        engine = [*logger, *ENGINE, "local", str(folder)]
        commands = {
            "controller": [*CONTROLLER, f"--profile-dir={folder}", *_CONTROLLER_FLAGS],
            "engines": self._launcher.command(n, *engine),
        }
        environment = self._launcher.environment(n, device, folder) | {"IPYTHONDIR": str(folder)}
        self._processes.launch(commands, environment)

    def _count_engines(self) -> int:
        if (ping := self.client.ping()).wait(_TIME_TO_ANSWER):
            self.client.add_missed_engines(ping)
        return len(self.client.ids)

    def _check_start(self, what: str) -> None:
        if ending := self._processes.ending():
            raise self._failure(ending)
        if time.monotonic() > self._deadline:
            output = logs.excerpt(self._processes.output("engines"))
            raise self._failure(f"Timed out waiting for {what}.\n{output}")

    def _failure(self, what: str) -> ClusterError:
        library = self._launcher.library
        return ClusterError(
            f"the cluster did not start. {what.strip()}\n\n"
            f"The launcher is {self._launcher.path}, and the library {library} ({library.path}). "
            "COLLAB_MPIEXEC chooses another launcher, and `collab doctor` checks the set-up."
        )

    def death(self) -> str | None:
        if self._death is None:
            dead = [rank for rank, each in enumerate(self._engine_processes) if not is_alive(each)]
            if self._processes.ending() or dead:
                self._death = self._explain_death(dead)
                self._release()
        return self._death

    def _explain_death(self, dead: list[int]) -> str:
        """Ranks also end with the controller or the launcher. The reason comes a moment later."""
        deadline = time.monotonic() + _TIME_TO_LEARN_WHY
        while True:
            ending, log = self._processes.ending(), self._processes.output("engines")
            first = logs.first_death(log)
            if first or ending or time.monotonic() > deadline:
                break
            time.sleep(0.02)
        if ending and not first:
            return f"the ranks were ended from outside. {logs.for_user(ending)}"
        first = first or f"{name_ranks(dead)} died, and the launcher has not said how"
        return f"{first}. MPI cannot go on without it.\n\n{logs.for_user(log)}".strip()

    def _release(self) -> None:
        self._processes.stop()
        super()._release()


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
