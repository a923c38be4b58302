"""Writing an IPython profile for `ipcluster`, and finding one."""

import os
import re
import textwrap
from dataclasses import fields
from pathlib import Path

from IPython.core.profiledir import ProfileDir
from IPython.paths import get_ipython_dir

from collab.cluster.remote.nodes import VERSION, Nodes
from collab.errors import ClusterError
from collab.files import write_privately

_NAME = re.compile(r"\w[\w.-]*")
_ENGINES = {"mpi": "MpiEngines", "slurm": "SlurmEngines"}

_IPCLUSTER = """\
# Written by `collab profile`, and yours to edit. To use it:
#
#     ipcluster start --profile {name} -n {n}
#     collab.connect(profile={name!r})
#
# or, for a cluster that ends with the notebook, collab.start({n}, profile={name!r}).
# Every node must see this folder and the Python environment under the same paths.

c = get_config()  # noqa: F821

c.Cluster.controller_launcher_class = 'collab.cluster.plugins.Controller'
c.Cluster.engine_launcher_class = 'collab.cluster.plugins.{engines}'
c.Cluster.delay = 0

# The number of ranks when -n is left out.
c.Cluster.n = {n}

# The version of the settings below.
c.CollabNodes.version = {version}
"""

_IPCONTROLLER = """\
# Written by `collab profile`, and yours to edit. The address comes from ipcluster_config.py.

import secrets

c = get_config()  # noqa: F821

# Encrypt all traffic with CurveZMQ. ipyparallel would then stop signing requests, so give it a key.
c.IPController.enable_curve = True
c.Session.key = secrets.token_hex(32).encode()

# Keep no copies of results, and use few processes: this often runs on a login node.
c.IPController.db_class = 'NoDB'
c.IPController.use_threads = True
c.IPController.log_level = 'WARN'

# Milliseconds between heartbeats, and how many an engine may miss before it counts as dead.
c.HeartMonitor.period = 500
c.HeartMonitor.max_heartmonitor_misses = 40
"""


def write(name: str, nodes: Nodes, force: bool = False) -> Path:
    """Make the profile, or add to it, and return its folder."""
    if not _NAME.fullmatch(name):
        raise ValueError(f"a profile's name has letters, digits, '_', '.' and '-', not {name!r}")
    folder = Path(get_ipython_dir()) / f"profile_{name}"
    texts = {
        folder / "ipcontroller_config.py": _IPCONTROLLER,
        folder / "ipcluster_config.py": _ipcluster_config(name, nodes),
    }
    changed = [
        path for path in texts if path.exists() and path.read_bytes() != texts[path].encode()
    ]
    if changed and not force:
        raise FileExistsError(
            f"{changed[-1]} exists and differs: edit it, or pass --force to replace it"
        )
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    ProfileDir.create_profile_dir(str(folder))
    (folder / "security").chmod(0o700)
    for path in changed:
        backups = (path.with_name(f"{path.name}.{number}.bak") for number in range(1, 1 << 20))
        write_privately(next(each for each in backups if not each.exists()), path.read_bytes())
    for path, text in texts.items():
        write_privately(path, text.encode())
    return folder


def _ipcluster_config(name: str, nodes: Nodes) -> str:
    engines, n = _ENGINES[nodes.launcher], nodes.usual_size()
    parts = [_IPCLUSTER.format(name=name, n=n, engines=engines, version=VERSION)]
    for setting in fields(nodes)[1:]:
        if setting.metadata["only"] in (None, nodes.launcher):
            about = textwrap.indent(textwrap.fill(setting.metadata["about"], 98), "# ")
            value = getattr(nodes, setting.name)
            parts.append(f"{about}\nc.CollabNodes.{setting.name} = {value!r}\n")
    return "\n".join(parts)


def find(profile: str | os.PathLike[str]) -> Path:
    """The folder of a profile, given by name as to `ipcluster`, or as a path."""
    if not isinstance(profile, str | os.PathLike):
        raise TypeError(f"profile must be a name or a folder, not {profile!r}")
    home = Path(get_ipython_dir())
    if isinstance(profile, str) and os.sep not in profile:
        candidates = [place / f"profile_{profile}" for place in (Path.cwd(), home)]
    else:
        candidates = [Path(profile).expanduser().absolute()]
    for folder in candidates:
        if folder.is_dir():
            return folder
    known = ", ".join(sorted(path.name.removeprefix("profile_") for path in home.glob("profile_*")))
    raise ClusterError(
        f"there is no profile {os.fspath(profile)!r}: `collab profile NAME` writes one. "
        f"{home} has {known or 'none'}"
    )
