"""Sweeps that run on the ranks and come home as a `Result`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collab.experiments.bandwidth_sweep.sweep import bandwidth
    from collab.experiments.bucket_sweep import buckets
    from collab.experiments.convergence_sweep import convergence
    from collab.experiments.gauge import memory_in_use
    from collab.experiments.gpu_runs import saved_gpu_run
    from collab.experiments.live import watch
    from collab.experiments.memory_sweep import memory
    from collab.experiments.recorder import Recorder
    from collab.experiments.roofline_sweep import roofline
    from collab.experiments.step_time_sweep import step_time
    from collab.experiments.workloads import Workload

__all__ = [
    "Recorder",
    "Workload",
    "bandwidth",
    "buckets",
    "convergence",
    "memory",
    "memory_in_use",
    "roofline",
    "saved_gpu_run",
    "step_time",
    "watch",
]

# Loaded on first use, since engines import from this package too. No module may share its name
# with one of these, or importing it would put the module in the function's place.
_HOMES = {
    "bandwidth": "bandwidth_sweep.sweep",
    "buckets": "bucket_sweep",
    "convergence": "convergence_sweep",
    "memory": "memory_sweep",
    "memory_in_use": "gauge",
    "roofline": "roofline_sweep",
    "saved_gpu_run": "gpu_runs",
    "step_time": "step_time_sweep",
    "watch": "live",
    "Recorder": "recorder",
    "Workload": "workloads",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
