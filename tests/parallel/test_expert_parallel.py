"""ExpertParallel against one process: values, gradients, capacity, balance, bytes and wrapping."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from collab import MismatchError, training
from collab.parallel import ExpertParallel

WIDTH = 5


def mixture(comm, experts, idle=False):
    """A router, and experts that differ in size and change the width. `idle` shuns the last."""
    torch.manual_seed(0)
    layers = [
        nn.Sequential(nn.Linear(WIDTH, 2 + e), nn.Tanh(), nn.Linear(2 + e, 3))
        for e in range(experts)
    ]
    whole = nn.ModuleDict({"router": nn.Linear(WIDTH, experts), "experts": nn.ModuleList(layers)})
    if idle:
        whole.router.bias.data[-1] = -30
    return whole.to(comm.device, torch.float64)


def split(whole, comm, **options):
    return ExpertParallel(*copy.deepcopy(whole).values(), comm, **options)


def batches(comm, lengths):
    return [torch.randn(n, WIDTH).to(comm.device, torch.float64).requires_grad_() for n in lengths]


def alone(whole, x, top_k, capacity=math.inf):
    """Every expert on every token, masked. Also the balance loss, as the Switch paper has it."""
    scores = whole.router(x).softmax(-1)
    chosen = torch.zeros_like(scores).scatter(1, scores.topk(top_k).indices, 1)
    weights = scores * chosen * (chosen.cumsum(0) <= capacity)
    out = sum(weights[:, [e]] * expert(x) for e, expert in enumerate(whole.experts))
    return out, len(whole.experts) * (chosen.mean(0) / top_k * scores.mean(0)).sum()


def gradients(module):
    return [param.grad for param in module.parameters()]


def assert_same_experts(layer, whole):
    kept = whole.experts[layer.first : layer.first + len(layer.experts)]
    assert_close(gradients(layer.experts), gradients(kept))


def check_against_one_process(comm):
    n = comm.size
    for experts, top_k, lengths, idle in [
        (2 * n, 2, [7, 3, 11, 1], False),
        (n, 1, [1, 5, 2, 9], False),
        (3 * n, 3 * n, [2, 2, 2, 2], False),
        (3 * n, 2, [6, 0, 0, 5], True),  # ranks with no tokens, and an idle expert
        (max(n, 2), 1, [4, 4, 4, 4], True),  # a rank that is sent nothing
    ]:
        whole = mixture(comm, experts, idle)
        layer, xs = split(whole, comm, top_k=top_k), batches(comm, lengths[:n])
        expected, balance = alone(whole, torch.cat(xs), top_k)
        (expected.sin().sum() + n * balance).backward()

        x = xs[comm.rank].detach().requires_grad_(lengths[comm.rank] > 0)
        out, our_balance = layer(x[None]), layer.balance_loss()
        (out.sin().sum() + our_balance).backward()
        assert_close(out[0], expected.split(lengths[:n])[comm.rank])
        assert_close(our_balance, balance)
        if len(x):
            assert_close(x.grad, xs[comm.rank].grad)
        assert_close([comm.allreduce(g) for g in gradients(layer.router)], gradients(whole.router))
        assert_same_experts(layer, whole)
        assert (layer.first, len(layer.experts)) == (comm.rank * experts // n, experts // n)
        assert layer.wanted.sum(1).tolist() == [top_k * length for length in lengths[:n]]
        assert not idle or not layer.wanted[:, -1].any()
        assert_close(copy.deepcopy(layer)(x), out[0])


@pytest.mark.parametrize("n", [1, 3, 4])  # the next test has two
def test_outputs_and_gradients_are_those_of_one_process(on_ranks, n):
    on_ranks(n, check_against_one_process)


def test_on_two_groups_at_once_whose_ranks_are_reversed(cluster):
    cluster.run(lambda comm: check_against_one_process(comm.split(comm.rank % 2, -comm.rank)))


@pytest.mark.gpu
def test_experts_on_a_gpu(gpu_cluster):
    gpu_cluster.run(check_against_one_process)


def test_no_rank_has_a_token(on_ranks):
    def run(comm):
        layer = split(mixture(comm, 4), comm, capacity_factor=1)
        loss = layer(*batches(comm, [0])).sum() + layer.balance_loss()
        loss.backward()
        assert loss == 0 and not any(gradient.any() for gradient in gradients(layer))

    on_ranks(2, run)


def test_tokens_beyond_the_capacity_get_nothing_from_that_expert(on_ranks):
    def run(comm):
        whole, lengths, capacities = mixture(comm, 6), [13, 0, 5], [4, 0, 2]
        layer, xs = split(whole, comm, capacity_factor=0.75), batches(comm, lengths)
        expected = [alone(whole, x, 2, most)[0] for x, most in zip(xs, capacities, strict=True)]
        torch.cat(expected).sin().sum().backward()
        x = xs[comm.rank].detach().requires_grad_()
        (out := layer(x)).sin().sum().backward()
        assert_close((out, x.grad), (expected[comm.rank], xs[comm.rank].grad))
        assert_same_experts(layer, whole)
        assert layer.sent.max(1).tolist() == capacities and layer.sent.sum() < layer.wanted.sum()

    on_ranks(3, run)


def test_even_routing_sends_the_formula_and_has_a_balance_loss_of_one(cluster):
    def run(comm):
        n, tokens, top_k, width = comm.size, 16, 2, 8
        experts = [nn.Linear(width, width) for _ in range(8)]
        layer = ExpertParallel(nn.Identity(), experts, comm).bfloat16()
        x = torch.eye(8).repeat(2, 1).bfloat16()
        before = comm.bytes_sent
        out = layer(2 * x + x.roll(1, 1))
        out.sum().backward()
        payload, counts = tokens * top_k * width * 2 * (n - 1) // n, (n - 1) * 8 * 4
        assert comm.bytes_sent - before == 4 * payload + counts
        assert out.dtype == torch.bfloat16 and layer.balance_loss().item() == pytest.approx(1)

        # Each rank alone now looks as uneven as can be, but together they are even.
        layer(50 * (x[2 * comm.rank] + x[2 * comm.rank + 1]).expand(4, 8))
        assert layer.balance_loss().item() == pytest.approx(1)
        assert layer.balance_loss(comm.split(comm.rank)).item() == pytest.approx(4)

    cluster.run(run)


@pytest.mark.parametrize("ep", [2, 4])
def test_inside_data_parallel_every_gradient_is_that_of_the_mean_loss(cluster, ep):
    def run(comm):
        mesh, whole, stem = comm.mesh(dp=-1, ep=ep), mixture(comm, 4), nn.Linear(WIDTH, WIDTH)
        layer, xs = split(whole, mesh["ep"]), batches(comm, [3, 0, 6, 2])
        model = nn.Sequential(copy.deepcopy(stem.double()), layer)
        expected, balance = alone(whole, stem(torch.cat(xs)), 2)
        (expected.sin().sum() / comm.size + balance).backward()

        training.DataParallel(layer.experts, comm.split(layer.first))
        wrapped = training.DataParallel(model, comm)
        (wrapped(xs[comm.rank]).sin().sum() + layer.balance_loss(comm)).backward()
        assert_close(gradients(model[0]), gradients(stem))
        assert_close(gradients(layer.router), gradients(whole.router))
        assert_same_experts(layer, whole)

        mean = [gradient.clone() for gradient in gradients(layer.experts)]
        wrapped.close()
        model.zero_grad()
        model(xs[comm.rank]).sin().sum().backward()
        assert_close(gradients(layer.experts), [ep * gradient for gradient in mean])

    cluster.run(run)


@pytest.mark.parametrize(
    "wrap", [training.NaiveDataParallel, partial(training.ShardedDataParallel, stage=3)]
)
def test_the_experts_follow_a_router_that_is_averaged_by_itself(on_ranks, wrap):
    def run(comm):
        whole = mixture(comm, 4)
        layer, xs = split(whole, comm), batches(comm, [3, 4])
        (alone(whole, torch.cat(xs), 2)[0].sin().sum() / 2).backward()
        layer.router = wrap(layer.router, comm)
        layer(xs[comm.rank]).sin().sum().backward()
        assert_same_experts(layer, whole)

    on_ranks(2, run)


def test_data_parallel_across_the_replicas_alone_leaves_the_sum_over_the_layers_ranks(cluster):
    def run(comm):
        mesh, whole = comm.mesh(dp=2, ep=2), mixture(comm, 4)
        layer, xs = split(whole, mesh["ep"]), batches(comm, [3, 1, 6, 2])
        (alone(whole, torch.cat(xs), 2)[0].sin().sum() / 2).backward()
        training.DataParallel(layer, mesh["dp"])(xs[comm.rank]).sin().sum().backward()
        assert_same_experts(layer, whole)

    cluster.run(run)


def test_nothing_may_overwrite_the_experts_with_those_of_rank_0(on_ranks):
    def run(comm):
        layer = ExpertParallel(nn.Linear(2, 2), [nn.Linear(2, 2), nn.Linear(2, 2)], comm)
        before = copy.deepcopy(layer.state_dict())
        for wrap in [
            lambda: training.DataParallel(nn.Sequential(layer), comm),
            lambda: training.NaiveDataParallel(layer.experts, comm),
            lambda: training.ShardedDataParallel(layer, comm, stage=2),
            lambda: training.ShardedOptimizer(layer.parameters(), comm, torch.optim.SGD),
            lambda: training.OneBitAdam(layer.parameters(), comm, freeze_step=9),
        ]:
            with pytest.raises(ValueError, match=r"different parts .* First wrap the experts"):
                wrap()
        assert_close(layer.state_dict(), before)

    on_ranks(2, run)


def test_ranks_take_one_router_and_what_does_not_fit_is_refused(on_ranks):
    def run(comm):
        torch.manual_seed(comm.rank)
        router, experts = nn.Linear(2, 3), [nn.Linear(2, 2) for _ in range(6)]
        layer = ExpertParallel(router, experts, comm)
        assert (comm.allgather(router.weight) == router.weight).all()
        for call, words in [
            (lambda: ExpertParallel(router, experts[:4], comm), "4 experts .* 3 ranks"),
            (lambda: ExpertParallel(router, [], comm), "0 experts"),
            (lambda: ExpertParallel(router, experts, comm, top_k=7), "top_k .* 1 to 6, not 7"),
            (lambda: ExpertParallel(router, experts, comm, capacity_factor=0), "positive"),
            (lambda: ExpertParallel(router, experts[:1] * 3, comm), "expert 1 shares its weight"),
            (lambda: ExpertParallel(router, experts, None), "communicator"),
            (lambda: layer.balance_loss(), "before the first forward pass"),
            (lambda: layer(torch.ones(4, 2)), r"4 tokens and 6 experts.* \(4, 3\)"),
        ]:
            with pytest.raises((ValueError, TypeError, RuntimeError), match=words):
                call()
        with pytest.raises(MismatchError, match=r"(?s)top_k=1.*top_k=2"):
            ExpertParallel(router, experts, comm, top_k=1 + comm.rank)

    on_ranks(3, run)
