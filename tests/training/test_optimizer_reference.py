"""The optimizers against the figures of DeepSpeed 0.17.6's own code."""

import json
from pathlib import Path

import numpy as np
import pytest

FIGURES = json.loads(Path(__file__).with_name("deepspeed_optimizers.json").read_text())
NAMES = ["OneBitAdam", "ZeroOneAdam", "OneBitLamb"]


def replay(comm, name):
    import torch

    from collab import training

    case = FIGURES[str(comm.size)][name]
    start, target, curvature = (
        [torch.tensor(values, device=comm.device) for values in tensors]
        for tensors in (case["start"], case["target"][comm.rank], case["curvature"][comm.rank])
    )
    params = [torch.nn.Parameter(values) for values in start]
    optimizer = getattr(training, name)(params, comm, variance_floor=0, **case["settings"])
    for _ in range(case["steps"]):
        for param, goal, steepness in zip(params, target, curvature, strict=True):
            param.grad = steepness * (param.detach() - goal)
        optimizer.step()
    return [param.tolist() for param in params]


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("name", NAMES)
def test_reproduces_deepspeed(on_ranks, name, ranks):
    expected = FIGURES[str(ranks)][name]["final"]
    np.testing.assert_allclose(on_ranks(ranks, replay, name), expected, atol=1e-5, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_reproduces_deepspeed_on_the_gpu(gpu_cluster, name):
    expected = FIGURES["2"][name]["final"]
    np.testing.assert_allclose(gpu_cluster.run(replay, name), expected, atol=1e-4, rtol=0)
