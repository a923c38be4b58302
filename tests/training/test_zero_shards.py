"""What scripts and optimizers commonly do with `parameters()`: right on shards, or a warning."""

import copy
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, parameters_to_vector
from training_support import through_a_file, warnings_given
from zero_support import Trainer, assert_same_state

from collab import training

by_hooks = pytest.mark.parametrize("stage", [2, 3])


def with_gradient(comm, gradient=(3.0, 4.0), stage=3, wrap=training.ShardedDataParallel):
    net = nn.Linear(2, 1, bias=False)
    nn.init.ones_(net.weight)._no_weight_decay = True
    model = wrap(net, comm, stage=stage)
    model(torch.tensor(gradient)).sum().backward()
    return model, next(model.parameters())


@pytest.mark.parametrize(
    "wrap", [training.ShardedDataParallel, pytest.param(training.compile, marks=pytest.mark.slow)]
)
def test_torchs_clipping_sees_the_whole_gradient(on_ranks, wrap):
    def check(comm):
        model, shard = with_gradient(comm, wrap=wrap)
        whole = nn.Parameter(torch.zeros(1))
        whole.grad = torch.tensor([12.0])
        with warnings_given() as warned:
            norms = [
                clip_grad_norm_([whole, shard], 99),
                clip_grad_norm_(model.parameters(), 99, "inf", foreach=False),
                nn.utils.get_total_norm([shard.grad], 1),
                clip_grad_norm_(model.parameters(), 1),
            ]
            assert [norm.item() for norm in norms] == [13, 4, 7, 5]
        return shard.grad.item(), warned

    assert on_ranks(2, check) == [(pytest.approx(0.6), []), (pytest.approx(0.8), [])]


@by_hooks
@pytest.mark.parametrize(
    "wrap", [training.ShardedDataParallel, pytest.param(training.compile, marks=pytest.mark.slow)]
)
def test_clipping_and_apply_reach_the_shards_from_the_inner_module(on_ranks, stage, wrap):
    def check(comm):
        model, shard = with_gradient(comm, stage=stage, wrap=wrap)
        norm = clip_grad_norm_(model.module.parameters(), 1).item()
        model.apply(lambda layer: nn.init.constant_(layer.weight, 7))
        assert list(model.modules()) == [model.module]
        return norm, shard.grad.item(), model.full_state_dict()["weight"].tolist()

    assert on_ranks(2, check) == [(5, pytest.approx(g), [[7, 7]]) for g in (0.6, 0.8)]


@by_hooks
@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_on_all_ranks(on_ranks, stage, fused):
    def check(comm):
        model, shard = with_gradient(comm, stage=stage)
        optimizer = torch.optim.SGD(model.parameters(), lr=1, fused=fused)
        scaler, seen = torch.amp.GradScaler("cpu", init_scale=8), []
        for x in ([1.0, 1e38], [1.0, 1.0]):
            optimizer.zero_grad()
            scaler.scale(model(torch.tensor(x)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            seen.append((shard.item(), scaler.get_scale()))
        return seen

    assert on_ranks(2, check) == [[(1, 4), (0, 4)]] * 2


class Lamb(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            param -= param.data.pow(2).sum().sqrt() * param.grad


def decay_groups(params, is_matrix):
    params = list(params)
    groups = [{"params": [p for p in params if is_matrix(p)], "weight_decay": 0.5}]
    groups += [{"params": [p for p in params if not is_matrix(p)], "weight_decay": 0}]
    return torch.optim.AdamW(groups, lr=1)


def test_code_that_takes_a_piece_for_the_whole_is_warned(on_ranks):
    def check(comm):
        model, p = with_gradient(comm)
        for mistake, words in [
            (lambda: decay_groups([p], lambda p: p.ndim >= 2), "full_shape"),
            (lambda: p.dim(), "full_shape"),
            (lambda: decay_groups([p], lambda p: len(p.shape) > 1).step(), "groups is empty"),
            (lambda: p.grad.data.norm(2), r"norm\(\) of a shard"),
            (lambda: torch.norm(p.grad.detach()), r"norm\(\) of a shard"),
            (lambda: torch.linalg.norm(parameters_to_vector([p])), r"norm\(\) of a shard"),
            (lambda: torch.cat([p.grad.flatten()]).abs().max(), r"max\(\) of a shard"),
            (lambda: torch.isfinite(p.grad).all(), r"all\(\) of a shard"),
            (lambda: sum(g.square().sum() for g in [p.grad]) ** 0.5, "a sum of a shard"),
            (lambda: f"{(p == 0).sum():d}", "a sum of a shard"),
            (lambda: np.linalg.norm(p.grad), "NumPy's view of a shard"),
            (lambda: p.detach().cpu().numpy(), "NumPy's view of a shard"),
            (lambda: p.grad.square().sum().numpy(), "a sum of a shard"),
            (lambda: sum(each.numel() for each in model.parameters()), "full_shape.numel"),
            (lambda: p.grad.nelement(), "full_shape.numel"),
            (lambda: Lamb([p]).step(), "each element by itself"),
            (lambda: nn.init.normal_(p), "same seed"),
            (lambda: p.register_hook(print), "never sees it"),
            (lambda: comm.allreduce(p.grad, "mean"), "combines different pieces"),
        ]:
            with pytest.warns(UserWarning, match=words) as caught:
                mistake()
            assert caught[0].filename == __file__
        with pytest.warns(UserWarning, match="counts only"):
            assert p.numel() == 1
        with pytest.raises(ValueError, match="Adafactor needs whole tensors"):
            torch.optim.Adafactor(model.parameters()).step()

    on_ranks(2, check)


def test_code_that_is_right_on_a_piece_is_left_in_peace(on_ranks):
    def check(comm):
        model, p = with_gradient(comm)
        with warnings_given() as warned:
            assert (p.shape, len(p), p.full_shape, p._no_weight_decay) == ((1,), 1, (1, 2), True)
            assert comm.allreduce(sum(g.square().sum() for g in [p.grad])).sqrt().item() == 5
            assert comm.allgather(p.grad).norm() == 5
            assert p.new_ones(4).norm() == torch.ones(4).double().to(p).norm() == 2
            assert p.grad.as_subclass(torch.Tensor).norm() == 3 + comm.rank
            assert torch.max(p.grad, torch.zeros(1)).tolist() == p.grad.tolist()
            assert p.grad.as_subclass(torch.Tensor).numpy() == 3 + comm.rank
            assert sum(each.full_shape.numel() for each in model.parameters()) == 2
            assert p.nbytes == 4
            assert "Parameter containing" in repr(p) and repr(p.grad).startswith("tensor(")
            saved = [*through_a_file([p, p.grad]), copy.deepcopy(p), nn.Parameter(p.detach())]
            assert [type(each) for each in saved[:3]] == [nn.Parameter, torch.Tensor, nn.Parameter]
            nn.utils.clip_grad_value_(model.parameters(), 0)
            decay_groups([p], lambda p: len(p.full_shape) >= 2).param_groups.pop()
            torch.optim.AdamW([p], lr=1, weight_decay=0.5, foreach=True).step()
        return model.full_state_dict()["weight"].tolist(), warned

    assert on_ranks(2, check) == [([[0.5, 0.5]], [])] * 2


@by_hooks
def test_a_penalty_on_the_shards_with_no_sync(on_ranks, stage):
    def check(comm):
        trainers = Trainer(comm, None), Trainer(comm, stage)
        with warnings_given() as warned:
            for trainer in trainers:
                model = trainer.model
                for part in range(3):
                    with model.no_sync() if trainer.stage and part < 2 else nullcontext():
                        loss = trainer.loss(part % 2, 2)
                        if part == 1:
                            trainer.optimizer.zero_grad(set_to_none=False)
                        (loss + sum(p.pow(2).sum() for p in model.parameters())).backward()
                trainer.optimizer.step()
        assert_same_state(*(trainer.state() for trainer in trainers))
        return warned

    assert on_ranks(2, check) == [[]] * 2


def test_an_optimizer_refuses_another_ranks_own_state(on_ranks):
    def save(comm):
        optimizer = torch.optim.Adam(with_gradient(comm)[0].parameters())
        optimizer.step()
        return optimizer.state_dict()

    def load(comm, states):
        model, _ = with_gradient(comm)
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.load_state_dict(states[1 - comm.rank])
        with pytest.raises(RuntimeError, match=f"of rank {1 - comm.rank} of 2.*full_optimizer"):
            optimizer.step()
        optimizer.load_state_dict(states[comm.rank])
        optimizer.step()
        return model.full_optimizer_state_dict(optimizer)["param_groups"]

    first, second = on_ranks(2, load, on_ranks(2, save))
    assert first == second == torch.optim.Adam([torch.ones(1)]).state_dict()["param_groups"]


class Stateful(nn.BatchNorm1d):
    def get_extra_state(self):
        return {"seen": self.seen}


@by_hooks
def test_full_states_are_rank_0s_in_all_that_is_not_sharded(on_ranks, stage):
    def check(comm):
        net = Stateful(2)
        net.register_buffer("graph", torch.eye(2 + comm.rank).to_sparse())
        model = training.ShardedDataParallel(net, comm, stage=stage)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1 + comm.rank)
        model(torch.tensor([[1.0, 2], [3, 8]]) + 10 * comm.rank).square().sum().backward()
        if comm.rank == 0:
            optimizer.step()
        net.seen = comm.rank
        state = model.full_state_dict(), model.full_optimizer_state_dict(optimizer)
        return repr(state), state[0]["running_mean"].tolist(), net.running_mean.tolist()

    first, second = on_ranks(2, check)
    assert first[0] == second[0]
    assert second[1] == first[2] == pytest.approx([0.2, 0.5]) != second[2]


@pytest.mark.parametrize("same_norm", [False, True])
def test_stage_1_averages_gradients_that_nobody_has(on_ranks, same_norm):
    def check(comm):
        alone, trainer = Trainer(comm, None), Trainer(comm, 1)
        trainer.model.close()
        trainer.model = trainer.module
        if same_norm:
            param = nn.Parameter(torch.zeros(2000))
            param.grad = torch.eye(2000)[1500 + comm.rank] * 3
            training.ShardedOptimizer([param], comm, partial(torch.optim.SGD, lr=1)).step()
            assert param[1499:1504].tolist() == [0, -1, -1, -1, 0]
        else:
            for each in (alone, trainer):
                each.train(3)
            assert_same_state(trainer.state(), alone.state())

    on_ranks(3, check)
