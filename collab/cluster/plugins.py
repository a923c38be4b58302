"""The launchers that `ipcluster` loads for a profile from `collab profile`.

Users' profiles name these classes by their import paths, so they must not move.
"""

import os
import secrets
import shlex
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

from ipyparallel.cluster import launcher as ipp
from ipyparallel.cluster.app import IPClusterEngines
from tornado.ioloop import PeriodicCallback
from traitlets import Unicode

from collab.cluster import logs
from collab.cluster.job_folder import JobFolder
from collab.cluster.processes import CONTROLLER, PYTHON, import_path
from collab.cluster.remote import slurm
from collab.cluster.remote.nodes import Nodes
from collab.errors import ClusterError
from collab.files import write_privately


@contextmanager
def _exit_on_error(launcher: Any) -> Iterator[None]:
    """Exit with a message, where `ipcluster` would print a traceback and then wait for ever."""
    try:
        yield
    except (ValueError, OSError, RuntimeError) as error:
        cluster = launcher.parent
        launcher.state = "after"
        if not isinstance(cluster.parent, IPClusterEngines):
            raise
        if cluster.controller is not None:  # this ipcluster's own, and no use to it now
            cluster.controller.signal(signal.SIGTERM)
            cluster.controller.state = "after"
            cluster.remove_cluster_file()
        print(f"collab: {error}", file=sys.stderr)
        raise SystemExit(1) from None


class Controller(ipp.LocalControllerLauncher):
    """Listens on the profile's interface and no other, and never in the clear beyond loopback."""

    entrypoint_name = f"{__name__}.Controller"  # how `ipcluster stop` finds the class again
    controller_cmd: ClassVar = list(CONTROLLER)
    _is_exposed = False

    def start(self) -> None:
        with _exit_on_error(self):
            cluster = self.parent
            kind = getattr(cluster.engine_launcher_class, "kind", "mpi")
            nodes = Nodes.from_config(kind, self.config.CollabNodes)
            nodes.node_count(cluster.n or 1)
            if cluster.controller_ip:
                raise ValueError("the address comes from c.CollabNodes.interface, not from --ip")
            address = nodes.address()
            self.controller_args: list[str] = [
                f"--ip={address}",
                f"--location={address}",
                *self.controller_args,
            ]
            self._is_exposed = not nodes.on_loopback
            self.environment.update(import_path(), IPP_ENABLE_CURVE="1")
            (security := Path(self.profile_dir, "security")).mkdir(exist_ok=True)
            security.chmod(0o700)
            self._remove_keys()
            super().start()

    async def stop(self) -> None:
        await super().stop()
        self._remove_keys()

    def _remove_keys(self) -> None:
        """A controller that is killed leaves its connection files, and would seem to be running."""
        for path in self.connection_files.values():
            Path(path).unlink(missing_ok=True)

    async def get_connection_info(self, timeout: float | None = None) -> Any:
        with _exit_on_error(self):
            try:
                connections = await super().get_connection_info(timeout)
            except (RuntimeError, TimeoutError) as error:
                raise ClusterError(f"{error}\n{self.get_output()}") from None
            if self._is_exposed and not connections["engine"].get("curve_serverkey"):
                raise ClusterError("beyond loopback, leave c.IPController.enable_curve = True")
            return connections


class _Engines(ipp.EngineLauncher):
    """Writes the script that loads the profile's modules and runs remote/job.py."""

    kind: ClassVar[str]
    n: int
    folder = Unicode().tag(to_dict=True)
    output_file = Unicode().tag(to_dict=True)

    def _prepare(self, n: int) -> Nodes:
        self.n = n
        nodes = Nodes.from_config(self.kind, self.config.CollabNodes)
        profile, name = Path(self.profile_dir), f"collab-{secrets.token_hex(4)}"
        job = JobFolder(profile / "security" / name)
        job.path.mkdir(mode=0o700)
        self.folder, self.output_file = str(job.path), str(profile / "log" / f"{name}.log")
        write_privately(Path(self.output_file), b"")
        job.write_plan(
            n=n,
            log=self.output_file,
            nodes=asdict(nodes),
            address=nodes.address(),
            connection=self.connection_files["engine"],
            arguments=[f"--profile-dir={profile}", *self.engine_args],
        )
        write_privately(self._script, job_script(nodes, job.path).encode())
        return nodes

    @property
    def _script(self) -> Path:
        return Path(self.folder) / "job.sh"

    def find_args(self) -> list[str]:
        return ["bash", str(self._script)]

    def get_env(self) -> dict[str, str]:
        # The engines read the keys from the private file: launchers pass variables on in the clear.
        return {**super().get_env(), **import_path(), "IPP_CONNECTION_INFO": ""}

    def get_output(self, remove: bool = False) -> str:
        """The log outlives a failure, for a notebook to quote."""
        return logs.excerpt(logs.read(Path(self.output_file)))

    def _remove_files(self, with_log: bool) -> None:
        if self.folder:
            with suppress(FileNotFoundError):  # moved first, since the job may be writing there
                shutil.rmtree(Path(self.folder).rename(f"{self.folder}.old"), ignore_errors=True)
        if with_log and self.output_file:
            Path(self.output_file).unlink(missing_ok=True)

    def notify_stop(self, data: Any) -> Any:
        self._remove_files(with_log=False)
        return super().notify_stop(data)


class MpiEngines(_Engines, ipp.LocalProcessLauncher):
    """Engines under `mpiexec`, on this machine or on the profile's hosts."""

    kind, entrypoint_name = "mpi", f"{__name__}.MpiEngines"
    stop_seconds_until_kill = 20

    def start(self, n: int) -> None:
        if self.state == "before":  # or it was stopped while the controller started
            with _exit_on_error(self):
                self._prepare(n)
                ipp.LocalProcessLauncher.start(self)

    async def stop(self) -> None:
        was_running = self.running
        await ipp.LocalProcessLauncher.stop(self)
        self.state = "after"
        self._remove_files(with_log=was_running)


class SlurmEngines(_Engines):
    """Engines under `srun`, in one batch job."""

    kind, entrypoint_name = "slurm", f"{__name__}.SlurmEngines"
    job_id = Unicode().tag(to_dict=True)

    @classmethod
    def from_dict(cls, d: dict[str, Any], **options: Any) -> Any:
        self = super().from_dict(d, **options)
        if (state := slurm.state(self.job_id)).ended:
            self._remove_files(with_log=False)
            raise ipp.NotRunning(str(state))
        return self

    def start(self, n: int) -> None:
        if self.state != "before":
            return
        with _exit_on_error(self):
            try:
                arguments = slurm.sbatch_arguments(self._prepare(n), n, Path(self.output_file))
                self.job_id = slurm.submit(arguments, self._script, os.environ | self.get_env())
            except Exception:
                self._remove_files(with_log=True)
                raise
        self.notify_start(self.job_id)
        self._watch, self._shown = slurm.Watch(self.job_id), ""
        self._timer = PeriodicCallback(self.poll, 500)
        self._timer.start()
        self.poll()

    def poll(self) -> None:
        if not self.running:
            self._timer.stop()
            return
        state = self._watch.state()
        if str(state) != self._shown:
            self._shown = str(state)
            self.log.info(self._shown)
        if state.ended:
            self.notify_stop({"exit_code": state.name, "job_id": self.job_id})

    async def stop(self) -> None:
        was_running = self.running
        if was_running:
            slurm.cancel(self.job_id)
            self.log.info(f"{slurm.title(self.job_id)}: cancelled")
        self.state = "after"
        self._remove_files(with_log=was_running)

    def signal(self, sig: int) -> None:
        self.log.warning(f"Signals do not reach {slurm.title(self.job_id)}: use scancel")


def job_script(nodes: Nodes, folder: Path) -> str:
    command = [*PYTHON, "-m", "collab.cluster.remote.job", str(folder)]
    lines = ["#!/usr/bin/env bash"]
    if nodes.modules:
        lines.append("type module >/dev/null 2>&1 || source /etc/profile  # which defines it")
    lines += [f"module load {shlex.quote(module)} || exit" for module in nodes.modules]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in nodes.env.items()]
    return "\n".join([*lines, f"exec {shlex.join(command)}", ""])
