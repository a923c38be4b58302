"""Faults in mid-step, and mistakes that would otherwise crash or train something else."""

import copy

import pytest
import torch
import zero_support as zero
from torch import nn
from zero_support import Trainer, assert_same_state

import collab
from collab.training import OneBitAdam, ShardedDataParallel, ShardedOptimizer

by_hooks = pytest.mark.parametrize("stage", [2, 3])


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_fault_on_one_rank_costs_only_that_step(cluster, stage, error):
    def start(comm):
        zero.kept = Trainer(comm, stage)
        zero.kept.train(1)

    def fail(comm, where):
        def strike(*_):
            if comm.rank == 2:
                raise error

        trainer, hooks = zero.kept, []
        trainer.optimizer.zero_grad()
        with trainer.model.no_sync():
            trainer.loss().backward()
        if where == "forward":
            hooks.append(trainer.module.down.register_forward_pre_hook(strike))
        if where == "backward":
            hooks.append(trainer.module.up.weight.register_hook(strike))
        try:
            loss = trainer.loss()
            if where == "loss":
                strike()
            loss.backward()
            strike()
            if stage > 1:
                trainer.model.clip_grad_norm_(1.0)
            trainer.optimizer.step()
        finally:
            for hook in hooks:
                hook.remove()

    def finish(comm):
        alone, trainer = Trainer(comm, None), vars(zero).pop("kept")
        alone.train(trainer.steps)
        assert_same_state(trainer.state(), alone.state())

    cluster.run(start)
    for where in ("forward", "loss", "backward", "before the update"):
        with pytest.raises((collab.RankError, KeyboardInterrupt), match=error.__name__):
            cluster.run(fail, where)
        cluster.run(lambda comm: zero.kept.train(1))
    cluster.run(finish)


@by_hooks
def test_a_fault_that_is_caught_leaves_the_gradients_as_they_were(on_ranks, stage):
    def check(comm):
        trainer = Trainer(comm, stage)
        trainer.loss(0, 2).backward()
        with trainer.module.up.weight.register_hook(lambda _: 1 / 0):
            loss = trainer.loss(1, 2)
            with pytest.raises(ZeroDivisionError):
                loss.backward(retain_graph=True)
        with pytest.raises(RuntimeError, match="must begin with a new forward"):
            loss.backward()
        with pytest.raises(IndexError):
            trainer.model(torch.tensor([[99]]))
        trainer.loss(1, 2).backward()
        trainer.optimizer.step()
        alone = Trainer(comm, None)
        alone.train(1)
        assert_same_state(trainer.state(), alone.state())

    on_ranks(2, check)


def test_ranks_that_take_different_paths_at_stage_3_are_told_so(on_ranks):
    class Either(nn.ModuleList):
        def forward(self, x, which):
            return self[which](x)

    def diverge(comm):
        model = ShardedDataParallel(Either([nn.Linear(2, 2), nn.Linear(2, 2)]), comm, stage=3)
        model(torch.ones(2), comm.rank)

    with pytest.raises(collab.RankError, match=r"(?s)0\.weight.*1\.weight.*Stage 2 lets them"):
        on_ranks(2, diverge)


def test_stage_1_refuses_gradients_that_were_not_averaged(on_ranks):
    def check(comm):
        params = [nn.Parameter(torch.ones(3)) for _ in range(2)]
        optimizer = ShardedOptimizer(params, comm, torch.optim.SGD)
        params[comm.rank].grad = torch.ones(3)
        with pytest.raises(collab.MismatchError, match="1 gradients"):
            optimizer.step()
        return [param.tolist() for param in params]

    assert on_ranks(2, check) == [[[1, 1, 1]] * 2] * 2


@by_hooks
def test_parameters_that_are_not_here_cannot_be_read(on_ranks, stage):
    def check(comm):
        trainer = Trainer(comm, stage)
        trainer.train(1)
        net, model = trainer.module, trainer.model
        assert net.up.weight.shape == (4801, 7)
        assert "sharded parameter" in repr(net.up.weight)
        for read in (net.up.weight.sum, net.state_dict, lambda: net(torch.tensor([[1]]))):
            with pytest.raises(RuntimeError, match=r"with model\.gathered\(\)"):
                read()
        expected = model.full_state_dict()
        with model.gathered():
            views, array, twin = net.state_dict(), net.up.bias.detach().numpy(), copy.deepcopy(net)
        torch.testing.assert_close(views, expected)
        assert array.tolist() == expected["up.bias"].tolist()
        with model.gathered(), torch.no_grad():
            net.up.bias.fill_(3)
            twin.up.bias.fill_(3)
        codes = torch.tensor([[1, 2]])
        torch.testing.assert_close(model(codes), twin(codes))

    on_ranks(2, check)


def test_a_change_between_forward_and_backward_is_caught(on_ranks):
    def check(comm):
        model = ShardedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), comm, stage=3)
        for changed, words in (("output", "a tensor"), ("shard", "parameter 0.weight")):
            output = model(torch.ones(1, 2, requires_grad=True))
            (output if changed == "output" else next(model.parameters())).detach().add_(1)
            with pytest.raises(RuntimeError, match=f"{words} that the gradient needs"):
                output.sum().backward()

    on_ranks(2, check)


@by_hooks
def test_wrapping_again_and_closing_lose_nothing(on_ranks, stage):
    def check(comm):
        trainer = Trainer(comm, stage)
        trainer.train(1)
        expected, net = trainer.model.full_state_dict(), trainer.module
        newer = ShardedDataParallel(net, comm, stage=5 - stage)
        with pytest.raises(RuntimeError, match="wrapped again"):
            trainer.loss()
        newer.close()
        torch.testing.assert_close(net.state_dict(), expected, rtol=0, atol=0)
        sent = comm.bytes_sent
        net(torch.tensor([[1]])).sum().backward()
        assert net.up.weight.grad.shape == (4801, 7) and comm.bytes_sent == sent

    on_ranks(2, check)


def test_bad_arguments(on_ranks):
    def check(comm):
        net, aliased = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        aliased[1].weight.data = aliased[0].weight.data
        for module, options, words in [
            (net, {"stage": 1}, "stage 1 is ShardedOptimizer"),
            (net, {"stage": "3"}, "stage must be 2 or 3"),
            (net, {"prefetch": -1}, "prefetch must be"),
            (net, {"stage": 2, "symmetric": True}, "stage 3"),
            (net.parameters(), {}, "must be a plain torch.nn.Module"),
            (nn.ReLU(), {}, "no parameters"),
            (nn.LazyLinear(2), {}, "lazy module"),
            (nn.Linear(2, 2, device="meta"), {}, "meta device"),
            (aliased, {}, "0.weight and 1.weight .* same memory"),
        ]:
            with pytest.raises((TypeError, ValueError), match=words):
                ShardedDataParallel(module, comm, **{"stage": 3} | options)
        model = ShardedDataParallel(net, comm, stage=3)
        for mistake, words in [
            (lambda: ShardedOptimizer(net.parameters(), torch.optim.Adam, comm), "communicator"),
            (lambda: ShardedOptimizer(net.parameters(), comm, torch.optim.LBFGS), "whole tensors"),
            (lambda: ShardedOptimizer(net.parameters(), comm, torch.optim.SGD), "sharded already"),
            (
                lambda: ShardedOptimizer(model.parameters(), comm, torch.optim.SGD),
                "a shard already",
            ),
            (lambda: OneBitAdam(model.parameters(), comm, freeze_step=1), "cannot be paired"),
            (lambda: model.clip_grad_norm_(-1), "max_norm must be"),
            (lambda: copy.deepcopy(model), "full_state_dict"),
            (model.half, "before it is sharded"),
        ]:
            with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
                mistake()

    on_ranks(2, check)
