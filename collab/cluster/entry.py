"""The ways to get a cluster: `start` and `connect`. One runs at a time."""

import operator
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from collab.cluster import profiles
from collab.cluster.cluster import Cluster, current
from collab.cluster.engines import Engines, LocalEngines
from collab.cluster.ipcluster import Ipcluster, cluster_ids
from collab.cluster.remote import RemoteEngines
from collab.communication import devices
from collab.errors import ClusterError

_TIMEOUT = 120.0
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
    devices.check_name(device)
    _check_timeout(timeout)
    if n is not None:
        if isinstance(n, bool) or not hasattr(n, "__index__") or n < 1:
            raise ValueError(f"n must be a whole number of ranks from 1 up, not {n!r}")
        n = operator.index(n)
    if chosen := os.environ.get("COLLAB_PROFILE") if profile is None else profile:
        folder = profiles.find(chosen)
        if profile is None and Ipcluster(folder).exists():
            return _borrow(Ipcluster(folder), n, device, replace, timeout)
        make = partial(RemoteEngines.start, folder, n, device, timeout)
        return _take_turn(make, folder, n, device, replace)
    device = devices.resolve(device)
    if n is None:
        gpus = devices.gpu_count() if device == "cuda" else 0
        n = gpus if gpus > 1 else 4
    return _take_turn(partial(LocalEngines, n, device, timeout), None, n, device, replace)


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
    _check_timeout(timeout)
    folder = profiles.find(profile or os.environ.get("COLLAB_PROFILE") or "default")
    if cluster_id is None:
        found = [] if Ipcluster(folder).exists() else cluster_ids(folder)
        if len(found) > 1:
            raise ClusterError(f"several clusters run in {folder}: pass a cluster_id from {found}")
        cluster_id = found[0] if found else ""
    if not isinstance(cluster_id, str) or os.sep in cluster_id:
        raise ValueError(f"cluster_id must be what ipcluster was given, not {cluster_id!r}")
    files = Ipcluster(folder, cluster_id)
    return _take_turn(partial(RemoteEngines, files, timeout), files, None, "auto", replace)


def _borrow(files: Ipcluster, n: int | None, device: str, replace: bool, timeout: float) -> Cluster:
    cluster = connect(files.profile, files.cluster_id, replace=replace, timeout=timeout)
    if device not in ("auto", cluster.device):
        raise ClusterError(
            f"device={device!r} was asked for, but the ipcluster of COLLAB_PROFILE runs on "
            f"{cluster.device}: start it with COLLAB_DEVICE={device}"
        )
    if n not in (None, cluster.size):
        print(f"Using the {cluster.size} ranks that run in profile {files.name}, instead of {n}.")
    return cluster


def _take_turn(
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
    well = running._trouble() is None
    if matches and well:
        running._activate()
        return running
    if matches and source is not None:
        running.restart()  # which keeps the nodes, if it can
        return running
    if well and not (replace or isinstance(running._source, Ipcluster)):
        raise ClusterError(
            f"a cluster of {running.size} ranks on {running.device} is running already: pass "
            "replace=True to stop it, losing its variables, and go on with the new one"
        )
    if isinstance(source, Ipcluster):
        engines = make()  # first, so that a failure to connect costs nothing
        running.stop()
        return Cluster(make, source, engines)
    running.stop()
    return Cluster(make, source)


def _check_timeout(timeout: float) -> None:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout > 0:
        raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}")
