"""What engines on this host and engines of a profile have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from collab.cluster.engine import services
from collab.cluster.notebook.interrupts import postponed_interrupts
from collab.costs.units import name_ranks
from collab.errors import ClusterError, ClusterLost

if TYPE_CHECKING:
    from collab.cluster.ipyparallel_private import Client

T = TypeVar("T")
RESTART_HINT = "cluster.restart() starts new engines; the variables on the ranks are lost."


class Engines(ABC):
    """The ranks of one MPI job, and the client that talks to them."""

    client: "Client"
    ranks: list[dict[str, Any]]  # what `services.introduce` returned on each
    why_stuck: Callable[[], str | None]  # names ranks that are still ignoring an interrupt
    stopped = False
    _death: str | None = None

    @property
    def origin(self) -> str:
        """Where the engines come from, if not from this host."""
        return ""

    @abstractmethod
    def death(self) -> str | None:
        """Why the engines are gone, if they are. One death ends them all, as MPI cannot go on."""

    def require_alive(self) -> None:
        if death := self.death():
            raise ClusterLost(f"{death}\n\n{RESTART_HINT}")

    def require_ready(self) -> None:
        """Raise unless they can take a request."""
        if self.stopped:
            raise ClusterError(
                "the cluster has been stopped, as a lesson's last cell does: collab.start() starts "
                "another, and the cells after it bring back the variables"
            )
        self.require_alive()
        if stuck := self.why_stuck():
            raise ClusterLost(stuck)

    def is_ready(self) -> bool:
        return not (self.stopped or self.death() or self.why_stuck())

    def renew(self) -> bool:
        """Replace the engines and keep their nodes. False if it takes a new cluster."""
        return False

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = True
            self._release()

    def _release(self) -> None:
        """Close the client, and end whatever this notebook has started."""
        if hasattr(self, "client"):
            self.client.close(linger=0)

    @abstractmethod
    def _check_start(self, what: str) -> None:
        """Raise if it is no use waiting for `what` any longer."""

    @abstractmethod
    def _failure(self, what: str) -> ClusterError:
        """The error for a start that has failed in this way."""

    def _await(self, what: str, probe: Callable[[], T | None]) -> T:
        while not (found := probe()):
            self._check_start(what)
            time.sleep(0.01)
        return found

    def _set_up_ranks(self, ids: list[int]) -> None:
        """Prepare these engines to run cells, and learn which rank each one is."""
        replies = self.client[ids].apply_async(services.introduce)
        self._await("the engines' replies", replies.ready)
        found = replies.get(return_exceptions=True)
        if errors := [each for each in found if isinstance(each, Exception)]:
            raise ClusterError(f"the engines cannot be used as ranks: {errors[0]}")
        n, pairs = len(found), sorted((info["rank"], info["size"]) for info in found)
        if pairs != [(rank, n) for rank in range(n)]:
            claims = ", ".join(f"{rank} of {size}" for rank, size in pairs)
            raise self._failure(
                f"The engines should be ranks 0 to {n - 1} of {n}, but they are {claims}: the "
                "launcher does not belong to the library, or is an srun without a suitable --mpi."
            )
        on_cpu = [info for info in found if info["device"] == "cpu"]
        if 0 < len(on_cpu) < len(found):
            raise ClusterError(
                f"some ranks have a GPU, but not {name_ranks(info['rank'] for info in on_cpu)}: "
                f"on {on_cpu[0]['host']}, {on_cpu[0]['why_no_gpu'] or 'COLLAB_DEVICE is cpu'}"
            )
        self.client.rank_of = {i: info["rank"] for i, info in zip(ids, found, strict=True)}
        self.ranks = sorted(found, key=lambda info: info["rank"])
        self._death, self.why_stuck = None, lambda: None


def load_client() -> "Callable[..., Client]":
    """Import ipyparallel, which takes long, and return a function that connects to a controller."""
    with postponed_interrupts():  # Python drops one that lands in a finaliser during the import
        from collab.cluster.ipyparallel_private import Client
    return partial(Client, rebuild=services.rebuild)
