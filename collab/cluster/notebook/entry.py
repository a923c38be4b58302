"""The ways to get a cluster: `start` and `connect`. One runs at a time."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from collab.arguments import require_count
from collab.cluster.notebook import hints
from collab.cluster.notebook.cluster import Cluster, current
from collab.cluster.notebook.engines.base import Engines
from collab.cluster.notebook.engines.ipcluster import Ipcluster, OwnIpcluster, cluster_ids
from collab.cluster.notebook.engines.local import LocalEngines
from collab.cluster.notebook.engines.remote import RemoteEngines
from collab.cluster.remote import profiles
from collab.communication.device import cgroups, hardware
from collab.costs.units import format_bytes
from collab.errors import ClusterError

_TIMEOUT = 120.0
_BYTES_PER_RANK = 53_000_000  # before it loads torch
Profile = str | os.PathLike[str]


def start(
    n: int | None = None,
    device: str = "auto",
    replace: bool = False,
    *,
    profile: Profile | None = None,
    timeout: float = _TIMEOUT,
) -> Cluster:
    """Start `n` MPI engines, and make `%%px` run cells on them.

    `device` is `auto`, `cpu` or `cuda`. By default `n` is the number of GPUs if there are
    several, and else 4. Calling this again gives the same cluster if it matches; a different one
    needs `replace=True`.

    The engines run on this host, or where the IPython profile named by `profile` or by
    COLLAB_PROFILE says. With COLLAB_PROFILE, an `ipcluster` that is running in that profile is
    used as it is. `timeout` is the seconds that engines may take to start, outside any queue.
    """
    _refuse_on_a_rank()
    hardware.check_name(device)
    _check_timeout(timeout)
    if n is not None:
        n = require_count("n", n)
    if chosen := os.environ.get("COLLAB_PROFILE") if profile is None else profile:
        folder = profiles.find(chosen)
        if profile is None and (ipcluster := Ipcluster(folder)).exists():
            cluster = connect(folder, "", replace=replace, timeout=timeout)
            _report_differences(cluster, ipcluster.name, n, device)
            return cluster

        def make() -> Engines:
            return RemoteEngines(OwnIpcluster(folder, n, device), timeout)

        return _reuse_or_replace(make, folder, n, device, replace)
    n, device = choose_ranks(n, device)
    return _reuse_or_replace(partial(LocalEngines, n, device, timeout), None, n, device, replace)


def choose_ranks(n: int | None, device: str) -> tuple[int, str]:
    """How many ranks to start on this host, and on what."""
    device = hardware.resolve(device)
    if n is None:
        gpus = hardware.gpu_count() if device == "cuda" else 0
        n = gpus if gpus > 1 else 4
    _check_memory(n)
    return n, device


def connect(
    profile: Profile | None = None,
    cluster_id: str | None = None,
    *,
    replace: bool = False,
    timeout: float = _TIMEOUT,
) -> Cluster:
    """Use the MPI engines of a running `ipcluster`. Stopping the result leaves them running.

    `profile` is a name or a folder: by default COLLAB_PROFILE, or else IPython's `default`.
    `cluster_id` is needed only to choose among several. `replace=True` stops a cluster that
    this notebook has started.
    """
    _refuse_on_a_rank()
    _check_timeout(timeout)
    folder = profiles.find(profile or os.environ.get("COLLAB_PROFILE") or "default")
    if cluster_id is None:
        found = [] if Ipcluster(folder).exists() else cluster_ids(folder)
        if len(found) > 1:
            raise ClusterError(f"several clusters run in {folder}: pass a cluster_id from {found}")
        cluster_id = found[0] if found else ""
    if not isinstance(cluster_id, str) or os.sep in cluster_id:
        raise ValueError(f"cluster_id must be what ipcluster was given, not {cluster_id!r}")
    ipcluster = Ipcluster(folder, cluster_id)
    make = partial(RemoteEngines, ipcluster, timeout)
    return _reuse_or_replace(make, ipcluster, None, "auto", replace)


def _report_differences(cluster: Cluster, profile: str, n: int | None, device: str) -> None:
    """A running ipcluster is used as it is, so say where it differs from what was asked for."""
    if device not in ("auto", cluster.device):
        raise ClusterError(
            f"device={device!r} was asked for, but the ipcluster of COLLAB_PROFILE runs on "
            f"{cluster.device}: start it with COLLAB_DEVICE={device}"
        )
    if n not in (None, cluster.size):
        print(f"Using the {cluster.size} ranks that run in profile {profile}, instead of {n}.")


def _reuse_or_replace(
    make: Callable[[], Engines],
    source: Path | Ipcluster | None,
    n: int | None,
    device: str,
    replace: bool,
) -> Cluster:
    """The running cluster if it is the one asked for, and else a new one in its place."""
    if (running := current()) is None:
        return Cluster(make, source)
    matches = running._source == source and n in (None, running.size)
    matches &= device in ("auto", running.device)
    ready = running._engines.is_ready()
    if matches and ready:
        running._register_magics()
        return running
    if matches and source is not None:
        running.restart()  # which keeps the nodes, if it can
        return running
    if ready and not (replace or isinstance(running._source, Ipcluster)):
        raise ClusterError(
            f"a cluster of {running.size} ranks on {running.device} is running already: pass "
            "replace=True to stop it, losing its variables, and go on with the new one"
        )
    # Connect before stopping, so that a failure to connect costs nothing.
    engines = make() if isinstance(source, Ipcluster) else None
    running.stop()
    return Cluster(make, source, engines)


def _refuse_on_a_rank() -> None:
    if hints.on_engine():
        raise ClusterError("this is a rank already: start or connect in a cell without %%px")


def _check_memory(n: int) -> None:
    """Refuse more ranks than fit. Those that run here now count, as they are kept or stopped."""
    running = current()
    fit = running.size if running and running._source is None else 0
    fit += (free := cgroups.free_on_host()) // _BYTES_PER_RANK
    if n > fit:
        raise ClusterError(
            f"{n} ranks need at least {format_bytes(n * _BYTES_PER_RANK)} of memory, and "
            f"{format_bytes(free)} is free: at most {fit} fit, and far fewer once they load torch. "
            "collab.costs gives a collective's cost for any number of ranks without starting them."
        )


def _check_timeout(timeout: float) -> None:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
        raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}")
