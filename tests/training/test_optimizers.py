"""The three optimizers as ordinary torch optimizers."""

import warnings

import pytest
import torch
from training_support import (
    SCHEDULES,
    calls_made,
    each_optimizer,
    flat,
    new_optimizer,
    new_params,
    same_on_all_ranks,
    set_gradients,
    train,
)

from collab.compression import ExactMean, RandomK
from collab.training import FreezeWarning, OneBitAdam, OneBitLamb


def mean_gradients(params, size, step):
    total = [torch.zeros_like(param) for param in params]
    for rank in range(size):
        set_gradients(params, rank, step)
        total = [part + param.grad for part, param in zip(total, params, strict=True)]
    for param, part in zip(params, total, strict=True):
        param.grad = part / size


def follows_adamw(comm, name, exact_from_then_on, dtype):
    def groups(params):
        flag = {"non_freeze": exact_from_then_on}
        return [{"params": params[:2], "weight_decay": 0.1} | flag, {"params": params[2:3]} | flag]

    ours, theirs = new_params(comm, dtype=dtype), new_params(comm, dtype=dtype)
    long = {key: 100 for key in SCHEDULES[name]} if not exact_from_then_on else {}
    pair = (
        new_optimizer(name, groups(ours), comm, **long),
        torch.optim.AdamW(groups(theirs), lr=0.02, weight_decay=0),
    )
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in pair]
    for step in range(16):
        if step == 3:
            late = {"lr": 0.1, "betas": (0.5, 0.9), "non_freeze": exact_from_then_on}
            for optimizer, params in zip(pair, (ours, theirs), strict=True):
                optimizer.add_param_group({"params": params[3:]} | late)
        set_gradients(ours, comm.rank, step)
        mean_gradients(theirs, comm.size, step)
        for each in (*pair, *schedulers):
            each.step()
    tolerance = 1e-12 if dtype == torch.float64 else 1e-5
    torch.testing.assert_close(flat(ours), flat(theirs), atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", ["OneBitAdam", "ZeroOneAdam"])
@pytest.mark.parametrize(("non_freeze", "dtype"), [(False, "float32"), (True, "float64")])
def test_exact_steps_are_adamw_with_groups_and_a_scheduler(on_ranks, name, non_freeze, dtype):
    on_ranks(3, lambda comm: follows_adamw(comm, name, non_freeze, getattr(torch, dtype)))


def frozen_adam_by_hand(comm):
    (param,) = params = new_params(comm, [(40,)])
    optimizer = OneBitAdam(
        params, comm, freeze_step=5, lr=0.1, eps=0.01, eps_inside_sqrt=True, reducer=ExactMean
    )
    (twin,), m, v = new_params(comm, [(40,)]), 0, 0
    for step in range(1, 12):
        train(optimizer, params, step)
        mean_gradients([twin], comm.size, step - 1)
        m = 0.9 * m + 0.1 * twin.grad
        if step <= 5:
            v = 0.999 * v + 0.001 * twin.grad**2
            root = (v / (1 - 0.999**step)).sqrt()
        used = root if step <= 5 else root.clamp(min=0.1 * root.mean())
        twin.data -= 0.1 * m / (1 - 0.9**step) / (used**2 + 0.01).sqrt()
    torch.testing.assert_close(param, twin)


def test_bias_correction_and_eps_inside_sqrt_go_on_after_the_freeze(on_ranks):
    on_ranks(2, frozen_adam_by_hand)


def learns_in_step(comm, name, dtype="float32", shapes=((3, 5), (7,), (), (0, 4)), **options):
    params = new_params(comm, shapes, getattr(torch, dtype), seed=comm.rank)
    if params[0].ndim == 2:
        params[0] = torch.nn.Parameter(params[0].detach().t())
    optimizer = new_optimizer(name, params, comm, lr=0.05, **options)
    assert torch.equal(
        flat(params).sort()[0], flat(new_params(comm, shapes, params[0].dtype)).sort()[0]
    )
    before, apart = (flat(params) - 2).norm(), 0
    for step in range(1, 25):
        train(optimizer, params, step)
        promised = getattr(optimizer, "in_sync", True)
        assert same_on_all_ranks(comm, params) == (promised or comm.size == 1)
        apart += not promised
    assert bool(apart) == (name == "ZeroOneAdam")
    assert (flat(params) - 2).norm() < 0.9 * before
    assert optimizer.state[params[0]]["exp_avg"].dtype == torch.float32
    return optimizer.phase, optimizer.error_norms(), optimizer.codec_seconds


@each_optimizer
@pytest.mark.parametrize(("ranks", "dtype"), [(1, "float32"), (3, "float32"), (2, "bfloat16")])
def test_replicas_start_equal_stay_equal_and_learn(on_ranks, name, ranks, dtype):
    phase, norms, seconds = on_ranks(ranks, learns_in_step, name, dtype)[0]
    assert phase == ("local" if name == "ZeroOneAdam" else "compressed")
    assert norms[0] > 0
    assert seconds > 0


@each_optimizer
def test_fewer_elements_than_ranks(on_ranks, name):
    on_ranks(4, learns_in_step, name, shapes=[(1,)])


@pytest.mark.gpu
@each_optimizer
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_replicas_stay_equal_on_the_gpu(gpu_cluster, name, dtype):
    gpu_cluster.run(learns_in_step, name, dtype)


class Rounded:
    def encode(self, x, *, rng):
        return (x.astype("float16"),)

    def decode(self, payload, like):
        return payload[0].astype("float32")


@pytest.mark.parametrize("reducer", ["powersgd", RandomK(0.5), Rounded()], ids=type)
def test_any_compressor_can_stand_in_for_the_signs(on_ranks, reducer):
    on_ranks(2, learns_in_step, "OneBitAdam", shapes=[(20, 30), (7,)], reducer=reducer)


def small_steps_add_up(comm, name):
    narrow = [torch.nn.Parameter(torch.ones(16, dtype=torch.float16))]
    wide = [torch.nn.Parameter(torch.ones(16))]
    for params in (narrow, wide):
        optimizer = new_optimizer(name, params, comm, lr=1e-4)
        for step in range(24):
            if step == 12:
                params[0].data[0] = 5
            params[0].grad = torch.ones_like(params[0])
            optimizer.step()
    assert torch.equal(narrow[0], wide[0].half())
    assert narrow[0][0] > 4.9
    assert narrow[0][1] < 0.999


@each_optimizer
def test_16_bit_parameters_keep_steps_below_their_precision_and_follow_edits(on_ranks, name):
    on_ranks(1, small_steps_add_up, name)


def with_closure(comm):
    (param,) = params = new_params(comm, [(4,)])
    optimizer = OneBitAdam(params, comm, freeze_step=5, lr=0.1)

    def closure():
        optimizer.zero_grad()
        loss = param.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        return [optimizer.step(closure).item() for _ in range(8)]


def test_a_closure_is_called_and_its_loss_returned(on_ranks):
    losses = on_ranks(2, with_closure)[0]
    assert losses[-1] < losses[1] < losses[0]


def frozen_and_unused(comm, name):
    used, lonely, frozen, unused, zero, later = params = new_params(comm, [(9,)] * 6)
    frozen.requires_grad_(False)
    start = [param.detach().clone() for param in params]
    optimizer = new_optimizer(name, params, comm)
    twins = new_params(comm, [(9,)] * 2)
    alone = new_optimizer(name, twins, comm)

    def run(optimizer, used, lonely, steps, also=()):
        for step in steps:
            optimizer.zero_grad()
            set_gradients([used, *([lonely] if comm.rank == 1 else []), *also], comm.rank, step)
            zero.grad = torch.zeros(9)
            optimizer.step()

    run(optimizer, used, lonely, range(16))
    run(alone, *twins, range(16))
    assert torch.equal(flat([used, lonely]), flat(twins))
    assert (lonely - 2).norm() < (start[1] - 2).norm()

    used.requires_grad_(False)
    held = used.detach().clone()
    with pytest.warns(FreezeWarning, match="1 more tensor.* averaged exactly"):
        run(optimizer, later, lonely, range(16, 24))
    assert torch.equal(used, held)
    assert (later - 2).norm() < (start[5] - 2).norm()
    assert torch.equal(flat([frozen, unused, zero]), flat(start[2:5]))
    assert not optimizer.state.get(unused)
    assert same_on_all_ranks(comm, params)


@each_optimizer
def test_frozen_and_unused_parameters_stay_put_and_affect_nothing(on_ranks, name):
    on_ranks(2, frozen_and_unused, name)


def nothing_to_learn(comm, name):
    params = new_params(comm, [(0,), (8,)])
    start, optimizer = flat(params), new_optimizer(name, params, comm)
    for _ in range(20):
        for param in params:
            param.grad = torch.zeros_like(param)
        optimizer.step()
    assert torch.equal(flat(params), start)
    assert optimizer.steps == 20


@each_optimizer
def test_all_gradients_zero(on_ranks, name):
    on_ranks(2, nothing_to_learn, name)


def half_used_embedding(comm, name, mask, floor):
    (table,) = new_params(comm, [(4, 8)])
    start, rows = table.detach().clone(), torch.tensor([[1.0], [1], [0], [0]])
    group = {"params": [table], "exp_avg_mask": rows if mask else None}
    optimizer = new_optimizer(name, [group], comm, variance_floor=floor)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(24):
            set_gradients([table], comm.rank, step)
            table.grad *= rows
            optimizer.step()
    assert optimizer.floored == (16 if floor else 0)
    assert torch.equal(optimizer.floored_coordinates(table), (rows == 0).expand(4, 8) & bool(floor))
    learned = (table[:2] - 2).norm() < 0.9 * (start[:2] - 2).norm()
    drift = (table - start)[2:].abs().max().item()
    return bool(learned), drift, " ".join(str(warning.message) for warning in caught)


@each_optimizer
def test_unused_rows_are_bounded_by_the_floor_and_held_by_a_mask(on_ranks, name):
    learned, drift, said = on_ranks(2, half_used_embedding, name, mask=False, floor=0.1)[0]
    assert learned
    assert 0 < drift < 5
    assert "16 of 32 coordinates had almost no variance" in said
    assert on_ranks(2, half_used_embedding, name, mask=True, floor=0)[0] == (True, 0, "")
    _, drift, said = on_ranks(2, half_used_embedding, name, mask=False, floor=0)[0]
    assert drift > 1000
    assert "16 of 32 coordinates have zero variance" in said


def with_no_learning_rate(comm, name):
    params = new_params(comm)
    optimizer = new_optimizer(name, params, comm)
    train(optimizer, params, 16)
    before, optimizer.param_groups[0]["lr"] = flat(params), 0.0
    train(optimizer, params, 24)
    assert torch.equal(flat(params), before)
    optimizer.param_groups[0]["lr"] = torch.tensor(0.02)
    train(optimizer, params, 32)
    assert (flat(params) - 2).norm() < (before - 2).norm()


@each_optimizer
def test_a_learning_rate_of_zero_moves_nothing(on_ranks, name):
    on_ranks(2, with_no_learning_rate, name)


def lamb_ratios(comm, bias_correction):
    params = new_params(comm)
    options = {"min_coeff": 0.3, "max_coeff": 0.3, "factor_threshold": 0}
    optimizer = OneBitLamb(params, comm, freeze_step=5, bias_correction=bias_correction, **options)
    train(optimizer, params, 7)
    return optimizer.get_lamb_coeffs()


def test_lamb_corrects_the_bias_of_a_short_warm_up(on_ranks):
    assert on_ranks(1, lamb_ratios, True)[0] == pytest.approx([0.3] * 4)
    assert on_ranks(1, lamb_ratios, False)[0] == pytest.approx([0.3 * (1 - 0.9**5)] * 4)


def meets_on_request(comm):
    params = new_params(comm)
    optimizer = new_optimizer("ZeroOneAdam", params, comm)
    train(optimizer, params, 16)
    anchor = flat(params)
    train(optimizer, params, 19)
    mean = comm.allreduce(flat(params), "mean")
    assert not same_on_all_ranks(comm, params)
    optimizer.synchronize()
    assert same_on_all_ranks(comm, params)
    assert (flat(params) - mean).norm() < (anchor - mean).norm()
    with calls_made(comm) as calls:
        optimizer.synchronize()
    assert calls == []


def test_zero_one_adam_synchronizes_on_request(on_ranks):
    on_ranks(2, meets_on_request)
