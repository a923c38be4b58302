"""The engines of an `ipcluster`: one that the notebook starts, or one that it only connects to."""

import contextlib
import ipaddress
import time
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from collab.cluster import slurm
from collab.cluster.engines import Engines, without_library_frames
from collab.cluster.interrupts import load_client
from collab.cluster.ipcluster import EngineSet, Ipcluster, OwnIpcluster
from collab.cluster.jobs import NOT_STARTED, JobFolder, excerpt, read_json, read_log
from collab.cluster.outputs import Status
from collab.cluster.roll import Roll, refuse_strangers
from collab.costs.units import name_ranks
from collab.errors import ClusterError

if TYPE_CHECKING:
    from collab.cluster.client import Client

_LOOK_SECONDS = 0.25
# How long a controller may take to answer, and an ipcluster that is starting to write its files.
_PATIENCE = 30
_TIME_TO_APPEAR = 10


class RemoteEngines(Engines):
    """`timeout` is for the engines to register, not counting their time in a queue."""

    def __init__(self, files: Ipcluster, timeout: float, own: OwnIpcluster | None = None) -> None:
        self.files, self._timeout, self._own = files, timeout, own
        self._set: EngineSet | None = None
        self._watch: slurm.Watch | None = None
        self._roll: Roll | None = None
        self._log_start = 0
        self._status, self._look_at = Status(), 0.0
        try:
            self._connect()
            if self._can_renew() and self._state()["status"] is not None:
                self._restart_ranks()  # they have died, so nothing is lost
            self._join()
            self._warn()
        except BaseException:
            self.stop()
            raise

    @classmethod
    def start(cls, profile: Path, n: int | None, device: str, timeout: float) -> "RemoteEngines":
        own = OwnIpcluster(profile, n, device)
        return cls(own.files, timeout, own)

    @property
    def origin(self) -> str:
        job = self._set and self._set.job
        return f"profile {self.files.name}" + (f", Slurm job {job}" if job else "")

    def _connect(self) -> None:
        files = self.files
        self._deadline = time.monotonic() + min(self._timeout, _TIME_TO_APPEAR)
        while not (self._own or files.exists()):
            if time.monotonic() > self._deadline:
                raise ClusterError(
                    f"no ipcluster is running in profile {files.name}: {files.command('start')} "
                    "starts one, and so does collab.start(n, profile=...)"
                )
            time.sleep(0.1)
        self._deadline = time.monotonic() + (
            max(self._timeout, _PATIENCE) if self._own else _PATIENCE
        )
        self._await("the controller", files.connection_file.exists)
        if not (connection := read_json(files.connection_file)):
            time.sleep(0.5)  # it may be half written
        self._connection = connection or read_json(files.connection_file) or {}
        self.client = self._dial()
        self._hub, self._hub_asked = self.client.ask_hub(), time.monotonic()
        self._read_engine_set()

    def _dial(self) -> "Client":
        """In several tries, since an ipcluster that fails to start takes its controller along."""
        from zmq import ZMQError

        connect = load_client()
        files, problem = self.files, "does not answer"
        give_up_at = time.monotonic() + min(self._timeout, _PATIENCE)
        while time.monotonic() < give_up_at:
            try:
                return connect(self._connection, timeout=3)
            except TimeoutError:
                self._check_start("the controller")
            except (KeyError, ValueError, TypeError, AttributeError, ZMQError) as error:
                problem = f"cannot be used ({error!r})"
                break
        raise ClusterError(
            f"the controller named in {files.connection_file} {problem}: if it was killed, run "
            f"{files.command('stop')} and {files.command('start')}"
        )

    def _join(self) -> None:
        self._roll = roll = Roll(self.client)
        self._deadline = time.monotonic() + self._timeout
        try:
            ids = self._await("the engines", lambda: roll.complete(self._expected))
            self._roll = None
            self._deadline = time.monotonic() + self._timeout
            self._enrol(ids)
        finally:
            self._status.clear()
        self._death = None
        self._skip_log()

    def _verify(self, found: list[dict[str, Any]]) -> None:
        if len(found) > 1:
            refuse_strangers([(who["rank"], who["size"]) for who in found])

    def _warn(self) -> None:
        host = self._connection["interface"].partition("://")[2]
        if not (self._connection.get("curve_serverkey") or _is_loopback(host)):
            warnings.warn(
                f"the controller listens on {host} without encryption, so others on that network "
                "can read the cells: set c.IPController.enable_curve = True in its profile",
                stacklevel=1,
            )
        plan = self._folder and read_json(self._folder.path / "plan.json")
        if plan and plan["nodes"]["gpus_per_node"] and (why := self.ranks[0]["why_no_gpu"]):
            warnings.warn(f"the profile has GPUs, but the ranks use the CPU: {why}", stacklevel=1)

    @property
    def _expected(self) -> int | None:
        return self._set.n if self._set else None

    @property
    def _folder(self) -> JobFolder | None:
        return self._set.folder if self._set else None

    def _state(self) -> dict[str, Any]:
        return self._folder.state() if self._folder else NOT_STARTED

    def _read_engine_set(self) -> bool:
        """Whether the set that we know is still there, as far as ipcluster has noticed."""
        sets = self.files.engine_sets()
        if self._set is None and sets:
            if len(sets) > 1:
                raise ClusterError(
                    f"this ipcluster has {len(sets)} sets of engines, which are as many MPI jobs: "
                    "start all the ranks with one `ipcluster start -n N`"
                )
            self._set = sets[0]
            self._watch = slurm.Watch(self._set.job) if self._set.job else None
        return self._set is None or sets is None or self._set in sets

    def _look(self) -> bool:
        """Whether it is time to read the files again, which may be on a slow network."""
        if time.monotonic() < self._look_at:
            return False
        self._look_at = time.monotonic() + _LOOK_SECONDS
        return True

    def _check_start(self, what: str) -> None:
        if not self._look():
            return
        connected = hasattr(self, "client")
        if self._own and (ending := self._own.ending()):
            raise self._failure(self._log() or ending)
        if connected and (reason := self._ending()):
            raise self._failure(f"{reason}\n{self._log()}")
        if connected and self._roll and self._hub.done():
            self.client.catch_up(self._hub)
        if self._watch and (state := self._watch.state()):
            if state.ended:
                raise self._failure(f"{state}\n{self._log()}")
            if state.waiting:
                self._deadline = time.monotonic() + self._timeout
            self._status.show(f"{state}. Waiting for {self._expected} engines.")
        if time.monotonic() > self._deadline:
            raise self._failure(f"Timed out waiting for {what}. {self._absent()}\n{self._log()}")

    def _absent(self) -> str:
        if self._roll is None:
            return ""
        reports = self._folder.reports() if self._folder else None
        missing = self._roll.missing(self._expected, reports, self._connection["location"])
        return f"{missing}\nPass a longer timeout= if the nodes are only slow."

    def _failure(self, what: str) -> ClusterError:
        return ClusterError(f"the cluster of profile {self.files.name} is not up. {what.strip()}")

    def _log(self) -> str:
        log = read_log(self._set.log, self._log_start) if self._set and self._set.log else ""
        return excerpt(without_library_frames(log or (self._own.output() if self._own else "")))

    def _skip_log(self) -> None:
        """What has been written so far does not explain the next failure."""
        if self._set and self._set.log:
            with contextlib.suppress(OSError):
                self._log_start = self._set.log.stat().st_size

    def _ending(self) -> str | None:
        """Why the cluster as a whole has ended, if it has."""
        listed, state = self._read_engine_set(), self._state()
        if state["status"] is not None:
            status = f" with status {state['status']}" if state["status"] else ""
            return f"The engines' launcher has exited{status}."
        if read_json(self.files.connection_file) != self._connection:
            return "The controller has stopped."
        if state["left"] or not listed:
            return "The engines' job has ended."
        if not self._hub.done():
            late = time.monotonic() - self._hub_asked > _PATIENCE
            return f"The controller has not answered for {_PATIENCE} s." if late else None
        if time.monotonic() - self._hub_asked > 1:
            self._hub, self._hub_asked = self.client.ask_hub(), time.monotonic()
        return None

    def death(self) -> str | None:
        if self._death is None:
            present = set(self.client.ids)
            lost = [rank for engine, rank in self.client.rank_of.items() if engine not in present]
            ending = self._ending() if lost or self._look() else None
            if lost or ending:
                self._death = self._explain_death(lost, ending)
        return self._death

    def _explain_death(self, lost: list[int], ending: str | None) -> str:
        if ending is None:
            hosts = ", ".join(dict.fromkeys(self.ranks[rank]["host"] for rank in sorted(lost)))
            ending = f"The controller has lost {name_ranks(lost)} on {hosts}."
        job = self._set and self._set.job and f"{slurm.state(self._set.job)}."
        if job and self._can_renew():
            job += " It keeps its nodes for a restart."
        lines = [
            f"the engines are gone: one died or cannot be reached, or they were stopped. {ending}",
            job or "",
            self._log(),
        ]
        return "\n\n".join(filter(None, lines))

    def _can_renew(self) -> bool:
        """Whether the job's keeper is there to start the ranks again."""
        state = self._state()
        return (
            state["generation"] > 0
            and not state["left"]
            and read_json(self.files.connection_file) == self._connection
        )

    def renew(self) -> bool:
        if not self._can_renew():
            if self._own or read_json(self.files.connection_file) != self._connection:
                return False
            raise ClusterError(
                f"collab cannot start these engines again: run {self.files.command('stop')} and "
                f"{self.files.command('start')}, and cluster.restart() connects to the new ones"
            )
        try:
            self._restart_ranks()
            self._join()
        except BaseException:
            self._death = "the restart did not finish."
            raise
        return True

    def _restart_ranks(self) -> None:
        assert self._folder is not None
        generation, deadline = self._state()["generation"], time.monotonic() + _PATIENCE
        self.client.dismiss_engines()  # or the controller would count on them for some time yet
        self._hub, self._hub_asked = self.client.ask_hub(), time.monotonic()
        self._skip_log()
        self._folder.ask_for_restart()
        while self._state()["generation"] == generation:
            if time.monotonic() > deadline:
                self._folder.write_state(left=True)
                raise self._failure("Its job does not answer. Call cluster.restart() once more.")
            time.sleep(0.05)

    def stop(self) -> None:
        self._status.clear()
        if self._own:
            self._own.stop()
        super().stop()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or "/" in host  # the latter is a Unix socket
