"""The ranks of a plain MPI job, standing in for a cluster. Every rank runs the sweep itself."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from collab.communication import Communicator, environment


class PlainJob:
    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self.size, self.device = comm.size, comm.device.partition(":")[0]

    def run(self, function: Callable[..., Any], /, *args: Any) -> list[Any]:
        return [function(self._comm, *args)]

    @property
    def environment(self) -> dict[str, Any]:
        """As `Cluster.environment`. All ranks ask for it together."""
        mine = json.dumps(environment.of_rank(self._comm.device)).encode()
        with self._comm.using("auto"):
            texts = self._comm.allgatherv(np.frombuffer(mine, np.uint8))
        return environment.of_ranks([json.loads(text.tobytes()) for text in texts])
