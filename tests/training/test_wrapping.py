"""What all wrappers must take: cells that run twice, odd buffers, and changes behind their back."""

from functools import partial

import pytest
import torch
from torch import nn

from collab import training

WRAPPERS = {
    "naive": training.NaiveDataParallel,
    "buckets": training.DataParallel,
    "stage 2": partial(training.ShardedDataParallel, stage=2),
    "stage 3": partial(training.ShardedDataParallel, stage=3),
}
by_hooks = pytest.mark.parametrize("kind", ["stage 2", "stage 3"])


def new_net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))


def train_alike(comm, model, alone, steps=2, dtype=torch.float32):
    x = torch.linspace(-1, 1, 6 * comm.size, dtype=dtype).view(comm.size, 2, 3).to(comm.device)
    for net, batch in ((model, x[comm.rank]), (alone, x)):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for _ in range(steps):
            optimizer.zero_grad()
            net(batch).square().mean().backward()
            optimizer.step()
    with torch.no_grad():
        torch.testing.assert_close(model(x), alone(x))


def test_wrapping_a_wrapper_takes_over_its_module(on_ranks):
    def check(comm):
        model = net = new_net()
        alone = new_net()
        for first in WRAPPERS.values():
            for second in WRAPPERS.values():
                model = second(first(model, comm), comm)
                assert model.module is net
                train_alike(comm, model, alone, steps=1)

    on_ranks(2, check)


@pytest.mark.slow
def test_compiling_a_wrapper_takes_over_its_module(on_ranks):
    def check(comm):
        model = training.DataParallel(net := new_net(), comm)
        for _ in range(2):
            model = training.compile(model, comm, stage=3)
        assert model.module is net
        train_alike(comm, model, new_net())

    on_ranks(2, check)


@pytest.mark.slow
@by_hooks
def test_torch_compile_around_a_sharded_module(on_ranks, kind):
    def check(comm):
        model = torch.compile(WRAPPERS[kind](new_net(), comm), backend="eager")
        train_alike(comm, model, new_net())

    on_ranks(2, check)


def test_stage_3_refuses_compiled_parts(on_ranks):
    def check(comm):
        net = new_net()
        net[0].compile(backend="eager")
        for module in (net, torch.compile(new_net(), backend="eager")):
            with pytest.raises(TypeError, match=r"collab\.training\.compile"):
                WRAPPERS["stage 3"](module, comm)

    on_ranks(2, check)


def test_wrappers_over_different_ranks_are_not_nested(on_ranks):
    def check(comm):
        model, solo = training.DataParallel(new_net(), comm), comm.split(comm.rank)
        for wrap in WRAPPERS.values():
            with pytest.raises(ValueError, match="cannot be nested"):
                wrap(model, solo)
        train_alike(comm, model, new_net())

    on_ranks(2, check)


def test_buffers_of_any_kind(on_ranks):
    def with_buffers(seed):
        net = new_net(seed)
        for name, values in {
            "rotations": torch.randn(3, dtype=torch.cfloat).conj(),
            "expanded": torch.randn(3).expand(2, 3),
            "strided": torch.randn(4, 2)[:, 0],
            "single": torch.randn(4, 2)[:1, 0],
            "scalar": torch.randn(()),
            "empty": torch.randn(0, 2),
            "graph": torch.eye(2 + seed).to_sparse(),
        }.items():
            net.register_buffer(name, values)
        return net

    def check(comm):
        for wrap in WRAPPERS.values():
            model = wrap(with_buffers(comm.rank), comm)
            found, expected = (dict(n.named_buffers()) for n in (model.module, with_buffers(0)))
            assert found.pop("graph").shape == (2 + comm.rank,) * 2
            del expected["graph"]
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
            train_alike(comm, model, new_net())

    on_ranks(2, check)


def test_parameters_that_cannot_be_sent_are_refused_with_their_values_intact(on_ranks):
    def check(comm):
        for values in (torch.ones(3, dtype=torch.cfloat), torch.eye(3).to_sparse()):
            for wrap in WRAPPERS.values():
                net = nn.ParameterList([values.clone()])
                with pytest.raises((TypeError, ValueError), match=r"is complex|is a sparse"):
                    wrap(net, comm)
                torch.testing.assert_close(net[0].detach(), values)

    on_ranks(2, check)


@by_hooks
def test_an_optimizer_of_the_full_parameters_is_refused(on_ranks, kind):
    def check(comm):
        net = new_net()
        early = torch.optim.SGD(net.parameters(), lr=0.1)
        model = WRAPPERS[kind](net, comm)
        model(torch.ones(3)).sum().backward()
        with pytest.raises(RuntimeError, match="make the optimizer after wrapping"):
            early.step()
        train_alike(comm, model, new_net())
        model.close()
        early.step()

    on_ranks(2, check)


@by_hooks
def test_training_goes_on_after_a_parameter_is_given_new_data(on_ranks, kind):
    def check(comm):
        model, alone = WRAPPERS[kind](new_net(), comm), new_net()
        with model.gathered() as net:
            for layer in (net[0], alone[0]):
                layer.weight.data = layer.weight.data.tril()
        train_alike(comm, model, alone)

    on_ranks(2, check)


def test_stage_2_follows_a_module_that_is_converted_after_wrapping(on_ranks):
    def check(comm):
        model = training.ShardedDataParallel(new_net(), comm, stage=2)
        model.module.double()
        train_alike(comm, model, new_net().double(), dtype=torch.float64)

    on_ranks(2, check)


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = new_net()

    @torch.enable_grad()
    def forward(self, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(self.energy(x).square().sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_gradient_taken_inside_forward(on_ranks, kind):
    def check(comm):
        model = WRAPPERS[kind](Forces(), comm)
        train_alike(comm, model, Forces())
        return sum(param.untyped_storage().nbytes() for param in model.module.parameters())

    assert (on_ranks(2, check) == [0, 0]) == (kind == "stage 3")


@by_hooks
def test_backward_inside_a_sharded_forward_is_refused(on_ranks, kind):
    def check(comm):
        net = new_net()
        model = WRAPPERS[kind](net, comm)
        with (
            net.register_forward_hook(lambda module, x, y: y.sum().backward()),
            pytest.raises(RuntimeError, match="inside a sharded module's forward"),
        ):
            model(torch.ones(3))
        train_alike(comm, model, new_net())

    on_ranks(2, check)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", WRAPPERS)
def test_with_nccl_forced(gpu_cluster, kind):
    def check(comm):
        with comm.using(transport="nccl"):
            model = WRAPPERS[kind](new_net(comm.rank).to(comm.device), comm)
            train_alike(comm, model, new_net().to(comm.device))

    gpu_cluster.run(check)
