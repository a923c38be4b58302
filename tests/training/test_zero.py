"""Every ZeRO stage against one process that trains on the whole batch."""

import copy
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import zero_support as zero
from torch import nn
from torch.utils.checkpoint import checkpoint
from zero_support import Trainer, assert_same_state, check_against_one_process

import collab
from collab import training

each_stage = pytest.mark.parametrize("stage", [1, 2, 3])
by_hooks = pytest.mark.parametrize("stage", [2, 3])


@each_stage
@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_matches_one_process_with_clipping(on_ranks, stage, n):
    norms = on_ranks(n, check_against_one_process, stage, how={"clip": (0.05,)})[0]
    assert min(norms) > 0.05  # so the clipping took effect


@by_hooks
@pytest.mark.parametrize("norm_type", [1, float("inf")])
def test_clipping_by_other_norms(on_ranks, stage, norm_type):
    on_ranks(2, check_against_one_process, stage, how={"clip": (0.01, norm_type)})


@by_hooks
@pytest.mark.parametrize("no_sync", [False, True])
def test_accumulation(on_ranks, stage, no_sync):
    on_ranks(3, check_against_one_process, stage, how={"parts": 2, "no_sync": no_sync})


@by_hooks
@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_on_the_module_trains_as_on_the_optimizer(on_ranks, stage, set_to_none):
    def check(comm):
        trainers = Trainer(comm, None), Trainer(comm, stage)
        for trainer in trainers:
            trainer.optimizer.zero_grad = partial(trainer.module.zero_grad, set_to_none)
            trainer.train(3, parts=2, no_sync=trainer.stage is not None)
        assert_same_state(*(trainer.state() for trainer in trainers))

    on_ranks(2, check)


@by_hooks
def test_zero_grad_on_a_layer_or_a_copy_clears_no_more_than_that(on_ranks, stage):
    def check(comm):
        trainer = Trainer(comm, stage)
        trainer.loss().backward()
        shards = dict(trainer.model.named_parameters())
        filled = {name for name, shard in shards.items() if shard.grad is not None}
        with trainer.model.gathered() as net:
            copied = copy.deepcopy(net.down)
        copied.weight.grad = torch.ones_like(copied.weight)
        copied.zero_grad()
        assert copied.weight.grad is None
        trainer.module.up.zero_grad()
        assert {name for name in filled if shards[name].grad is None} == {"up.weight", "up.bias"}
        trainer.model.close()
        assert not any("zero_grad" in vars(part) for part in trainer.module.modules())

    on_ranks(2, check)


@pytest.mark.parametrize("options", [{"prefetch": 0}, {"prefetch": 50}, {"symmetric": True}])
def test_options_of_stage_3_keep_the_values(on_ranks, options):
    on_ranks(3, check_against_one_process, 3, **options)


class Unseen(torch.optim.SGD):
    """Updates through `.data`, which leaves the version counters alone."""

    def step(self):
        for param in self.param_groups[0]["params"]:
            if param.grad is not None:
                param.data -= 0.1 * param.grad


@each_stage
def test_other_optimizers(on_ranks, stage):
    def check(comm):
        for optimizer in (
            partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
            partial(torch.optim.Adam, eps=1e-3, fused=True),
            Unseen,
        ):
            check_against_one_process(comm, stage, optimizer=optimizer)

    on_ranks(2, check)


@dataclass
class Output:
    scores: torch.Tensor


class Saving(nn.Module):
    """Each way of changing what autograd saves, around a layer that is used twice."""

    def __init__(self, how):
        super().__init__()
        self.how = how
        self.embedding, self.head = nn.Embedding(zero.WORDS, 5), nn.Linear(5, zero.WORDS)
        frozen = nn.LayerNorm(5).requires_grad_(False)
        self.block = nn.Sequential(nn.Linear(5, 5), frozen, nn.LayerNorm(5), nn.Tanh())
        self.recurrent = nn.GRU(5, 5, batch_first=True)

    def forward(self, codes):
        x = self.recurrent(self.embedding(codes))[0]
        for _ in range(2):
            if self.how == "on_cpu":
                with torch.autograd.graph.save_on_cpu():
                    x = self.block(x)
            else:
                x = checkpoint(self.segment, x, use_reentrant=self.how == "reentrant")
        return self.head(x)

    def segment(self, x):
        return self.block(x @ self.block[0].weight.detach())


@by_hooks
@pytest.mark.parametrize("how", ["checkpoint", "reentrant", "on_cpu"])
def test_activation_checkpoints_and_saving_hooks(on_ranks, stage, how):
    on_ranks(2, check_against_one_process, stage, partial(Saving, how))


@by_hooks
def test_a_checkpoint_around_the_whole_model_and_a_gradient_penalty(on_ranks, stage):
    def gradients(model, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (slope.square().sum() + checkpoint(model, x, use_reentrant=False).sum()).backward()
        return [param.grad.flatten() for param in model.parameters()]

    def check(comm):
        def kind():
            return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))

        model = training.ShardedDataParallel(zero.new_model(kind), comm, stage=stage)
        x = torch.randn(3, 4, dtype=torch.float64)
        expected = [grad.chunk(2)[comm.rank] for grad in gradients(zero.new_model(kind), x)]
        torch.testing.assert_close(gradients(model, x), expected)

    on_ranks(2, check)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(3, 11003) for _ in range(4))

    def forward(self, x, branch):
        return Output(self.branches[branch](x).square().mean())


def test_stage_2_takes_parameters_that_only_some_ranks_use(on_ranks):
    def check(comm):
        alone = zero.new_model(Branches)
        model = training.ShardedDataParallel(zero.new_model(Branches), comm, stage=2)
        optimizers = [zero.adam(each.parameters()) for each in (alone, model)]
        inputs = torch.randn(3, 3, dtype=torch.float64)
        for choices in [(0, 1, 1), (2, 2, 2), (1, 0, 2), (0, 0, 0)]:
            model(inputs[comm.rank], choices[comm.rank]).scores.backward()
            (sum(alone(*pair).scores for pair in zip(inputs, choices, strict=True)) / 3).backward()
            used = [shard.grad is not None for shard in model.parameters()]
            assert used == [branch in choices for branch in range(4) for _ in "wb"]
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(model.full_state_dict(), alone.state_dict())

    on_ranks(3, check)


@by_hooks
def test_thawing_evaluating_and_two_forwards_before_one_backward(on_ranks, stage):
    def run(trainer):
        trainer.train(1)
        with torch.inference_mode():
            seen = trainer.loss().clone()
        dict(trainer.model.named_parameters())["frozen.weight"].requires_grad = True
        trainer.module.twice.weight.requires_grad = False
        trainer.optimizer.zero_grad()
        (trainer.loss(0, 2) + trainer.loss(1, 2)).backward()
        trainer.optimizer.step()
        trainer.train(1)
        return seen

    def check(comm):
        alone, sharded = Trainer(comm, None), Trainer(comm, stage)
        assert comm.allreduce(float(run(sharded)), "mean") == pytest.approx(float(run(alone)))
        assert_same_state(sharded.state(), alone.state())

    on_ranks(2, check)


@by_hooks
def test_mixed_dtypes_sparse_gradients_and_autocast(on_ranks, stage):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(9, 5, sparse=True)
            self.narrow, self.wide = nn.Linear(5, 5).bfloat16(), nn.Linear(5, 3)
            self.counts = nn.Parameter(torch.arange(3), requires_grad=False)

        def forward(self, codes):
            x = self.narrow(self.embedding(codes).bfloat16())
            with torch.autocast("cpu"):
                return self.wide(x) * self.counts

    def check(comm):
        torch.manual_seed(0)
        alone, module = Mixed(), Mixed()
        module.load_state_dict(alone.state_dict())
        model = training.ShardedDataParallel(module, comm, stage=stage)
        for each in (alone, model):
            each(torch.tensor([1, 4, 4])).sum().backward()
            torch.optim.SGD(each.parameters(), lr=0.5).step()
        torch.testing.assert_close(model.full_state_dict(), alone.state_dict())

    on_ranks(2, check)


def test_stage_1_with_groups_a_schedule_and_replaced_data(on_ranks):
    def run(make):
        params = [nn.Parameter(torch.linspace(1, 2, size).double()) for size in (7, 2, 5)]
        optimizer = make([{"params": params[:1], "weight_decay": 0.3}, {"params": params[1:2]}])
        optimizer.add_param_group({"params": params[2:], "lr": 0.5})
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2, 0.3], total_steps=9)

        def closure():
            optimizer.zero_grad()
            loss = sum(param.pow(3).sum() for param in params)
            loss.backward()
            return loss.item()

        losses = []
        for _ in range(4):
            losses.append(optimizer.step(closure))
            schedule.step()
            params[0].data = params[0].data * 0.9
        return losses, params, [state["exp_avg"].numel() for state in optimizer.state.values()]

    def check(comm):
        *got, sizes = run(lambda groups: training.ShardedOptimizer(groups, comm, torch.optim.Adam))
        torch.testing.assert_close(got, run(torch.optim.Adam)[:2])
        assert sizes == [3, 1, 2]

    on_ranks(3, check)


class Stack(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(zero.WORDS, 5), nn.Linear(5, zero.WORDS))


@pytest.mark.slow
def test_over_torch_distributed(cluster):
    def check(comm):
        collab.init_torch()
        over_gloo = collab.from_torch()
        try:
            for stage in (1, 2, 3):
                check_against_one_process(over_gloo, stage, how={"clip": (0.05,), "parts": 2})
            alone, stock = Trainer(comm, None, Stack), Trainer(comm, 1, Stack)
            stock.model.close()
            stock.model = nn.parallel.DistributedDataParallel(stock.module)
            stock.optimizer = training.ShardedOptimizer(stock.model.parameters(), comm, zero.adam)
            for trainer in (alone, stock):
                trainer.train(3)
            assert_same_state(stock.state(), alone.state())
            with pytest.raises(ValueError, match="from_torch"):
                Trainer(over_gloo, 3, symmetric=True)
        finally:
            over_gloo.close()
            torch.distributed.destroy_process_group()

    cluster.run(check)


@pytest.mark.gpu
@each_stage
@pytest.mark.parametrize("transport", ["mpi", "nccl"])
def test_on_gpus(gpu_cluster, stage, transport):
    def check(comm):
        with comm.using(transport):
            check_against_one_process(comm, stage, how={"clip": (0.05,), "parts": 2})
        if stage == 3:
            check_against_one_process(comm, stage, symmetric=True)

    gpu_cluster.run(check)
