"""Bad gradients, failed collectives and bad arguments."""

import copy
import signal

import pytest
import torch
from training_support import (
    assert_identical,
    calls_made,
    each_optimizer,
    flat,
    new_optimizer,
    new_params,
    same_on_all_ranks,
    set_gradients,
    snapshot,
    train,
)

import collab
from collab.training import FreezeWarning, OneBitAdam, OneBitLamb, ZeroOneAdam


def with_an_exact_group(name, comm, **options):
    params = new_params(comm)
    groups = [{"params": params[:3]}, {"params": params[3:], "non_freeze": True}]
    return new_optimizer(name, groups, comm, **options), params


class PlainMean:
    """A reducer of someone else's, whose state a NaN would spoil."""

    def __init__(self, comm):
        self.comm, self.total = comm, 0.0

    def __call__(self, x):
        self.total += x.sum().item()
        return self.comm.allreduce(x, "mean")

    def state_dict(self):
        return {"arrays": {"total": [repr(self.total).encode()]}}

    def load_state_dict(self, state):
        raise NotImplementedError

    def reset(self):
        self.total = 0.0


def skips_before_every_step(comm, name, **options):
    clean, clean_params = with_an_exact_group(name, comm, **options)
    train(clean, clean_params, 20)
    optimizer, params = with_an_exact_group(name, comm, **options)
    for step in range(20):
        before = snapshot(optimizer, params)
        for victim in (0, 3):
            set_gradients(params, comm.rank, step)
            if comm.rank == step % comm.size:
                params[victim].grad.view(-1)[-1] = (torch.inf, torch.nan, -torch.inf)[step % 3]
            optimizer.step()
        assert_identical(snapshot(optimizer, params), before)
        train(optimizer, params, step + 1)
    assert optimizer.skipped_steps == 40
    assert_identical(snapshot(optimizer, params), snapshot(clean, clean_params))


@each_optimizer
def test_a_non_finite_gradient_on_one_rank_skips_the_step_in_every_phase(on_ranks, name):
    on_ranks(2, skips_before_every_step, name)


def test_a_reducer_of_ones_own_never_sees_a_non_finite_gradient(on_ranks):
    on_ranks(2, skips_before_every_step, "OneBitAdam", reducer=PlainMean)


@pytest.mark.gpu
@each_optimizer
def test_skipping_on_the_gpu(gpu_cluster, name):
    gpu_cluster.run(skips_before_every_step, name)


def keeps_overflowing(comm):
    params = new_params(comm)
    optimizer = OneBitAdam(params, comm, freeze_step=9, max_skips=3)
    train(optimizer, params, 2)
    before = snapshot(optimizer, params)
    params[0].grad[0, 0] = 1e30 * comm.rank  # finite, but its square is not
    optimizer.step()
    optimizer.step()
    with pytest.raises(FloatingPointError, match="skipped 3 steps in a row after step 2"):
        optimizer.step()
    assert_identical(snapshot(optimizer, params), before)
    train(optimizer, params, 4)


def test_repeated_skips_stop_the_run_on_every_rank(on_ranks):
    on_ranks(2, keeps_overflowing)


def unchecked_local_step(comm):
    params = new_params(comm)
    optimizer = new_optimizer("ZeroOneAdam", params, comm, check_local_steps=False)
    train(optimizer, params, 17)
    params[0].grad[0, 0] = torch.inf if comm.rank else 0
    with calls_made(comm) as calls:
        optimizer.step()
    assert calls == []
    train(optimizer, params, 20)
    assert same_on_all_ranks(comm, params)
    assert flat(params).isfinite().all()


def test_unchecked_local_steps_send_nothing_and_drop_a_bad_gradient(on_ranks):
    on_ranks(2, unchecked_local_step)


def freezes_at_once(comm):
    params = new_params(comm)
    optimizer = OneBitAdam(params, comm, freeze_step=1, variance_floor=0)
    set_gradients(params, comm.rank, 0)
    with pytest.warns(FreezeWarning, match="at step 1: the variance has not settled"):
        optimizer.step()


def test_an_unsettled_variance_is_reported(on_ranks):
    on_ranks(2, freezes_at_once)


def with_grad_scaler(comm, name, clip):
    plain, plain_params = with_an_exact_group(name, comm)
    train(plain, plain_params, 16)
    optimizer, params = with_an_exact_group(name, comm)
    scaler = torch.amp.GradScaler(torch.device(comm.device).type)
    for attempt in range(18):
        set_gradients(params, comm.rank, optimizer.steps)
        loss = sum((param * param.grad).sum() for param in params)
        optimizer.zero_grad()
        scaler.scale(loss * (1e38 if comm.rank == 1 and attempt in (2, 14) else 1)).backward()
        if clip:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_value_(params, 100)  # which makes the overflow finite
        scaler.step(optimizer)
        scaler.update()
    assert_identical(snapshot(optimizer, params), snapshot(plain, plain_params))
    return scaler.get_scale(), optimizer.skipped_steps


@each_optimizer
@pytest.mark.parametrize("clip", [False, True])
def test_grad_scaler_works_though_the_scales_drift_apart(on_ranks, name, clip):
    assert on_ranks(2, with_grad_scaler, name, clip) == [(65536, 2), (16384, 2)]


@pytest.mark.gpu
def test_grad_scaler_on_the_gpu(gpu_cluster):
    assert gpu_cluster.run(with_grad_scaler, "OneBitAdam", False) == [(65536, 2), (16384, 2)]


_KEPT = {}


def until_a_rank_fails(comm, name, steps):
    optimizer, params = with_an_exact_group(name, comm)
    train(optimizer, params, steps)
    _KEPT.update(optimizer=optimizer, params=params, before=snapshot(optimizer, params))
    if comm.rank == 1:
        comm.allreduce(torch.zeros(12), "mean")  # the exact group's call, and then nothing
        raise OSError("the data ran out")
    train(optimizer, params, steps + 1)


def after_the_failure(comm, name):
    optimizer, params, before = (_KEPT.pop(key) for key in ("optimizer", "params", "before"))
    assert_identical(snapshot(optimizer, params), before)
    clean, clean_params = with_an_exact_group(name, comm)
    train(optimizer, params, 20)
    train(clean, clean_params, 20)
    assert torch.equal(flat(params), flat(clean_params))


@pytest.mark.parametrize(
    ("name", "steps"),
    [("OneBitAdam", 3), ("OneBitAdam", 8), ("OneBitLamb", 8), ("ZeroOneAdam", 15)],
)
def test_a_failed_collective_leaves_the_optimizer_as_it_was(cluster, name, steps):
    with pytest.raises(collab.RankError, match="the data ran out"):
        cluster.run(until_a_rank_fails, name, steps)
    cluster.run(after_the_failure, name)


def interrupted_between_call_and_update(comm):
    class Interrupting(PlainMean):
        def __call__(self, x):
            super().__call__(x)
            if armed:
                signal.raise_signal(signal.SIGINT)
            return x

    armed = False
    models = new_params(comm), new_params(comm)
    runs = [(new_optimizer("OneBitAdam", p, comm, reducer=Interrupting), p) for p in models]
    train(*runs[0], 9)
    train(*runs[1], 8)
    armed = True
    with pytest.raises(KeyboardInterrupt):
        train(*runs[1], 9)
    assert_identical(snapshot(*runs[1]), snapshot(*runs[0]))


def test_an_interrupt_waits_for_the_end_of_the_step(on_ranks):
    on_ranks(1, interrupted_between_call_and_update)


def refusals(comm):
    def adam(params=None, **options):
        return OneBitAdam(params or new_params(comm), comm, **({"freeze_step": 5} | options))

    for options, message in [
        ({"amsgrad": True}, "amsgrad is not supported: it keeps"),
        ({"max_grad_norm": 1.0}, "max_grad_norm is not supported: it needs"),
        ({"deepspeed": object()}, "no engine"),
        ({"comm_backend_name": "hccl"}, "'mpi', 'nccl' or None"),
        ({"comm_backend_name": "nccl"}, "needs a GPU"),
        ({"freeze_step": 0}, "freeze_step must be a whole number"),
        ({"freeze_step": 2.5}, "freeze_step must be a whole number"),
        ({"lr": float("nan")}, "lr must be a number"),
        ({"betas": (0.9, 1.0)}, r"betas\[1\] must be a number of at least 0 and below 1"),
        ({"variance_floor": -1}, "variance_floor must be"),
        ({"reducer": "1-bit"}, "Did you mean '1bit'"),
        ({"freeze": 3}, "OneBitAdam has no keyword 'freeze'"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            adam(**options)
    with pytest.raises(TypeError, match="var_freeze_step"):
        ZeroOneAdam(new_params(comm), comm)
    with pytest.raises(TypeError, match="second argument is the communicator"):
        OneBitAdam(new_params(comm), 0.001, freeze_step=5)
    with pytest.raises(ValueError, match=r"max_coeff must be a number of at least 0\.01"):
        OneBitLamb(new_params(comm), comm, freeze_step=5, max_coeff=0.001)

    params = new_params(comm)
    accepted = {"amsgrad": False, "max_grad_norm": 0.0, "deepspeed": None, "cuda_aware": False}
    optimizer = adam(params, comm_backend_name="mpi", **accepted)
    for group, message in [
        ({"exp_avg_mask": torch.ones(4)}, r"shape \(4,\), which does not fit"),
        ({"exp_avg_mask": torch.full((3,), 0.5)}, "only zeros and ones"),
        ({"exp_avg_mask": [None, None]}, "for each of the group's 1 parameters"),
        ({"amsgrad": True}, "amsgrad is not supported"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.add_param_group({"params": new_params(comm, [(3,)])} | group)
    train(optimizer, params, 7)
    assert len(optimizer.param_groups) == 1
    with pytest.raises(TypeError, match="copy its state_dict"):
        copy.deepcopy(optimizer)
    params[0].grad = params[0].grad.to_sparse()
    with pytest.raises(TypeError, match="sparse=False"):
        optimizer.step()


def test_what_cannot_be_done_is_refused_with_a_reason(on_ranks):
    on_ranks(1, refusals)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda c: OneBitAdam(new_params(c), c, freeze_step=5 + c.rank), r"freeze_step\W+6"),
        (lambda c: OneBitAdam(new_params(c, [(3 + c.rank,)]), c, freeze_step=5), "4 elements"),
    ],
)
def test_ranks_that_disagree_are_told_at_construction(on_ranks, make, message):
    with pytest.raises(collab.RankError, match=message):
        on_ranks(2, make)
