"""An `ipcluster` as the notebook sees it: through the files in its profile."""

import os
import secrets
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from IPython.paths import get_ipython_dir

from collab.cluster import logs
from collab.cluster.job_folder import JobFolder, JobState, read_json
from collab.cluster.notebook.engines.supervised import Supervised
from collab.cluster.processes import PYTHON

# Clusters with such an id belong to the notebook that started them.
_OWNED = "collab-"
_TIME_TO_CANCEL = 60


@dataclass(frozen=True)
class EngineSet:
    """One launcher's engines. Only collab's launchers have a folder, and only Slurm's a job."""

    n: int = 0
    log: Path | None = None
    folder: JobFolder | None = None
    job: str | None = None

    def state(self) -> JobState:
        return self.folder.state() if self.folder else JobState()


@dataclass(frozen=True)
class Ipcluster:
    profile: Path
    cluster_id: str = ""

    @property
    def name(self) -> str:
        return self.profile.name.removeprefix("profile_")

    @property
    def connection_file(self) -> Path:
        infix = f"-{self.cluster_id}" if self.cluster_id else ""
        return self.profile / "security" / f"ipcontroller{infix}-client.json"

    @property
    def cluster_file(self) -> Path:
        return self.profile / "security" / f"cluster-{self.cluster_id}.json"

    def exists(self) -> bool:
        return self.connection_file.exists() or self.cluster_file.exists()

    def engine_sets(self) -> list[EngineSet] | None:
        """None if ipcluster is rewriting its file, or the cluster was started without it."""
        try:
            engines = (read_json(self.cluster_file) or {})["engines"]
            is_slurm = "slurm" in engines["class"].lower()
            return [_engine_set(each, is_slurm) for each in engines["sets"].values()]
        except (KeyError, TypeError, AttributeError, ValueError):
            return None

    def command(self, verb: str) -> str:
        """The `ipcluster start` or `ipcluster stop` command that the user would type."""
        by_name = self.profile == Path(get_ipython_dir()) / f"profile_{self.name}"
        where = ["--profile", self.name] if by_name else ["--profile-dir", str(self.profile)]
        which = ["--cluster-id", self.cluster_id] if self.cluster_id else []
        return f"`{shlex.join(['ipcluster', verb, *where, *which])}`"


def _engine_set(state: dict[str, Any], is_slurm: bool) -> EngineSet:
    log, folder = state.get("output_file"), state.get("folder")
    return EngineSet(
        int(state["n"]),
        Path(log) if log else None,
        JobFolder(Path(folder)) if folder else None,
        state.get("job_id") or None if is_slurm else None,
    )


def cluster_ids(profile: Path) -> list[str]:
    """The ids of the clusters that run in this profile, other than those of notebooks."""
    names = [path.name for path in (profile / "security").glob("ipcontroller*-client.json")]
    found = [name.removesuffix("-client.json")[len("ipcontroller-") :] for name in names]
    return sorted(each for each in found if not each.startswith(_OWNED))


class OwnIpcluster(Supervised):
    """`ipcluster start`, for as long as this process lives. Its end cancels its job."""

    def __init__(self, profile: Path, n: int | None, device: str) -> None:
        super().__init__()
        self.ipcluster = Ipcluster(profile, f"{_OWNED}{secrets.token_hex(4)}")
        command = [*PYTHON, "-m", "ipyparallel.cluster", "start", "--log-level=WARN"]
        command += [f"--profile-dir={profile}", f"--cluster-id={self.ipcluster.cluster_id}"]
        command += [f"--n={n}"] if n else []
        # A profile that collab did not write may listen anywhere, so it is encrypted as well.
        environment = {"IPP_ENABLE_CURVE": "1", **os.environ}
        if device != "auto":
            environment["COLLAB_DEVICE"] = device
        self.launch({"ipcluster": command}, environment, grace=_TIME_TO_CANCEL)

    def stop(self) -> None:
        super().stop()
        state_file = self.ipcluster.profile / "log" / f"engines{self.ipcluster.cluster_id}.json"
        state_file.unlink(missing_ok=True)

    def log(self) -> str:
        return logs.read(self.folder / "ipcluster.log")
