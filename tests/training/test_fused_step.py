"""1-bit Adam's fused step, against the same step in torch operations on the plain allreduce."""

from functools import partial

import pytest
import torch
from training_support import (
    assert_identical,
    calls_made,
    flat,
    new_optimizer,
    new_params,
    same_on_all_ranks,
    set_gradients,
    snapshot,
    through_a_file,
    train,
)

from collab.compression import CompressedAllreduce, OneBit

#: They begin and end at every place in a byte of signs, and several lie within one.
AWKWARD = [(3, 5), (1,), (2,), (), (67,), (0, 4), (33, 40), (6, 7), (9,), (31,), (4, 4), (32,)]


@pytest.fixture(params=[1, 3, pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    if request.param == "gpu":
        return request.getfixturevalue("gpu_cluster").run
    return partial(request.getfixturevalue("on_ranks"), request.param)


def reducer(fused, onebit=None, **options):
    return partial(CompressedAllreduce, compressor=onebit or OneBit(), fused=fused, **options)


def assert_alike(one, other):
    for left, right in zip(*(optimizer._members() for optimizer in (one, other)), strict=True):
        torch.testing.assert_close(left.param, right.param)
        torch.testing.assert_close(left.state, right.state)
    for name in ("worker_error", "server_error"):
        errors = (torch.tensor(getattr(each.reducer, name).tolist()) for each in (one, other))
        torch.testing.assert_close(*errors)


def every_kind_of_tensor(comm, make_reducer):
    params = new_params(comm, AWKWARD)
    params[7] = torch.nn.Parameter(params[7].detach().t())
    params[8] = torch.nn.Parameter(params[8].detach().bfloat16())
    masks = [None] * 4 + [torch.tensor([1.0, 0, 1, 1]), None]
    groups = [
        {"params": params[:6], "weight_decay": 0.1},
        {"params": params[6:], "betas": (0.3, 0.9), "lr": 0.01, "exp_avg_mask": masks},
    ]
    optimizer = new_optimizer("OneBitAdam", groups, comm, reducer=make_reducer)
    train(optimizer, params, 7)
    params[9].requires_grad_(False)
    params[4].data = params[4].data + 1  # at another address
    optimizer.state[params[6]]["exp_avg"].data[::2] = 0
    for step in range(7, 10):
        set_gradients(params, comm.rank, step)
        params[0].grad = params[0].grad.t().contiguous().t()
        params[9].grad = None
        if comm.rank == 0:
            params[11].grad = None
        optimizer.step()
    assert same_on_all_ranks(comm, params)
    return optimizer


def equals_plain(comm):
    for options in ({}, {"onebit": OneBit("mean", 48)}, {"error_feedback": "worker"}):
        assert_alike(*(every_kind_of_tensor(comm, reducer(f, **options)) for f in (True, False)))


def test_it_equals_the_plain_step_for_every_kind_of_tensor(run):
    run(equals_plain)


def long_tensors(comm, length):
    threads, runs = torch.get_num_threads(), []
    for fused, count in ((True, 1), (True, 2), (False, 1)):
        params = new_params(comm, [(3,), (length,), (70_001,)])
        optimizer = new_optimizer("OneBitAdam", params, comm, freeze_step=1, reducer=reducer(fused))
        train(optimizer, params, 1)
        torch.set_num_threads(count)
        try:
            train(optimizer, params, 3)
        finally:
            torch.set_num_threads(threads)
        runs.append(flat(params))
    assert torch.equal(runs[0], runs[1])
    # The two round the momentum differently, which may turn the sign of a value next to zero.
    assert ((runs[0] - runs[2]).abs() > 1e-5).sum() <= 3


def test_long_tensors_give_the_same_bits_on_any_number_of_threads(on_ranks):
    on_ranks(1, long_tensors, 2**23 + 5)  # which is written past the cache


@pytest.mark.gpu
def test_long_tensors_on_the_gpu(gpu_cluster):
    gpu_cluster.run(long_tensors, 2**21 + 5)  # so that GPU threads loop


def in_place(comm):
    params = new_params(comm, AWKWARD)
    optimizer = new_optimizer("OneBitAdam", params, comm)
    train(optimizer, params, 7)
    gradients, work = [param.grad.clone() for param in params], optimizer._main.work.clone()
    stale = params[0].square().sum()
    with calls_made(comm) as calls:
        optimizer.step()
    assert calls == ["alltoall", "allgather"]
    assert torch.equal(flat(param.grad for param in params), flat(gradients))
    assert torch.equal(optimizer._main.work, work)  # nothing was copied
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()

    before = snapshot(optimizer, params)
    params[3].grad.fill_(torch.inf if comm.rank == comm.size - 1 else 0)
    optimizer.step()
    assert optimizer.skipped_steps == 1
    assert_identical(snapshot(optimizer, params), before)


def test_it_reads_gradients_in_place_tells_autograd_and_skips_cleanly(run):
    run(in_place)


def watched_or_not(comm):
    for onebit in (OneBit(), OneBit(block=48)):
        models = [new_params(comm, AWKWARD) for _ in range(2)]
        runs = [(new_optimizer("OneBitAdam", p, comm, reducer=onebit), p) for p in models]
        (watched, _), (unwatched, _) = runs
        for each in runs:
            train(*each, 6)
        assert watched.state
        for step in range(7, 16):
            for optimizer, params in runs:
                train(optimizer, params, optimizer.steps + 1)
                params[2].grad.fill_(torch.nan)
                optimizer.step()
                if step == 10:  # a new layout
                    optimizer.add_param_group({"params": new_params(comm, [(5,)])})
                params[6].requires_grad_(step != 12)
                if step == 12:  # a step that is not all the kernels'
                    optimizer.zero_grad()
                    optimizer.step()
            if step % 3 == 0:
                assert_identical(snapshot(*runs[0]), snapshot(*runs[1]))
        stale = unwatched._main.exp_avg.clone()
        for each in runs:
            train(*each, 17)
        assert torch.equal(unwatched._main.exp_avg, stale)  # so far it has stayed packed
        held = [optimizer.state[params[6]]["exp_avg"] for optimizer, params in runs]
        for step in (18, 19):
            assert torch.equal(*held)
            before = held[1].mul_(2).clone()
            held[0].mul_(2)
            for each in runs:
                train(*each, step)
            assert not torch.equal(held[1], before)
        assert torch.equal(flat(models[0]), flat(models[1]))


def test_the_momentum_stays_packed_until_someone_looks_and_that_changes_no_bit(run):
    run(watched_or_not)


def swaps_checkpoints(comm):
    for fused in (True, False):
        models = [new_params(comm, AWKWARD) for _ in range(2)]
        saver, loader = (
            new_optimizer("OneBitAdam", params, comm, reducer=reducer(each))
            for params, each in zip(models, (fused, not fused), strict=True)
        )
        train(saver, models[0], 8)
        loader.load_state_dict(through_a_file(saver.state_dict()))
        for saved, loaded in zip(*models, strict=True):
            loaded.data.copy_(saved)
        train(saver, models[0], 10)
        train(loader, models[1], 10)
        assert_alike(saver, loader)


def test_fused_and_plain_load_each_others_checkpoints(on_ranks):
    on_ranks(2, swaps_checkpoints)
