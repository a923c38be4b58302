"""See and change how distributed training communicates, from a notebook, on real ranks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from collab.errors import (
    ClusterError,
    CollectiveError,
    CollectiveTimeout,
    DeadlockError,
    MismatchError,
    PeerError,
    RankError,
)

if TYPE_CHECKING:
    from collab.cluster import Cluster, connect, start
    from collab.communication import Communicator, from_torch, init_torch, world
    from collab.results import Result, load, read_log

__version__ = "0.1.0"
__all__ = [
    "Cluster",
    "ClusterError",
    "CollectiveError",
    "CollectiveTimeout",
    "Communicator",
    "DeadlockError",
    "MismatchError",
    "PeerError",
    "RankError",
    "Result",
    "connect",
    "from_torch",
    "init_torch",
    "load",
    "read_log",
    "start",
    "world",
]

# Loaded on first use, so that the notebook never loads MPI and the engines never load pandas.
_HOMES = {
    "cluster": ("Cluster", "connect", "start"),
    "communication": ("Communicator", "from_torch", "init_torch", "world"),
    "results": ("Result", "load", "read_log"),
}
_PACKAGES = ("algorithms", "compression", "costs", "exercises", "experiments", "training", *_HOMES)


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"collab.{name}")
    for package, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"collab.{package}"), name)
    raise AttributeError(f"module 'collab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_PACKAGES])
