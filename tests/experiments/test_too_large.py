"""Sweeps that would not fit are refused. Every size here is far beyond any machine."""

import dataclasses
import functools
import sys

import numpy as np
import pytest

import collab
from collab.costs import format_bytes
from collab.experiments import Workload
from collab.experiments.on_ranks.free_memory import NotEnoughMemory, require_memory

ROWS = np.zeros((8, 4), np.float32), np.zeros(8, np.int64)


def network(*widths):
    from collab.experiments.workloads.models import mlp

    return mlp(4, *widths, 2)


def deep_network():
    """No layer is large, so no single allocation would fail."""
    import torch

    return torch.nn.ParameterList(torch.randn(2**28) for _ in range(10_000))


def peak_memory(comm):
    import resource

    import torch  # noqa: F401  (so that loading it is not taken for the sweep's doing)

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


SMALL = Workload(functools.partial(network, 8), ROWS, steps=2)
ENDLESS_ROWS = tuple(np.broadcast_to(part[:1], (10**13, *part.shape[1:])) for part in ROWS)


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB only there")
@pytest.mark.parametrize("sweep", ["convergence", "step_time", "buckets", "memory"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model": functools.partial(network, 10**7, 10**7)}, "100,000,080,000,002 parameters"),
        ({"model": deep_network}, "a model of 2,684,354,560,000 parameters .* smaller model"),
        ({"batch_size": 10**13}, "a batch of 10,000,000,000,000 rows .* smaller batch_size"),
        ({"data": ENDLESS_ROWS}, "the workload's data would need about 2.13 PiB .* fewer rows"),
    ],
)
def test_training_that_cannot_fit_is_refused_and_takes_nothing(cluster, sweep, change, words):
    before = cluster.run(peak_memory)
    with pytest.raises(ValueError, match=words) as caught:
        getattr(collab.experiments, sweep)(cluster, dataclasses.replace(SMALL, **change))
    assert "of memory for 4 ranks on" in str(caught.value)
    assert max(np.subtract(cluster.run(peak_memory), before)) < 2**29  # half of one layer


def test_curves_too_long_to_keep_are_refused(cluster):
    with pytest.raises(ValueError, match=r"curves of 1,000,000,000,002 points .* larger `every`"):
        collab.experiments.convergence(
            cluster, SMALL, methods="fp32", seeds=[0], steps=10**12, every=1
        )


def test_the_ranks_of_a_host_share_its_memory(cluster):
    def check(comm):
        from collab.communication.device import cgroups

        half = comm.broadcast(cgroups.free_on_host()) // 2
        require_memory(comm, "one", "", half * (comm.rank == 0))
        try:
            require_memory(comm, "all", "take less", half)
        except NotEnoughMemory as refusal:
            return half, str(refusal)

    ((half, refusal),) = set(cluster.run(check))
    assert refusal.startswith(
        f"all would need about {format_bytes(4 * half)} of memory for 4 ranks"
    )


def test_a_row_costs_what_backward_keeps_of_it(on_ranks):
    def check(comm):
        from collab.experiments.on_ranks import footprint, trainer

        task = trainer.Task(comm, dataclasses.replace(SMALL, model=lambda: network(1000, 500)), {})
        return footprint.bytes_for_a_row(task, task.new_model(0))

    # The input, two layers' outputs and the log-probabilities in float32, and an int64 target.
    assert on_ranks(1, check) == [4 * (4 + 1000 + 500 + 2) + 8]


def test_a_model_that_needs_its_values_to_be_built_still_trains(cluster):
    def model():
        made = network(8)
        assert float(made[0].weight.detach().norm()) > 0
        return made

    workload = dataclasses.replace(SMALL, model=model)
    table = collab.experiments.convergence(cluster, workload, methods="fp32", seeds=[0]).table
    assert list(table.step) == [0, 1, 2]


@pytest.mark.gpu
def test_the_gpus_memory_is_what_counts_there(gpu_cluster):
    with pytest.raises(ValueError, match="of GPU memory for"):
        collab.experiments.convergence(gpu_cluster, dataclasses.replace(SMALL, batch_size=10**13))
