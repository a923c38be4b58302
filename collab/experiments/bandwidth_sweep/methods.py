"""From what a user calls a method to something that can be called on an array."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from collab.algorithms import ALGORITHMS, two_level_allreduce
from collab.algorithms.cases import Case
from collab.communication import Communicator
from collab.communication.symmetric import SymmetricWorkspace
from collab.compression import METHODS, ExactMean, Reducer, as_reducer
from collab.compression.compressor import is_compressor, require_compressor
from collab.costs import Link
from collab.experiments.arguments import require_name

LIBRARY = ("fp32", "library")
ONE_SHOT = "one-shot"
# Longer arrays pass in pieces. A container often has only 64 MiB of shared memory for all ranks.
_WORKSPACE_ON_HOST, _WORKSPACE_ON_GPU = 4 << 20, 64 << 20
_TAKE_OUT = ("allgather", "reduce_scatter", "alltoall", "sendrecv")
_SAME_AS_METHOD = "a function (comm, x), like the communicator's method"


@dataclass(frozen=True)
class Method:
    call: Callable[[Communicator, Any], Any]
    ours: bool  # so it cannot leave the ranks out of step, and may run without checks
    algorithm: str | None = None  # its name among the cost formulas
    reducer: Any = None
    workspace: SymmetricWorkspace | None = None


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
    return is_compressor(spec) or (_accepts(spec, 1) and not _accepts(spec, 0))


def _accepts(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except (TypeError, ValueError):
        return False
    return True


def validate(label: str, spec: Any, collective: str) -> None:
    if is_reducer(spec) and collective != "allreduce":
        raise ValueError(f"{label!r} is a way to do an allreduce, and cannot do {collective}")
    if isinstance(spec, str):
        require_name(f"{collective} method", spec, names(collective))
    elif is_compressor(spec):
        require_compressor(spec)
    elif isinstance(spec, Reducer) and not isinstance(spec, type):
        raise TypeError(
            f"{label!r} is a reducer, which serves one size only. Pass its compressor, or a "
            "function that makes one: `lambda comm: ...`."
        )
    elif not (is_reducer(spec) or _accepts(spec, 2)):
        raise TypeError(
            f"a method is a name, a compressor or {_SAME_AS_METHOD}, and {label!r} is none of these"
        )
    for other, algorithms in ALGORITHMS.items():
        if other != collective and any(spec is algorithm for algorithm in algorithms.values()):
            raise ValueError(f"{label!r} does {other}, not {collective}: pass collective={other!r}")


def name_of_algorithm(spec: Any, collective: str) -> str | None:
    for name, algorithm in ALGORITHMS.get(collective, {}).items():
        if spec is algorithm or (isinstance(spec, str) and spec == name):
            return name
    return None


def prepare(spec: Any, case: Case, link: Link | None) -> Method:
    """Ours write to a result that is allocated beforehand, as in nccl-tests."""
    comm, collective = case.comm, case.collective
    if is_reducer(spec):
        reducer = as_reducer(comm, spec)
        parts = [reducer, getattr(reducer, "compressor", reducer)]
        ours = all(type(part).__module__.startswith("collab.") for part in parts)
        return Method(lambda _, x: reducer(x), ours, reducer=reducer)
    name = name_of_algorithm(spec, collective)
    if name is None and not isinstance(spec, str):
        return Method(spec, ours=False)
    options: dict[str, Any] = {}
    if collective in _TAKE_OUT:
        options["out"] = comm.xp.empty(case.result_shape(), np.float32)
    if is_one_shot(spec):
        workspace = workspace_for(comm, case.size)
        direct = partial(getattr(workspace, collective), **options)
        return Method(lambda _, x: direct(x), True, workspace=workspace)
    if name is not None:
        algorithm = ALGORITHMS[collective][name]
        if algorithm is two_level_allreduce and link and link.ranks_per_node:
            return Method(partial(algorithm, ranks_per_node=link.ranks_per_node), True)
        return Method(partial(algorithm, **options), True, name)
    if collective == "sendrecv":
        options |= {"dest": (comm.rank + 1) % comm.size, "source": (comm.rank - 1) % comm.size}
    return Method(lambda comm, x: getattr(comm, collective)(x, **options), True)


def is_lossy(method: Method) -> bool:
    return method.reducer is not None and type(method.reducer) is not ExactMean
