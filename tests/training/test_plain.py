"""The plain versions against one process, and the full versions against the plain ones."""

import copy
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from collab import compression, training
from collab.training import plain

STEPS = 4
ADAM = {"lr": 0.01, "eps": 1e-3}  # a large eps, or Adam would blow up rounding noise


def new_model(comm, dtype=torch.float64):
    """Of sizes that neither 2, 3 nor 4 ranks divide."""
    torch.manual_seed(0)
    layers = [nn.Linear(7, 13), nn.Tanh(), nn.LayerNorm(13), nn.Linear(13, 11), nn.Linear(11, 1)]
    return nn.Sequential(*layers).to(comm.device, dtype)


def loss_of(model, rank, batch):
    x = torch.randn(16, 7, generator=torch.Generator().manual_seed(1000 * rank + batch)) + rank / 4
    x = x.to(next(model.parameters()))
    return (model(x)[:, 0] - x.sum(dim=1)).square().mean()


def train(model, optimizer, ranks, after_backward=lambda: None, batches=1):
    for step in range(STEPS):
        optimizer.zero_grad()
        for batch in range(batches * step, batches * (step + 1)):
            (sum(loss_of(model, rank, batch) for rank in ranks) / len(ranks)).backward()
            after_backward()
        optimizer.step()


def flat(tensors):
    return torch.cat([tensor.detach().flatten().cpu() for tensor in tensors])


def with_plain(comm, stage, batches=1):
    model, finish = new_model(comm), lambda: None
    shapes = [param.shape for param in model.parameters()]
    if stage == 0:
        finish = plain.Buckets(model, comm, capacity=700).finish
    if stage == 3:
        model = nn.Sequential(*(plain.Zero3(layer, comm) for layer in model))
    if stage in (1, 2):
        sharded = plain.Zero1 if stage == 1 else plain.Zero2
        optimizer = sharded(model.parameters(), comm, torch.optim.Adam, **ADAM)
    else:
        optimizer = torch.optim.Adam(model.parameters(), **ADAM)
    train(model, optimizer, [comm.rank], finish, batches)
    if stage < 3:
        return flat(model.parameters())
    pairs = zip(model.parameters(), shapes, strict=True)
    return flat(comm.allgather(shard).flatten()[: shape.numel()] for shard, shape in pairs)


def with_full(comm, stage):
    if stage < 2:
        model = training.DataParallel(new_model(comm), comm, bucket_bytes=700)
    else:
        model = training.ShardedDataParallel(new_model(comm), comm, stage=stage)
    if stage == 1:
        optimizer = training.ShardedOptimizer(model.parameters(), comm, torch.optim.Adam, **ADAM)
    else:
        optimizer = torch.optim.Adam(model.parameters(), **ADAM)
    train(model, optimizer, [comm.rank])
    return flat(model.parameters() if stage < 2 else model.full_state_dict().values())


def compare_stage(comm, stage):
    for batches in (2, 1):
        alone = new_model(comm)
        train(
            alone, torch.optim.Adam(alone.parameters(), **ADAM), range(comm.size), batches=batches
        )
        oracle = with_plain(comm, stage, batches)
        torch.testing.assert_close(oracle, flat(alone.parameters()), rtol=0, atol=1e-10)
    torch.testing.assert_close(with_full(comm, stage), oracle, rtol=0, atol=1e-10)


@pytest.mark.parametrize("n", [1, 3, 4])
@pytest.mark.parametrize("stage", range(4))
def test_plain_trains_as_one_process_does_and_full_as_plain_does(on_ranks, stage, n):
    on_ranks(n, compare_stage, stage)


def test_buckets_start_during_backward(on_ranks):
    def started_before_the_first_layer(comm):
        model, seen = new_model(comm), []
        buckets = plain.Buckets(model, comm, capacity=700)
        model[0].weight.register_hook(lambda _: seen.append(len(buckets.under_way)))
        loss_of(model, comm.rank, 0).backward()
        buckets.finish()
        return seen

    assert on_ranks(2, started_before_the_first_layer) == [[1]] * 2


@pytest.mark.parametrize(("stage", "whole_gradients"), [(1, 8), (2, 0)])
def test_what_stages_1_and_2_hold_and_send(on_ranks, stage, whole_gradients):
    def held(comm):
        model = new_model(comm)
        sharded = plain.Zero1 if stage == 1 else plain.Zero2
        optimizer = sharded(model.parameters(), comm, torch.optim.Adam)
        before = comm.bytes_sent
        loss_of(model, comm.rank, 0).backward()
        whole = sum(param.grad is not None for param in model.parameters())
        optimizer.step()
        state = sum(each["exp_avg"].numel() for each in optimizer.optimizer.state.values())
        return whole, state, comm.bytes_sent - before

    share = sum(-(-size // 4) for size in (91, 13, 13, 13, 143, 11, 11, 1))
    assert on_ranks(4, held) == [(whole_gradients, share, 2 * 3 * 8 * share)] * 4


def test_stage_3_frees_the_weights_between_forward_and_backward(on_ranks):
    def borrowed(comm):
        layer, storages = nn.Linear(8, 8, bias=False), []
        layer.register_forward_hook(
            lambda layer, *_: storages.append(weakref.ref(layer.weight.untyped_storage()))
        )
        sharded, before = plain.Zero3(layer, comm), comm.bytes_sent
        loss = sharded(torch.ones(2, 8, requires_grad=True)).sum()
        freed = [storage() is None for storage in storages]
        loss.backward()
        return freed, layer.weight.untyped_storage().nbytes(), comm.bytes_sent - before

    assert on_ranks(4, borrowed) == [([True], 64, 3 * 3 * 64)] * 4


def losses_with_one_bit_adam(comm, kind, steps, floor):
    model, losses = new_model(comm, torch.float32), []
    optimizer = kind(model.parameters(), comm, lr=0.01, freeze_step=10, variance_floor=floor)
    with warnings.catch_warnings(action="ignore", category=training.FreezeWarning):
        for step in range(steps):
            model.zero_grad()
            (loss := loss_of(model, comm.rank, step)).backward()
            optimizer.step()
            losses.append(comm.allreduce(loss.item(), "mean"))
    return losses, flat(model.parameters())


def compare_one_bit_adam(comm, floor=0.5):
    # Only a few compressed steps: sooner or later rounding flips a sign, and the runs part.
    (_, oracle), (_, full) = (
        losses_with_one_bit_adam(comm, kind, 14, floor)
        for kind in (plain.OneBitAdam, training.OneBitAdam)
    )
    torch.testing.assert_close(full, oracle, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("n", "floor"), [(1, 0.1), (3, 0.5), (4, 0.1)])
def test_full_one_bit_adam_steps_as_plain_does(on_ranks, n, floor):
    on_ranks(n, compare_one_bit_adam, floor)


def test_plain_one_bit_adam_goes_on_learning_after_the_freeze(on_ranks):
    (losses, weights), *others = on_ranks(4, losses_with_one_bit_adam, plain.OneBitAdam, 80, 0.1)
    assert max(losses[-10:]) < losses[10] / 2
    assert all(torch.equal(weights, theirs) for _, theirs in others)


def compare_powersgd(comm):
    torch.manual_seed(comm.rank)
    params = [torch.empty(shape, device=comm.device) for shape in [(20, 3, 5), (9,), (3, 4)]]
    full = compression.PowerSGD(comm, 2, shapes=[param.shape for param in params])
    oracles = [plain.PowerSGD(param, comm, 2) for param in params]
    # They draw different first guesses, so the plain one takes over the other's. Zeros leave it
    # as it was drawn.
    full(torch.zeros_like(parameters_to_vector(params)))
    guess = bytearray().join(full.state_dict()["arrays"]["right_factors"])
    oracles[0].Q = torch.frombuffer(guess, dtype=torch.float32).view(15, 2).to(comm.device)
    for _ in range(5):
        gradients = [torch.randn_like(param) for param in params]
        before = comm.bytes_sent
        mean = full(parameters_to_vector(gradients))
        between = comm.bytes_sent
        expected = [oracle(gradient) for oracle, gradient in zip(oracles, gradients, strict=True)]
        torch.testing.assert_close(mean.cpu(), flat(expected), rtol=0, atol=1e-4)
        assert comm.bytes_sent - between == pytest.approx(between - before, abs=16)


@pytest.mark.parametrize("n", [1, 3, 4])
def test_full_powersgd_gives_what_plain_does(on_ranks, n):
    on_ranks(n, compare_powersgd)


def test_plain_powersgd_trains_and_loses_nothing(on_ranks):
    def run(comm):
        model = new_model(comm)
        reducers = {param: plain.PowerSGD(param, comm, 1) for param in model.parameters()}
        owed, first = copy.deepcopy(model).requires_grad_(False), loss_of(model, 0, 0).item()
        for step in range(100):
            model.zero_grad()
            loss_of(model, comm.rank, step).backward()
            for (param, reducer), exact in zip(reducers.items(), owed.parameters(), strict=True):
                exact -= 0.01 * comm.allreduce(param.grad.clone(), "mean")
                param.data -= 0.01 * reducer(param.grad)
        held = comm.allreduce(flat(reducer.error for reducer in reducers.values()), "mean")
        assert held.norm() > 1e-3
        torch.testing.assert_close(flat(model.parameters()) - 0.01 * held, flat(owed.parameters()))
        return loss_of(model, 0, 0).item() / first

    assert max(on_ranks(4, run)) < 0.2


@pytest.mark.gpu
@pytest.mark.parametrize("stage", range(4))
def test_stages_on_gpus(gpu_cluster, stage):
    gpu_cluster.run(compare_stage, stage)


@pytest.mark.gpu
@pytest.mark.parametrize("compare", [compare_one_bit_adam, compare_powersgd])
def test_compression_on_gpus(gpu_cluster, compare):
    gpu_cluster.run(compare)
