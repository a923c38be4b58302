"""From a method of `bandwidth` to a call on an array."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from collab.algorithms import ALGORITHMS, two_level_allreduce
from collab.algorithms.cases import Case
from collab.arguments import require_name
from collab.communication import Communicator
from collab.communication.symmetric import SymmetricWorkspace
from collab.compression import METHODS, ExactMean, as_reducer
from collab.compression.compressor import require_compressor
from collab.compression.registry import kind_of, reduce_in_place
from collab.costs import Link
from collab.costs.collectives import COLLECTIVES

LIBRARY = ("fp32", "library")
ONE_SHOT = "one-shot"
# Longer arrays pass in pieces. A container often has only 64 MiB of shared memory for all ranks.
_WORKSPACE_ON_HOST, _WORKSPACE_ON_GPU = 4 << 20, 64 << 20


@dataclass(frozen=True)
class TimedCall:
    """`call(comm, x)` is what is timed."""

    call: Callable[[Communicator, Any], Any]
    ours: bool  # so it cannot leave the ranks out of step, and may run without checks
    algorithm: str | None = None  # its name among the cost formulas
    reducer: Any = None
    workspace: SymmetricWorkspace | None = None

    @property
    def is_lossy(self) -> bool:
        return self.reducer is not None and type(self.reducer) is not ExactMean


def names(collective: str) -> list[str]:
    compressed = [name for name in METHODS if name not in LIBRARY and collective == "allreduce"]
    direct = [ONE_SHOT] if collective in ("allreduce", "allgather") else []
    return [*LIBRARY, *ALGORITHMS.get(collective, ()), *direct, *compressed]


def is_one_shot(spec: Any) -> bool:
    """Whether it goes through symmetric memory, and so by no transport."""
    return isinstance(spec, str) and spec == ONE_SHOT


def workspace_for(comm: Communicator, size: int) -> SymmetricWorkspace:
    most = _WORKSPACE_ON_HOST if comm.device == "cpu" else _WORKSPACE_ON_GPU
    return SymmetricWorkspace(comm, min(size, most))


def is_reducer(spec: Any) -> bool:
    """Whether `spec` leads to a reducer: a compressor, its name, or a factory `comm -> Reducer`."""
    if isinstance(spec, str):
        return spec in METHODS and spec not in LIBRARY
    return kind_of(spec) in ("compressor", "factory")


def validate(label: str, spec: Any, collective: str) -> None:
    if is_reducer(spec) and collective != "allreduce":
        raise ValueError(f"{label!r} is a way to do an allreduce, and cannot do {collective}")
    match kind_of(spec):
        case "name":
            require_name(f"{collective} method", spec, names(collective))
        case "compressor":
            require_compressor(spec)
        case "reducer":
            raise TypeError(
                f"{label!r} is a reducer, which serves one size only. Pass its compressor, or a "
                "function that makes one: `lambda comm: ...`."
            )
        case None:
            raise TypeError(
                "a method is a name, a compressor or a function (comm, x), like the communicator's "
                f"method, and {label!r} is none of these"
            )
    for other, algorithms in ALGORITHMS.items():
        if other != collective and any(spec is algorithm for algorithm in algorithms.values()):
            raise ValueError(f"{label!r} does {other}, not {collective}: pass collective={other!r}")


def name_of_algorithm(spec: Any, collective: str) -> str | None:
    for name, algorithm in ALGORITHMS.get(collective, {}).items():
        if spec is algorithm or (isinstance(spec, str) and spec == name):
            return name
    return None


def prepare(spec: Any, case: Case, link: Link | None) -> TimedCall:
    """Ours write to a result that is allocated beforehand, as in nccl-tests."""
    comm, collective = case.comm, case.collective
    if is_reducer(spec):
        reducer = as_reducer(comm, spec)
        parts = [reducer, getattr(reducer, "compressor", reducer)]
        ours = all(type(part).__module__.startswith("collab.") for part in parts)
        return TimedCall(lambda _, x: reduce_in_place(reducer, x), ours, reducer=reducer)
    name = name_of_algorithm(spec, collective)
    if name is None and not isinstance(spec, str):
        return TimedCall(spec, ours=False)
    options: dict[str, Any] = {}
    row = COLLECTIVES[collective]
    takes_out = not (row.in_place or row.is_ragged or row.from_root or row.to_root)
    if takes_out or collective == "sendrecv":
        options["out"] = comm.xp.empty(case.result_shape(), np.float32)
    if is_one_shot(spec):
        workspace = workspace_for(comm, case.size)
        direct = partial(getattr(workspace, collective), **options)
        return TimedCall(lambda _, x: direct(x), True, workspace=workspace)
    if name is not None:
        algorithm = ALGORITHMS[collective][name]
        if algorithm is two_level_allreduce and link and link.ranks_per_node:
            return TimedCall(partial(algorithm, ranks_per_node=link.ranks_per_node), True)
        return TimedCall(partial(algorithm, **options), True, name)
    if collective == "sendrecv":
        options |= {"dest": (comm.rank + 1) % comm.size, "source": (comm.rank - 1) % comm.size}
    return TimedCall(lambda comm, x: getattr(comm, collective)(x, **options), True)
