"""A write to a weight, by any route, gives what it gives in one process."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from training_support import warnings_given

from collab import training

by_hooks = pytest.mark.parametrize("stage", [2, 3])
X = torch.linspace(-1, 1, 3 * 2 * 5).double().view(3, 2, 5)


@torch.no_grad()
def in_place(weight):
    weight.mul_(0.9)


def through_data(weight):
    weight.data.clamp_(-0.2, 0.2)


def new_data(weight):
    weight.data = weight.data * 0.8


def through_numpy(weight):
    weight.detach().numpy()[...] *= -1


ROUTES = [in_place, through_data, new_data, through_numpy]


def new_net(frozen=False):
    """The first layer is long enough for its digest to be folded, and the last is not."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(5, 601), nn.Tanh(), nn.Linear(601, 2)).double()
    net[0].requires_grad_(not frozen)
    return net


def step(comm, model, alone):
    for net, batch in ((model, X[comm.rank]), (alone, X[: comm.size])):
        net.zero_grad()
        net(batch).square().mean().backward()
        torch.optim.SGD(net.parameters(), lr=0.01, weight_decay=0.1).step()


def assert_alike(model, alone):
    with torch.no_grad():
        torch.testing.assert_close(model(X), alone(X))
    torch.testing.assert_close(model.full_state_dict(), alone.state_dict())


@by_hooks
def test_an_embedding_that_renormalises_itself(on_ranks, stage):
    def check(comm):
        net = nn.Embedding(1, 2, max_norm=1, _weight=torch.tensor([[3.0, 4.0]]))
        model = training.ShardedDataParallel(net, comm, stage=stage)
        model(torch.tensor([0]))
        return model.full_state_dict()["weight"][0].tolist()

    assert on_ranks(2, check) == [pytest.approx([0.6, 0.8])] * 2


@by_hooks
def test_each_rank_renormalises_the_rows_of_its_own_batch(on_ranks, stage):
    def check(comm):
        torch.manual_seed(0)
        alone = nn.Sequential(nn.Embedding(9, 300, max_norm=1), nn.Linear(300, 1)).double()
        model = training.ShardedDataParallel(copy.deepcopy(alone), comm, stage=stage)
        with warnings_given() as warned:
            for rows in ([[8, 3], [0, 7], [4, 3]], [[1, 1], [1, 1], [2, 1]]):
                for net, batch in ((model, rows[comm.rank]), (alone, rows)):
                    net.zero_grad()
                    net(torch.tensor(batch)).square().mean().backward()
                    torch.optim.SGD(net.parameters(), lr=0.1, weight_decay=0.1).step()
        torch.testing.assert_close(model.full_state_dict(), alone.state_dict())
        return warned

    assert on_ranks(3, check) == [[]] * 3


@by_hooks
@pytest.mark.parametrize("frozen", [False, True])
def test_a_write_in_forward(on_ranks, stage, frozen):
    def check(comm):
        for write in ROUTES:
            alone = new_net(frozen)
            for layer in alone[::2]:
                layer.register_forward_pre_hook(lambda part, _, write=write: write(part.weight))
            model = training.ShardedDataParallel(copy.deepcopy(alone), comm, stage=stage)
            for _ in range(2):
                step(comm, model, alone)
            assert_alike(model, alone)

    on_ranks(2, check)


@by_hooks
def test_a_write_is_seen_by_a_second_use_and_one_in_backward_is_kept(on_ranks, stage):
    def check(comm):
        torch.manual_seed(0)
        layer = nn.Linear(5, 5).double()
        layer.register_forward_pre_hook(lambda part, _: through_data(part.bias.data.add_(0.03)))
        alone = nn.Sequential(layer, nn.Tanh(), layer)
        net = copy.deepcopy(alone)
        for each in (net, alone):
            weight = each[0].weight
            weight.register_hook(lambda _, weight=weight: new_data(weight))
        model = training.ShardedDataParallel(net, comm, stage=stage)
        step(comm, model, alone)
        assert_alike(model, alone)

    on_ranks(2, check)


def writes_between_steps(comm, wrap):
    """To the shards and, where it can be read, to the whole; after training and evaluating."""
    alone = new_net(frozen=True)
    model = wrap(copy.deepcopy(alone), comm)
    for write in ROUTES:
        step(comm, model, alone)
        for _ in range(2):
            for param in (*model.parameters(), *alone.parameters()):
                write(param)
            assert_alike(model, alone)
        for ours, theirs in zip(model.module.parameters(), alone.parameters(), strict=True):
            try:
                write(ours)
            except RuntimeError as error:
                assert model.stage == 3 and "is sharded" in str(error)
            else:
                write(theirs)
        torch.testing.assert_close(model.full_state_dict(), alone.state_dict())
        assert_alike(model, alone)


@by_hooks
def test_a_write_between_steps(on_ranks, stage):
    on_ranks(3, writes_between_steps, partial(training.ShardedDataParallel, stage=stage))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"stage": 2}, {"stage": 3, "keep": "*.weight"}])
def test_a_write_between_steps_of_a_compiled_model(on_ranks, options):
    on_ranks(2, writes_between_steps, partial(training.compile, **options))


class Writing(nn.Linear):
    def forward(self, x):
        self.write(self.weight)
        return super().forward(x)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_compiled_forward_that_writes_is_refused(on_ranks, stage, frozen):
    def check(comm):
        renorm = partial(nn.functional.embedding, torch.tensor([0]), max_norm=0.1)
        outcomes = []
        for write in (*ROUTES, renorm):
            net = Writing(5, 2).double().requires_grad_(not frozen)
            net.write, before = write, copy.deepcopy(net.state_dict())
            model = training.compile(net, comm, stage=stage)
            try:
                model(X)
            except RuntimeError as error:
                outcomes.append("ShardedDataParallel(model.module" in str(error))
            else:
                outcomes.append(f"{write} ran")
            torch.testing.assert_close(model.full_state_dict(), before)
        return outcomes

    assert on_ranks(1, check) == [[True] * 5]


@by_hooks
def test_swapping_in_other_weights_and_back(on_ranks, stage):
    def check(comm):
        alone = new_net()
        model = training.ShardedDataParallel(copy.deepcopy(alone), comm, stage=stage)
        params = [*model.parameters(), *alone.parameters()]
        kept = [param.data for param in params]
        for values in ([each * 0.5 for each in kept], kept):
            for param, value in zip(params, values, strict=True):
                param.data = value
            assert_alike(model, alone)
        step(comm, model, alone)
        assert_alike(model, alone)

    on_ranks(2, check)


@by_hooks
def test_one_rank_writes_for_all_and_a_clash_is_reported(on_ranks, stage):
    def check(comm):
        alone = new_net(frozen=True)
        model = training.ShardedDataParallel(copy.deepcopy(alone), comm, stage=stage)
        with warnings_given() as calm:
            with model.gathered() as net:
                for each in [alone, net][: 2 if comm.rank == 0 else 1]:
                    each[0].weight.data[-1] = 7
            if stage == 2:
                for each in [alone, net][: 2 if comm.rank == 1 else 1]:
                    each[0].bias.data.fill_(0.1)
            assert_alike(model, alone)
        with pytest.warns(UserWarning, match=r"different values .* of 2\.bias"), model.gathered():
            net[2].bias.data.fill_(comm.rank)
        return calm, model(X).tolist()

    first, second = on_ranks(2, check)
    assert first == second and not first[0]


@by_hooks
def test_what_no_shard_could_follow_is_refused(on_ranks, stage):
    def check(comm):
        alone = new_net()
        model = training.ShardedDataParallel(copy.deepcopy(alone), comm, stage=stage)
        with (
            pytest.raises(RuntimeError, match=r"2\.bias .* cannot become"),
            model.gathered() as net,
        ):
            net[2].bias.data = torch.zeros(3).double()
        shard, bias = next(model.parameters()), net[2].bias
        kept, shard.data = shard.data, alone[0].weight.data
        with pytest.raises(RuntimeError, match=r"shard of 0\.weight .* load_full_state_dict"):
            model(X)
        shard.data, net[2].bias = kept, nn.Parameter(torch.zeros(2).double())
        with pytest.raises(RuntimeError, match=r"2\.bias was put into the module after"):
            model(X)
        net[2].bias = bias
        assert_alike(model, alone)

    on_ranks(2, check)


def test_a_tracked_write_to_a_weight_that_backward_needs_is_an_error_as_in_torch(on_ranks):
    def check(comm):
        net = new_net()
        net[2].register_forward_hook(lambda part, *_: in_place(part.weight))
        loss = training.ShardedDataParallel(net, comm, stage=3)(X).sum()
        with pytest.raises(RuntimeError, match=r"2\.weight that the gradient needs"):
            loss.backward()

    on_ranks(2, check)
