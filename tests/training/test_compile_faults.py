"""What `training.compile` says to mistakes, and that the model lives on after them."""

import copy

import pytest
import torch
from graph_support import chain, gathered_now, step
from torch import nn

import collab
from collab import training


class Odd(nn.Module):
    def __init__(self, twist):
        super().__init__()
        self.a, self.b, self.twist, self.calls = chain(1)[0], chain(2)[2], twist, 0

    def forward(self, x):
        return self.twist(self, x)


def branching(model, x):
    if x.sum() > 0:
        return model.a(x)
    return model.b(x)


def clamping(model, x):
    with torch.no_grad():
        model.a.weight.clamp_(-0.1, 0.1)
    return model.a(x)


def test_an_untraceable_model_is_explained_and_hooks_take_it_over(on_ranks):
    def run(comm):
        plain, x = Odd(branching), torch.ones(2, 8)
        model = training.compile(copy.deepcopy(plain), comm, stage=3)
        with pytest.raises(RuntimeError) as failure:
            model(x)
        model = training.ShardedDataParallel(model.module, comm, stage=3)
        with torch.no_grad():
            torch.testing.assert_close(model(x), plain(x))
        return str(failure.value)

    for message in on_ranks(2, run):
        assert message.startswith("Odd cannot be traced as one graph: Data-dependent branching")
        assert "in branching: if x.sum() > 0:" in message
        assert message.endswith("ShardedDataParallel(model.module, comm, stage=3)")


@pytest.mark.slow
def test_what_would_touch_a_released_parameter_is_refused(on_ranks):
    def run(comm):
        x = torch.ones(2, 8)
        for module, given, words in [
            (Odd(clamping), x, "changes a.weight in place"),
            (Odd(lambda model, x: (model.a(x), model.b.weight[0])), x, "a view of b.weight"),
            (Odd(lambda model, x: model.c(x)), x, "forward raises AttributeError"),
            (chain(), torch.ones(2, 7), "same reduction dim"),
        ]:
            before = copy.deepcopy(module.state_dict())
            model = training.compile(module, comm, stage=3)
            with pytest.raises(RuntimeError, match=words):
                model(given).sum().backward()
            torch.testing.assert_close(model.full_state_dict(), before)
        with torch.compiler.set_stance("force_eager"), pytest.raises(RuntimeError, match="off"):
            model(x)

    on_ranks(1, run)


@pytest.mark.slow
def test_ranks_with_different_graphs_are_told(on_ranks):
    def run(comm):
        twists = [lambda m, x: m.a(m.b(x)), lambda m, x: m.b(m.a(x))]
        model = training.compile(Odd(twists[comm.rank]), comm, stage=3)
        with pytest.raises(collab.MismatchError, match="same parameters in the same order"):
            step(model)

    on_ranks(2, run)


@pytest.mark.slow
def test_training_goes_on_after_a_rank_fails_between_forward_and_backward(cluster):
    def fail(comm):
        model = comm.model = training.compile(chain(), comm, stage=3)
        step(model)
        comm.expected = [shard.grad.clone() for shard in model.parameters()]
        model.zero_grad()
        loss = model(torch.ones(4, 8)).sum()
        if comm.rank == 1:
            raise ZeroDivisionError
        loss.backward()

    def go_on(comm):
        model, expected = vars(comm).pop("model"), vars(comm).pop("expected")
        assert gathered_now(model) == []
        assert [shard.grad for shard in model.parameters()] == [None] * 3
        step(model)
        torch.testing.assert_close([shard.grad for shard in model.parameters()], expected)

    with pytest.raises(collab.RankError, match="ZeroDivisionError"):
        cluster.run(fail)
    cluster.run(go_on)


def test_only_backward_adds_gradients_and_none_gets_past_the_graph(on_ranks):
    def run(comm):
        plain, x = chain(1), torch.ones(2, 8, requires_grad=True)
        model = training.compile(copy.deepcopy(plain), comm, stage=2)
        loss = model(x).sum()
        with pytest.raises(RuntimeError, match="is sharded"):
            model.module[0].weight.norm()
        expected = torch.autograd.grad(plain(x).sum(), x)
        torch.testing.assert_close(torch.autograd.grad(loss, x), expected)
        return [shard.grad for shard in model.parameters()]

    assert on_ranks(1, run) == [[None]]


def test_bad_options_are_named_before_the_module_is_touched(on_ranks):
    def run(comm):
        module = chain()
        for options, kind, words in [
            ({"stage": 1}, ValueError, "stage 1 is ShardedOptimizer"),
            ({"prefetch_bytes": -1}, ValueError, "prefetch_bytes: -1 is not a size"),
            ({"keep_bytes": "much"}, ValueError, "keep_bytes: 'much'"),
            ({"free_activation_bytes": True}, ValueError, "free_activation_bytes: True"),
            ({"keep": ["2.wieght"]}, ValueError, "closest are 2.weight"),
            ({"keep": module[0].weight}, TypeError, "keep takes names"),
        ]:
            with pytest.raises(kind, match=words):
                training.compile(module, comm, **{"stage": 3, **options})
        with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
            training.compile(torch.sin, comm, stage=3)
        return module(torch.ones(8)).shape

    assert on_ranks(1, run) == [(8,)]
