"""Saving and resuming."""

from pathlib import Path

import numpy as np
import pytest
import torch
from training_support import (
    assert_identical,
    each_optimizer,
    flat,
    new_optimizer,
    new_params,
    same_on_all_ranks,
    snapshot,
    through_a_file,
    train,
)

import collab

#: Saved by two ranks at step 18 in format 1, with their parameters at step 24. Never remake it.
VERSION_1 = Path(__file__).with_name("checkpoints_version_1.pt")


def start(name, comm, dtype=torch.float32, weights=None, **options):
    params = new_params(comm, dtype=dtype)
    for param, values in zip(params, weights or (), strict=False):
        param.data.copy_(values)
    groups = [
        {
            "params": params[:1],
            "exp_avg_mask": torch.tensor([1, 1, 0, 1, 1]),
            "lr": np.float64(0.03),
        },
        {"params": params[1:3], "weight_decay": 0.01},
        {"params": params[3:], "non_freeze": True},
    ]
    return new_optimizer(name, groups, comm, **options), params


def save(optimizer, params):
    weights = [param.detach() for param in params]
    return through_a_file({"weights": weights, "optimizer": optimizer.state_dict()})


def resume(name, comm, saved, **options):
    optimizer, params = start(name, comm, saved["weights"][0].dtype, saved["weights"], **options)
    optimizer.load_state_dict(saved["optimizer"])
    return optimizer, params


def stops_after_every_step(comm, name, dtype, **options):
    straight = start(name, comm, getattr(torch, dtype), **options)
    stopping = start(name, comm, getattr(torch, dtype), **options)
    for step in range(1, 21):
        stopping = resume(name, comm, save(*stopping), **options)
        train(*straight, step)
        train(*stopping, step)
        assert_identical(snapshot(*stopping), snapshot(*straight))


@each_optimizer
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_resuming_in_any_phase_is_bit_identical(on_ranks, name, dtype):
    on_ranks(2, stops_after_every_step, name, dtype)


def test_a_random_compressor_resumes_its_stream(on_ranks):
    on_ranks(2, stops_after_every_step, "OneBitAdam", "float32", reducer="qsgd")


@pytest.mark.gpu
@each_optimizer
def test_resuming_on_the_gpu(gpu_cluster, name):
    gpu_cluster.run(stops_after_every_step, name, "float32")


def rolls_back(comm, name):
    optimizer, params = start(name, comm)
    mask = optimizer.param_groups[0]["exp_avg_mask"]
    train(optimizer, params, 3)
    state, weights = optimizer.state_dict(), [param.detach().clone() for param in params]
    assert "exp_avg_mask" not in state["param_groups"][0]
    ends = []
    for _ in range(3):
        train(optimizer, params, 18)
        ends.append(flat(params))
        optimizer.load_state_dict(state)
        assert optimizer.phase == "warm-up"
        for param, values in zip(params, weights, strict=True):
            param.data.copy_(values)
    assert torch.equal(ends[0], ends[1])
    assert torch.equal(ends[0], ends[2])
    assert optimizer.param_groups[0]["exp_avg_mask"] is mask


@each_optimizer
def test_a_state_dict_is_a_copy_to_roll_back_to(on_ranks, name):
    on_ranks(2, rolls_back, name)


def saved_at(comm, name, step):
    run = start(name, comm)
    train(*run, step)
    return save(*run)


def resumes_with_reset_errors(comm, name, saved, message):
    with pytest.warns(UserWarning, match=f"{message}, so the compression errors are reset"):
        optimizer, params = resume(name, comm, saved)
    assert (optimizer.steps, optimizer.error_norms()) == (18, (0, 0))
    assert torch.equal(flat(params), flat(saved["weights"]))
    momentum = saved["optimizer"]["state"][1]["exp_avg"]
    assert torch.equal(optimizer.state[params[1]]["exp_avg"], momentum)
    train(optimizer, params, 24)
    assert same_on_all_ranks(comm, params)
    assert (flat(params) - 2).norm() < (flat(saved["weights"]) - 2).norm()


@each_optimizer
def test_rank_0s_checkpoint_serves_all_ranks_and_other_rank_counts(on_ranks, name):
    saved = on_ranks(2, saved_at, name, 18)[0]
    on_ranks(2, resumes_with_reset_errors, name, saved, "the checkpoint that it saved itself")
    on_ranks(3, resumes_with_reset_errors, name, saved, "with 2 ranks and there are now 3")


def refuses_what_does_not_fit(comm):
    saved = saved_at(comm, "OneBitAdam", 9)["optimizer"]
    optimizer, params = start("OneBitAdam", comm)
    train(optimizer, params, 7)
    before = snapshot(optimizer, params)
    other = start("OneBitAdam", comm, reducer="topk")
    train(*other, 7)
    for state, message in [
        (torch.optim.Adam(params).state_dict(), r"not a state_dict\(\) of OneBitAdam"),
        (saved_at(comm, "OneBitLamb", 1)["optimizer"], "saved by OneBitLamb"),
        (saved | {"collab": saved["collab"] | {"version": 2}}, "format version 2"),
        (saved | {"param_groups": saved["param_groups"][:2]}, r"groups have \[1, 2\] parameters"),
        (saved | {"state": {0: saved["state"][1]}}, r"parameter 0 has shape \(3, 5\)"),
        (other[0].state_dict(), "saved by CompressedAllreduce.TopK"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
        assert_identical(snapshot(optimizer, params), before)


def test_a_refused_checkpoint_changes_nothing(on_ranks):
    on_ranks(1, refuses_what_does_not_fit)


def loads_different_steps(comm):
    both = [saved_at(comm, "OneBitAdam", step) for step in (7, 8)]
    resume("OneBitAdam", comm, both[comm.rank])


def test_checkpoints_of_different_steps_are_noticed(on_ranks):
    with pytest.raises(collab.RankError, match="checkpoint of step 8"):
        on_ranks(2, loads_different_steps)


def continues_version_1(comm, name):
    stored = torch.load(VERSION_1, weights_only=True)[name][comm.rank]
    optimizer, params = resume(name, comm, stored)
    for step, gradients in enumerate(stored["gradients"], start=19):
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = gradient
        optimizer.step()
        assert optimizer.steps == step
    torch.testing.assert_close(flat(params), stored["final"], atol=1e-5, rtol=0)


@each_optimizer
def test_a_version_1_checkpoint_still_resumes(on_ranks, name):
    on_ranks(2, continues_version_1, name)
