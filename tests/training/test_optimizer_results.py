"""What the methods promise: their volume, and that they train a ReLU net."""

import math
import warnings

import numpy as np
import pytest
import torch
from training_support import calls_made, new_optimizer, new_params, train

from collab import training
from collab.experiments.workloads.datasets import digits_table

COMPRESSED_CALL = ["alltoall", "allgather"]


def bytes_of_a_run(comm, shapes, warm_up, steps):
    before, params = comm.bytes_sent, new_params(comm, shapes)
    optimizer = training.OneBitAdam(params, comm, freeze_step=warm_up)
    totals = []
    for step in range(1, steps + 1):
        train(optimizer, params, step)
        totals.append(comm.bytes_sent - before)
    return totals


@pytest.mark.parametrize("n", [2, 3, 4])
def test_whole_run_volume_of_one_bit_adam(on_ranks, n):
    d, warm_up, steps = 24_000, 6, 40
    totals = on_ranks(n, bytes_of_a_run, [(100, 200), (3999,), ()], warm_up, steps)[0]
    exact, compressed = 2 * (n - 1) * 4 * d // n, 2 * (n - 1) * (d // (8 * n) + 4)
    assert np.diff(totals).tolist() == [exact] * (warm_up - 1) + [compressed] * (steps - warm_up)
    assert 0 <= totals[0] - exact < 40  # a checksum, and which tensors have gradients
    w = warm_up / steps
    assert steps * exact / totals[-1] == pytest.approx(1 / (w + (1 - w) / 32), rel=2e-3)


def calls_by_step(comm, name):
    params = new_params(comm, [(3,)] * 50)
    optimizer, steps = new_optimizer(name, params, comm), []
    train(optimizer, params, 1)
    for step in range(2, 21):
        before = comm.bytes_sent
        with calls_made(comm) as calls:
            train(optimizer, params, step)
        if calls == ["allreduce"]:
            steps.append({600: "E", 1: "1"}[comm.bytes_sent - before])
        else:
            steps.append("C" if calls == COMPRESSED_CALL else "?")
    return "".join(steps)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("OneBitAdam", "EEEEE" + "C" * 14),
        ("OneBitLamb", "EEEEE" + "C" * 14),
        ("ZeroOneAdam", "EEEEECECE" + "CC" + "1C" + "1C111C"),
    ],
)
def test_a_step_is_one_call_exact_or_compressed_or_one_byte(on_ranks, name, expected):
    assert on_ranks(2, calls_by_step, name) == [expected] * 2


@pytest.fixture(scope="module")
def digits():
    """Sorted by label, so that the ranks' shards are unlike."""
    table = digits_table()[:1440]
    pixels, labels = table[:, :-1], table[:, -1]
    order = np.argsort(labels, kind="stable")
    return (pixels[order] / 16).astype("float32"), labels[order]


def train_digits(comm, digits, name, seed, steps, **options):
    pixels, labels = map(torch.tensor, digits)
    torch.manual_seed(seed)
    net = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = getattr(training, name)(net.parameters(), comm, **options)
    shard = len(labels) // comm.size
    torch.manual_seed(100 * seed + comm.rank)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in torch.randint(shard, (steps, 32)) + shard * comm.rank:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(net(pixels[rows]), labels[rows]).backward()
            optimizer.step()
    loss = torch.nn.functional.cross_entropy(net(pixels), labels).item()
    return loss, optimizer.floored, [str(warning.message) for warning in caught]


SHORT = {"steps": 150, "lr": 0.01}
FULL = {"steps": 600, "lr": 0.003}
ZERO_ONE = SHORT | {"var_freeze_step": 50, "local_step_scaler": 40}
LAMB = SHORT | {"freeze_step": 30, "lr": 0.03}


def slow(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.timeout(600)])


@pytest.mark.parametrize(
    ("name", "options", "seeds", "most"),
    [
        ("OneBitAdam", SHORT | {"freeze_step": 30}, 10, 0.15),
        ("ZeroOneAdam", ZERO_ONE, 1, 0.15),
        ("OneBitLamb", LAMB, 1, 0.25),
        slow("OneBitAdam", FULL | {"freeze_step": 100}, 10, 0.05),
        slow("ZeroOneAdam", ZERO_ONE, 10, 0.15),
        slow("OneBitLamb", LAMB, 10, 0.25),
    ],
)
@pytest.mark.slow
def test_the_relu_digits_net_trains_on_every_seed(cluster, digits, name, options, seeds, most):
    for seed in range(seeds):
        loss, floored, (report,) = cluster.run(train_digits, digits, name, seed, **options)[0]
        print(f"seed {seed}: loss {loss:.3f}, {floored} floored")
        assert loss < most
        assert f"{floored:,} of 4,810 coordinates had almost no variance" in report


def test_without_the_floor_it_explodes(cluster, digits):
    original = {"variance_floor": 0, "bias_correction": False, "max_skips": None}
    options = SHORT | {"steps": 60, "freeze_step": 30} | original
    loss, _, (report,) = cluster.run(train_digits, digits, "OneBitAdam", 0, **options)[0]
    assert math.isnan(loss) or loss > 1e6
    assert "zero variance and neither a floor nor a mask" in report
