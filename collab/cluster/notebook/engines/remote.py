"""The engines of an `ipcluster`: one that the notebook starts, or one that it only connects to."""

import contextlib
import time
import warnings
from typing import TYPE_CHECKING

from collab.cluster import logs
from collab.cluster.job_folder import read_json
from collab.cluster.notebook.engines.base import Engines, load_client
from collab.cluster.notebook.engines.ipcluster import EngineSet, Ipcluster, OwnIpcluster
from collab.cluster.notebook.engines.registration import Registration
from collab.cluster.notebook.outputs import Status
from collab.cluster.remote import slurm
from collab.cluster.remote.nodes import is_loopback
from collab.costs.units import name_ranks
from collab.errors import ClusterError

if TYPE_CHECKING:
    from collab.cluster.ipyparallel_private import Client

_POLL_SECONDS = 0.25
# How long a controller may take to answer, and an ipcluster that is starting to write its files.
_PATIENCE = 30
_TIME_TO_APPEAR = 10
_NOT_LISTED = EngineSet()  # until ipcluster's file lists the engines


class RemoteEngines(Engines):
    """`timeout` is for the engines to register, not counting their time in a queue."""

    def __init__(self, source: Ipcluster | OwnIpcluster, timeout: float) -> None:
        self._own = source if isinstance(source, OwnIpcluster) else None
        self._ipcluster = source.ipcluster if isinstance(source, OwnIpcluster) else source
        self._timeout = timeout
        self._set = _NOT_LISTED
        self._watch: slurm.Watch | None = None
        self._registration: Registration | None = None
        self._log_start = 0
        self._status, self._next_poll = Status(), 0.0
        try:
            self._connect()
            if self._can_renew() and self._set.state().status is not None:
                self._restart_ranks()  # they have died, so nothing is lost
            self._wait_for_ranks()
            self._warn()
        except BaseException:
            self.stop()
            raise

    @property
    def origin(self) -> str:
        job = self._set.job
        return f"profile {self._ipcluster.name}" + (f", {slurm.title(job)}" if job else "")

    def _connect(self) -> None:
        ipcluster = self._ipcluster
        self._deadline = time.monotonic() + min(self._timeout, _TIME_TO_APPEAR)
        while not (self._own or ipcluster.exists()):
            if time.monotonic() > self._deadline:
                raise ClusterError(
                    f"no ipcluster is running in profile {ipcluster.name}: "
                    f"{ipcluster.command('start')} starts one, and so does "
                    "collab.start(n, profile=...)"
                )
            time.sleep(0.1)
        self._deadline = time.monotonic() + max(_PATIENCE, self._timeout if self._own else 0)
        self._await("the controller", ipcluster.connection_file.exists)
        if not read_json(ipcluster.connection_file):
            time.sleep(0.5)  # it may be half written
        self._connection = read_json(ipcluster.connection_file) or {}
        self.client = self._open_client()
        self._send_ping()
        self._read_engine_set()

    def _open_client(self) -> "Client":
        """Connect in short tries, since the controller ends if its ipcluster fails to start."""
        from zmq import ZMQError

        connect = load_client()
        ipcluster, problem = self._ipcluster, "does not answer"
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
            f"the controller named in {ipcluster.connection_file} {problem}: if it was killed, run "
            f"{ipcluster.command('stop')} and {ipcluster.command('start')}"
        )

    def _send_ping(self) -> None:
        self._ping, self._ping_sent = self.client.ping(), time.monotonic()

    def _wait_for_ranks(self) -> None:
        self._registration = registration = Registration(self.client)
        self._deadline = time.monotonic() + self._timeout
        try:
            ids = self._await("the engines", lambda: registration.all_ids(self._set.n))
            self._registration = None
            self._deadline = time.monotonic() + self._timeout
            self._set_up_ranks(ids)
        finally:
            self._status.clear()
        self._skip_log()

    def _warn(self) -> None:
        host = self._connection["interface"].partition("://")[2]
        is_private = is_loopback(host) or "/" in host  # the latter is a Unix socket
        if not (is_private or self._connection.get("curve_serverkey")):
            warnings.warn(
                f"the controller listens on {host} without encryption, so others on that network "
                "can read the cells: set c.IPController.enable_curve = True in its profile",
                stacklevel=1,
            )
        plan = self._set.folder and read_json(self._set.folder.path / "plan.json")
        if plan and plan["nodes"]["gpus_per_node"] and (why := self.ranks[0]["why_no_gpu"]):
            warnings.warn(f"the profile has GPUs, but the ranks use the CPU: {why}", stacklevel=1)

    def _read_engine_set(self) -> bool:
        """Find our engines in ipcluster's file. False once they have gone from it."""
        sets = self._ipcluster.engine_sets()
        if self._set is _NOT_LISTED and sets:
            if len(sets) > 1:
                raise ClusterError(
                    f"this ipcluster has {len(sets)} sets of engines, which are as many MPI jobs: "
                    "start all the ranks with one `ipcluster start -n N`"
                )
            self._set = sets[0]
            self._watch = slurm.Watch(self._set.job) if self._set.job else None
        return self._set is _NOT_LISTED or sets is None or self._set in sets

    def _time_to_poll(self) -> bool:
        """Whether it is time to read the files again, which may be on a slow network."""
        if time.monotonic() < self._next_poll:
            return False
        self._next_poll = time.monotonic() + _POLL_SECONDS
        return True

    def _check_start(self, what: str) -> None:
        if not self._time_to_poll():
            return
        connected = hasattr(self, "client")
        if self._own and (ending := self._own.ending()):
            raise self._failure(self._log() or ending)
        if connected and (reason := self._ending()):
            raise self._failure(f"{reason}\n{self._log()}")
        if connected and self._registration and self._ping.done():
            self.client.add_missed_engines(self._ping)
        if self._watch:
            asked = time.monotonic()
            state = self._watch.state()
            self._deadline += time.monotonic() - asked  # a busy Slurm takes long to answer
            if state.ended:
                raise self._failure(f"{state}\n{self._log()}")
            # While Slurm is silent, the job may be queued, unless it has started the ranks.
            if state.waiting or (state.unknown and not self._set.state().generation):
                self._deadline = time.monotonic() + self._timeout
            self._status.show(f"{state}. Waiting for {self._set.n} engines.")
        if time.monotonic() > self._deadline:
            raise self._failure(f"Timed out waiting for {what}. {self._missing()}\n{self._log()}")

    def _missing(self) -> str:
        if self._registration is None:
            return ""
        missing = self._registration.describe_missing(self._set, self._connection["location"])
        return f"{missing}\nPass a longer timeout= if the nodes are only slow."

    def _failure(self, what: str) -> ClusterError:
        return ClusterError(
            f"the cluster of profile {self._ipcluster.name} is not up. {what.strip()}"
        )

    def _raw_log(self) -> str:
        log = logs.read(self._set.log, self._log_start) if self._set.log else ""
        return log or (self._own.log() if self._own else "")

    def _log(self) -> str:
        return logs.for_user(self._raw_log())

    def _skip_log(self) -> None:
        """Ignore what has been logged so far, which does not explain the next failure."""
        if self._set.log:
            with contextlib.suppress(OSError):
                self._log_start = self._set.log.stat().st_size

    def _ending(self) -> str | None:
        """Why the cluster as a whole has ended, if it has."""
        listed, state = self._read_engine_set(), self._set.state()
        if state.status is not None:
            status = f" with status {state.status}" if state.status else ""
            return f"The engines' launcher has exited{status}."
        if not self._same_controller():
            return "The controller has stopped."
        if state.left or not listed:
            return "The engines' job has ended."
        if not self._ping.done():
            late = time.monotonic() - self._ping_sent > _PATIENCE
            return f"The controller has not answered for {_PATIENCE} s." if late else None
        if time.monotonic() - self._ping_sent > 1:
            self._send_ping()
        return None

    def death(self) -> str | None:
        if self._death is None:
            present = set(self.client.ids)
            lost = [rank for engine, rank in self.client.rank_of.items() if engine not in present]
            ending = self._ending() if lost or self._time_to_poll() else None
            if lost or ending:
                self._death = self._explain_death(lost, ending)
        return self._death

    def _explain_death(self, lost: list[int], ending: str | None) -> str:
        if ending is None:
            hosts = ", ".join(dict.fromkeys(self.ranks[rank]["host"] for rank in sorted(lost)))
            ending = f"The controller has lost {name_ranks(lost)} on {hosts}."
        job = self._set.job and f"{slurm.state(self._set.job)}."
        if job and self._can_renew():
            job += " It keeps its nodes for a restart."
        # Ranks that have lost the controller or their job end too, and are not to blame.
        first = None
        if self._set.state().status is not None:
            if self.client.ping().wait(_TIME_TO_APPEAR):
                first = logs.first_death(self._raw_log())
            else:
                ending = "The controller does not answer, and engines end without it."
        lines = [f"{first or 'the engines are gone'}. {ending}", job or "", self._log()]
        return "\n\n".join(filter(None, lines))

    def _can_renew(self) -> bool:
        """Whether the job still runs, and so can start the ranks again."""
        state = self._set.state()
        return state.generation > 0 and not state.left and self._same_controller()

    def _same_controller(self) -> bool:
        return read_json(self._ipcluster.connection_file) == self._connection

    def renew(self) -> bool:
        if not self._can_renew():
            if self._own or not self._same_controller():
                return False
            stop, start = map(self._ipcluster.command, ("stop", "start"))
            raise ClusterError(
                f"collab cannot start these engines again: run {stop} and {start}, and "
                "cluster.restart() connects to the new ones"
            )
        try:
            self._restart_ranks()
            self._wait_for_ranks()
        except BaseException:
            self._death = "the restart did not finish."
            raise
        return True

    def _restart_ranks(self) -> None:
        assert self._set.folder is not None
        generation, deadline = self._set.state().generation, time.monotonic() + _PATIENCE
        self.client.unregister_engines()  # or the controller would count on them for some time yet
        self._send_ping()
        self._skip_log()
        self._set.folder.ask_for_restart()
        while self._set.state().generation == generation:
            if time.monotonic() > deadline:
                self._set.folder.write_state(left=True)
                raise self._failure("Its job does not answer. Call cluster.restart() once more.")
            time.sleep(0.05)

    def _release(self) -> None:
        self._status.clear()
        if self._own:
            self._own.stop()
        super()._release()
