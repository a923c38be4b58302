"""What the notebook asks of an engine. All of this runs on the ranks."""

import os
import sys
from itertools import count
from typing import Any

from IPython.core.getipython import get_ipython

from collab.cluster import shipping
from collab.communication import Communicator, environment, world

_posts = count()


def introduce() -> dict[str, Any]:
    """Install the hook, and say who and where this engine is."""
    from collab.cluster.hook import Hook

    comm, shell = world(), get_ipython()
    assert shell is not None
    if not hasattr(shell, "collab_hook"):
        shell.collab_hook = Hook(shell.kernel)  # type: ignore[attr-defined]
    return environment.of_rank(comm.device) | {
        "rank": comm.rank,
        "size": comm.size,
        "pid": os.getpid(),
    }


def call(data: bytes, cells: dict[str, list[str]], paths: list[str]) -> Any:
    sys.path += [path for path in paths if path not in sys.path]  # the notebook's own modules
    function, args, kwargs = shipping.unpack(data, cells)
    result = function(world(), *args, **kwargs)
    try:
        return shipping.pack(result, homeward=True)
    except Exception as error:
        raise TypeError(
            f"this {type(result).__name__} cannot be sent to the notebook: {error}"
        ) from None


def rebuild() -> None:
    from collab.communication.job import job

    job().rebuild()


def assign(comm: Communicator, names: dict[str, Any]) -> None:
    shipping.namespace().update(names)


def fetch(comm: Communicator, name: str) -> Any:
    return shipping.look_up(name)


def require(comm: Communicator, name: str) -> None:
    shipping.look_up(name)


def read_log(comm: Communicator) -> tuple[list[tuple[Any, ...]], int]:
    return [tuple(event) for event in comm.log.events], comm.log.dropped


def post(item: Any) -> None:
    """Hand `item` to the cluster's listeners in the notebook, while the cell is still running."""
    shell: Any = get_ipython()
    if hasattr(shell, "data_pub"):
        shell.data_pub.publish_data({f"collab-{next(_posts):012}": shipping.pack(item, True)})
