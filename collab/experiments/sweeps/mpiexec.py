"""The ranks of a plain MPI job, standing in for a cluster. Every rank runs the sweep itself."""

from collections.abc import Callable
from typing import Any

from collab.communication import Communicator, environment
from collab.experiments.on_ranks.together import allgather_json


class MpiexecRanks:
    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self.size, self.device = comm.size, comm.device.partition(":")[0]

    def run(self, function: Callable[..., Any], /, *args: Any) -> list[Any]:
        return [function(self._comm, *args)]

    @property
    def environment(self) -> dict[str, Any]:
        """As `Cluster.environment`. All ranks ask for it together."""
        return environment.of_ranks(
            allgather_json(self._comm, environment.of_rank(self._comm.device))
        )
