"""Full state dicts: resuming on other rank counts and stages, and refusing the wrong ones."""

import copy
from pathlib import Path

import pytest
import torch
import zero_support as zero
from torch import nn
from training_support import through_a_file
from zero_support import Trainer, assert_same_state

from collab import training


def trained(comm, stage, steps, start=None):
    trainer = Trainer(comm, stage, seed=0 if start is None else 7)
    if start is not None:
        trainer.load(start)
    trainer.train(steps)
    return trainer.state()


def test_resuming_on_other_rank_counts_and_stages(on_ranks):
    state = None
    for n, stage in [(4, 3), (3, 3), (2, 1), (3, 1), (4, 2), (1, 2), (1, None), (2, 3)]:
        state = through_a_file(on_ranks(n, trained, stage, 1, state)[-1])
    assert_same_state(state, on_ranks(1, trained, None, 8)[0])


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_resuming_on_the_same_ranks_is_exact(on_ranks, stage):
    def check(comm):
        resumed = trained(comm, stage, 2, trained(comm, stage, 1))
        assert_same_state(resumed, trained(comm, stage, 3), tolerance=0)

    on_ranks(3, check)


def test_a_checkpoint_of_version_1_loads(on_ranks):
    def check(comm, saved):
        def start():
            return nn.Parameter(torch.arange(5.0))

        def step(optimizer, param):
            param.grad = param.detach() - 1
            optimizer.step()

        plain, sharded = start(), start()
        reference = torch.optim.Adam([plain], lr=0.1)
        step(reference, plain)
        optimizer = training.ShardedOptimizer([sharded], comm, torch.optim.Adam)
        optimizer.load_state_dict(saved)
        sharded.data.copy_(plain.data)
        step(reference, plain)
        step(optimizer, sharded)
        torch.testing.assert_close(sharded, plain)

    on_ranks(2, check, torch.load(Path(__file__).with_name("zero_version_1.pt")))


@pytest.mark.parametrize("stage", [2, 3])
def test_inside_another_module_with_batch_norm(on_ranks, stage):
    def check(comm):
        def kind():
            return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5))

        plain = nn.Sequential(zero.new_model(kind, seed=1))
        plain(torch.randn(4, 3).double())
        outer = nn.Sequential(training.ShardedDataParallel(zero.new_model(kind), comm, stage=stage))
        outer.load_state_dict(plain.state_dict())
        torch.testing.assert_close(outer.state_dict(), plain.state_dict())
        x = torch.randn(2, 3).double()
        torch.testing.assert_close(outer.eval()(x), plain.eval()(x))

    on_ranks(2, check)


def test_a_wrong_checkpoint_is_refused_and_changes_nothing(on_ranks):
    def check(comm):
        trainer = Trainer(comm, 3)
        trainer.train(1)
        before, other = trainer.state(), trained(comm, 2, 2)
        model, optimizer = trainer.model, trainer.optimizer
        weights, moments = other["model"], other["optimizer"]
        short = copy.deepcopy(moments)
        short["state"][max(short["state"])]["exp_avg"] = torch.zeros(2)
        for state, words in [
            (weights | {"tied.bias": torch.zeros(3)}, r"tied.bias has shape \(3,\).*\(11,\)"),
            (weights | {"tied.bias": [1]}, "tied.bias in the checkpoint is a list"),
            (other, "lacks 'offset'.* holds 'model'"),
            ("model.pt", "a dict of tensors, not a str"),
        ]:
            with pytest.raises((TypeError, ValueError), match=words):
                model.load_full_state_dict(state)
        for state, words in [
            (weights, "not the state of an optimizer"),
            (short, r"exp_avg of .* has shape \(2,\)"),
            (moments | {"collab": moments["collab"] | {"version": 2}}, "format version 2"),
            (moments | {"collab": moments["collab"] | {"optimizer": "SGD"}}, "by SGD, not AdamW"),
            (moments | {"param_groups": [{"params": [0]}]}, r"groups have \[1\] parameters"),
            (optimizer.state_dict(), "one rank's shards"),
        ]:
            with pytest.raises(ValueError, match=words):
                model.load_full_optimizer_state_dict(optimizer, state)
        with pytest.raises(ValueError, match="not made from this model's parameters"):
            model.full_optimizer_state_dict(zero.adam(trainer.module.parameters()))
        assert_same_state(trainer.state(), before, tolerance=0)

    on_ranks(2, check)
