"""What the sweeps that train share: the workload goes to the ranks once, and is freed after."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from collab.arguments import require_name
from collab.cluster import Cluster
from collab.cluster.shipping import Ref
from collab.compression.registry import describe_method
from collab.errors import ClusterError, RankError
from collab.experiments.on_ranks import loaded
from collab.experiments.on_ranks.free_memory import NotEnoughMemory, require_memory
from collab.experiments.sweeps.sweep import Sweep, refusing
from collab.experiments.workloads import BUILT_IN, Workload


def require_workload(workload: Any, device: str) -> None:
    """Refuse what is neither a built-in's name, a `Workload` nor a handle to one."""
    if isinstance(workload, str):
        require_name("workload", workload, BUILT_IN)
        if workload == "gpt" and device == "cpu":
            raise ValueError(
                "'gpt' has 85 million parameters and takes several GB on each rank, so it is "
                "meant for GPUs. To run it on the CPU anyway, pass Workload.named('gpt')."
            )
    elif not isinstance(workload, Workload | Ref):
        raise TypeError(
            f"workload must be one of {', '.join(BUILT_IN)}, or a Workload(model, data), "
            f"not {workload!r:.60}"
        )


def remark_on_data(cluster: Cluster, sweep: Sweep) -> None:
    notes, doubts = cluster.run(loaded.remarks)[0]
    for sentence in notes:
        sweep.note(sentence)
    for sentence in doubts:
        sweep.note(sentence, UserWarning)


@contextmanager
def workload_on_ranks(
    cluster: Cluster, workload: Any, specs: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """Load the workload and the methods there, if they fit. Gives the settings to record."""
    try:
        with refusing(NotEnoughMemory):
            if isinstance(workload, Workload):
                pairs = [p for p in (workload.data, workload.held_out) if isinstance(p, Sequence)]
                size = sum(getattr(part, "nbytes", 0) for pair in pairs for part in pair)
                # A rank gets all rows as a pickle, unpacks them, and copies its shares.
                shares, remedy = 2 * size // cluster.size, "use fewer rows, or fewer ranks"
                cluster.run(require_memory, "the workload's data", remedy, shares, 2 * size)
            settings = cluster.run(loaded.load, workload, specs)[0]
            methods = {label: describe_method(spec) for label, spec in specs.items()}
            yield settings | {"methods": methods}
    finally:
        with suppress(ClusterError, RankError):
            cluster.run(loaded.release)
