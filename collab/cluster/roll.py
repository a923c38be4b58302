"""Calling the roll of a controller's engines: are they one whole MPI job, and who is missing?"""

import sys
from typing import Any

from collab.cluster import services
from collab.cluster.jobs import JOINED, REGISTERED, STARTED
from collab.cluster.reports import per_rank
from collab.errors import ClusterError

_WITH_MPI = (
    "Write a profile with `collab profile NAME --launcher mpi` (or slurm) and start that, or "
    "start yours with `ipcluster start --engines=mpi`. Under Slurm, srun needs --mpi=pmi2 or "
    "--mpi=pmix; an mpiexec must belong to the library that mpi4py loads."
)
_STAGES = {
    STARTED: "started on {host}, but has not got through its imports and MPI's set-up",
    JOINED: "runs on {host}, but has not reached the controller at {address}",
    REGISTERED: "reached the controller from {host}, but does not answer",
}


class Roll:
    """Engines are asked one by one, since nothing collective may run before all are there."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._asked: dict[int, Any] = {}
        self._answers: dict[int, dict[str, Any]] = {}

    def complete(self, expected: int | None) -> list[int] | None:
        """The engines' ids once every rank has answered. Raises if they never can."""
        for engine in self._client.ids:
            if engine not in self._asked:
                self._asked[engine] = self._client[engine].apply_async(services.identify)
            if engine not in self._answers and self._asked[engine].ready():
                self._answers[engine] = _answer(engine, self._asked[engine])
        answers = list(self._answers.values())
        if any(who["rank"] is None for who in answers):
            raise ClusterError(f"these engines were not started under MPI. {_WITH_MPI}")
        places = [(who["rank"], who["size"]) for who in answers]
        if places and max(expected or 0, len(places)) > 1:
            refuse_strangers(places)
        return list(self._answers) if places and len(places) == places[0][1] else None

    def missing(self, expected: int | None, reports: dict[int, Any] | None, address: str) -> str:
        """`reports` are the ranks' own, if their launcher collects any."""
        here = {who["rank"] for who in self._answers.values()}
        size = max([expected or 0, *(who["size"] or 0 for who in self._answers.values())])
        unknown = "never registered" if reports is None else "never started"
        fates = {
            rank: _STAGES[report["stage"]].format(host=report["host"], address=address)
            if (report := (reports or {}).get(rank))
            else unknown
            for rank in range(size)
            if rank not in here
        }
        silent = [engine for engine in self._client.ids if engine not in self._answers]
        if silent and reports is None:
            fates = dict.fromkeys(fates, "never registered, or does not answer")
        lines = [f"{len(here)} of {size} engines answered:" if size else "No engine answered."]
        lines.append(per_rank(fates))
        if silent:
            lines.append(f"Engines {silent} have registered, and may be busy with another cell.")
        return "\n".join(filter(None, lines))


def refuse_strangers(places: list[tuple[int, int]]) -> None:
    """Raise unless these (rank, size) pairs can be of one job of several ranks."""
    sizes = {size for _, size in places}
    if sizes == {1}:
        raise ClusterError(f"each engine is rank 0 of 1, so they are not one MPI job. {_WITH_MPI}")
    if len(sizes) > 1 or len(set(places)) < len(places):
        claims = ", ".join(f"{rank} of {size}" for rank, size in sorted(places))
        raise ClusterError(
            f"the engines are ranks {claims}, so they belong to several MPI jobs: start all of "
            "them with one `ipcluster start -n N`"
        )


def _answer(engine: int, reply: Any) -> dict[str, Any]:
    try:
        who = dict(reply.get())
    except Exception as error:
        raise ClusterError(
            f"engine {engine} cannot run collab ({error}): install it, in the notebook's version, "
            "in the Python environment of the engines"
        ) from None
    ours = services.versions()
    if who["versions"] != ours:
        raise ClusterError(
            f"engine {engine} on {who['host']} has {who['versions']}, and the notebook {ours}: "
            f"functions cannot travel between them. Start ipcluster with {sys.executable}"
        )
    return who
