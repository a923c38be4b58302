"""Waiting for an ipcluster's engines: are they one whole MPI job, and which are missing?"""

import sys
from typing import Any

from collab.cluster.engine import services
from collab.cluster.job_folder import JOINED, REGISTERED, STARTED
from collab.cluster.notebook.engines.ipcluster import EngineSet
from collab.cluster.notebook.failures import per_rank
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


class Registration:
    """Asks each engine for its rank, one by one, as no collective may run until all are there."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._asked: dict[int, Any] = {}
        self._answers: dict[int, dict[str, Any]] = {}

    def all_ids(self, expected: int) -> list[int] | None:
        """The engines' ids once every rank has answered. Raises if they never can."""
        for engine in self._client.ids:
            if engine not in self._asked:
                self._asked[engine] = self._client[engine].apply_async(services.identify)
            if engine not in self._answers and self._asked[engine].ready():
                self._answers[engine] = _answer(engine, self._asked[engine])
        answers = list(self._answers.values())
        if any(info["rank"] is None for info in answers):
            raise ClusterError(f"these engines were not started under MPI. {_WITH_MPI}")
        pairs = [(info["rank"], info["size"]) for info in answers]
        if pairs and max(expected, len(pairs)) > 1:
            require_one_job(pairs)
        return list(self._answers) if pairs and len(pairs) == pairs[0][1] else None

    def describe_missing(self, engines: EngineSet, address: str) -> str:
        """How far each missing rank has come, by its report if collab's launcher started it."""
        reports = engines.folder.reports() if engines.folder else {}
        here = {info["rank"] for info in self._answers.values()}
        size = max([engines.n, *(info["size"] or 0 for info in self._answers.values())])
        silent = [engine for engine in self._client.ids if engine not in self._answers]
        unknown = "never started" if engines.folder else "never registered"
        if silent and not engines.folder:
            unknown += ", or does not answer"
        reasons = {rank: unknown for rank in range(size) if rank not in here}
        for rank in reasons.keys() & reports.keys():
            stage, host = reports[rank]["stage"], reports[rank]["host"]
            reasons[rank] = _STAGES[stage].format(host=host, address=address)
        lines = [f"{len(here)} of {size} engines answered:" if size else "No engine answered."]
        lines.append(per_rank(reasons))
        if silent:
            lines.append(f"Engines {silent} have registered, and may be busy with another cell.")
        return "\n".join(filter(None, lines))


def require_one_job(pairs: list[tuple[int, int]]) -> None:
    """Raise unless these (rank, size) pairs can be of one job of several ranks."""
    sizes = {size for _, size in pairs}
    if sizes == {1}:
        raise ClusterError(f"each engine is rank 0 of 1, so they are not one MPI job. {_WITH_MPI}")
    if len(sizes) > 1 or len(set(pairs)) < len(pairs):
        claims = ", ".join(f"{rank} of {size}" for rank, size in sorted(pairs))
        raise ClusterError(
            f"the engines are ranks {claims}, so they belong to several MPI jobs: start all of "
            "them with one `ipcluster start -n N`"
        )


def _answer(engine: int, reply: Any) -> dict[str, Any]:
    try:
        info = dict(reply.get())
    except Exception as error:
        raise ClusterError(
            f"engine {engine} cannot run collab ({error}): install it, in the notebook's version, "
            "in the Python environment of the engines"
        ) from None
    ours = services.versions()
    if info["versions"] != ours:
        raise ClusterError(
            f"engine {engine} on {info['host']} has {info['versions']}, and the notebook {ours}: "
            f"functions cannot travel between them. Start ipcluster with {sys.executable}"
        )
    return info
