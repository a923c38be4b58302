"""The functions that the notebook calls on an engine, and `post`, which sends a value back."""

import os
import socket
import sys
from itertools import count
from typing import Any

from IPython.core.getipython import get_ipython

from collab import __version__
from collab.cluster import shipping
from collab.cluster.processes import RANK_AND_SIZE_VARIABLES
from collab.communication import Communicator, entry, environment, world
from collab.communication.device import hardware

_posts = count()


def versions() -> str:
    """What the notebook and the engines must have in common."""
    return f"collab {__version__} on Python {sys.version_info.major}.{sys.version_info.minor}"


def identify() -> dict[str, Any]:
    """This engine's rank and size, if it has any, found without waiting for the other ranks."""
    rank = size = None
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized():
        rank, size = mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size
    elif pairs := [p for p in RANK_AND_SIZE_VARIABLES.items() if set(p) <= os.environ.keys()]:
        rank, size = (int(os.environ[name]) for name in pairs[0])
    return {"rank": rank, "size": size, "host": socket.gethostname(), "versions": versions()}


def introduce() -> dict[str, Any]:
    """Install the hook, and say who and where this engine is."""
    from collab.cluster.engine.hook import Hook

    comm, shell = world(), get_ipython()
    assert shell is not None
    if not hasattr(shell, "collab_hook"):
        shell.collab_hook = Hook(shell.kernel)  # type: ignore[attr-defined]
    return environment.of_rank(comm.device) | {
        "rank": comm.rank,
        "size": comm.size,
        "pid": os.getpid(),
        "device_name": comm.device,
        "why_no_gpu": None if os.environ.get("COLLAB_DEVICE") == "cpu" else hardware.why_no_gpu(),
    }


def call(data: bytes, cells: dict[str, list[str]], paths: list[str]) -> Any:
    """Run the function that `Cluster.run` has packed."""
    sys.path += [path for path in paths if path not in sys.path]  # the notebook's own modules
    function, args, kwargs = shipping.unpack(data, cells)
    result = function(world(), *args, **kwargs)
    try:
        return shipping.pack(result, to_notebook=True)
    except Exception as error:
        raise TypeError(
            f"this {type(result).__name__} cannot be sent to the notebook: {error}"
        ) from None


def rebuild() -> None:
    """Give every communicator new transports, after a failure in the middle of a transfer."""
    from collab.communication.mpi_world import mpi_world

    mpi_world().rebuild()


def assign(comm: Communicator, names: dict[str, Any]) -> None:
    shipping.namespace().update(names)


def fetch(comm: Communicator, name: str) -> Any:
    return shipping.look_up(name)


def require_defined(comm: Communicator, name: str) -> None:
    shipping.look_up(name)


def read_log(comm: Communicator) -> tuple[list[tuple[Any, ...]], int]:
    """The logged calls, those of `collab.from_torch` included, and how many were dropped."""
    logs = [each.log for each in (comm, *entry._of_torch_group.values())]
    return [tuple(e) for log in logs for e in log.events], sum(log.dropped for log in logs)


def post(item: Any) -> None:
    """Hand `item` to the cluster's listeners in the notebook, while the cell is still running."""
    shell: Any = get_ipython()
    if hasattr(shell, "data_pub"):
        shell.data_pub.publish_data({f"collab-{next(_posts):012}": shipping.pack(item, True)})
