"""Collectives as operators: values, shapes without data, and gradients against one process."""

import pytest
import torch
from torch import nn

from collab.training import allgather, allreduce, reduce_scatter, replicate

OPERATORS = {
    "allreduce": (allreduce, lambda xs, rank: xs.sum(0)),
    "mean": (lambda x, comm: allreduce(x, comm, "mean"), lambda xs, rank: xs.mean(0)),
    "allgather": (allgather, lambda xs, rank: xs),
    "reduce_scatter": (reduce_scatter, lambda xs, rank: xs.sum(0)[rank]),
    "scatter_mean": (
        lambda x, comm: reduce_scatter(x, comm, "mean"),
        lambda xs, rank: xs.mean(0)[rank],
    ),
}


def check_gradients(comm, compiled=False):
    """The gradient of the sum of the ranks' losses, which differ."""
    torch.compiler.reset()
    torch.manual_seed(0)
    for name, (operator, reference) in OPERATORS.items():
        xs = torch.randn(comm.size, 3, comm.size, dtype=torch.float64).to(comm.device)
        xs = xs.transpose(1, 2).requires_grad_()  # so that no rank's x is contiguous
        sum(((r + 1) * reference(xs, r).sin()).sum() for r in range(comm.size)).backward()

        if compiled:
            operator = torch.compile(operator, backend="aot_eager", fullgraph=True)
        x = xs[comm.rank].detach().requires_grad_()
        before = x.detach().clone()
        y = operator(x, comm)
        ((comm.rank + 1) * y.sin()).sum().backward()
        torch.testing.assert_close(y, reference(xs, comm.rank), msg=name)
        torch.testing.assert_close(x.grad, xs.grad[comm.rank], msg=name)
        assert torch.equal(x, before)


@pytest.mark.parametrize("n", [1, 3, 4])
def test_values_and_gradients_are_those_of_one_process(on_ranks, n):
    on_ranks(n, check_gradients)


@pytest.mark.slow
def test_they_are_the_same_in_a_traced_graph(on_ranks):
    on_ranks(2, check_gradients, compiled=True)


@pytest.mark.gpu
def test_on_gpus(gpu_cluster):
    gpu_cluster.run(check_gradients)
    gpu_cluster.run(check_gradients, compiled=True)


def test_shapes_are_inferred_without_data_or_communication(on_ranks):
    def run(comm):
        before, x = comm.bytes_sent, torch.empty(3, 5, dtype=torch.bfloat16, device="meta")
        results = [each(x, comm) for each in (allreduce, allgather, reduce_scatter, replicate)]
        assert {each.dtype for each in results} == {torch.bfloat16}
        return [tuple(each.shape) for each in results], comm.bytes_sent - before

    assert on_ranks(3, run) == [([(3, 5), (3, 3, 5), (5,), (3, 5)], 0)] * 3


def test_the_dtype_is_the_datas(on_ranks):
    def run(comm):
        for dtype in (torch.uint8, torch.int64, torch.float16, torch.bfloat16):
            x = torch.tensor(comm.rank + 1, dtype=dtype)
            torch.testing.assert_close(allreduce(x, comm), torch.tensor(3, dtype=dtype))
            torch.testing.assert_close(allreduce(x, comm, "max"), torch.tensor(2, dtype=dtype))

    on_ranks(2, run)


def test_a_tensor_parallel_layer_over_subgroups(cluster):
    def run(comm):
        pair = comm.split(comm.rank // 2)
        torch.manual_seed(comm.rank // 2)  # the two pairs have nothing in common
        up, down, x = (torch.randn(shape, requires_grad=True) for shape in [(6, 4), (4, 6), (5, 4)])
        (nn.functional.gelu(x @ up.T) @ down.T).square().sum().backward()

        mine = slice(3 * pair.rank, 3 * pair.rank + 3)
        parts = [each.detach().requires_grad_() for each in (up[mine], down[:, mine], x)]
        before = comm.bytes_sent
        hidden = nn.functional.gelu(replicate(parts[2], pair) @ parts[0].T)
        allreduce(hidden @ parts[1].T, pair, same_loss=True).square().sum().backward()
        expected = [up.grad[mine], down.grad[:, mine], x.grad]
        torch.testing.assert_close([each.grad for each in parts], expected, rtol=1e-4, atol=1e-4)
        return comm.bytes_sent - before

    assert cluster.run(run) == [2 * 5 * 4 * 4] * 4  # one allreduce in each direction


def test_one_loss_for_all_counts_once(on_ranks):
    def run(comm):
        x, y = (torch.ones(2, requires_grad=True) for _ in range(2))
        (allgather(x, comm, same_loss=True) * torch.tensor([[1.0], [5.0]])).sum().backward()
        allreduce(y, comm, "mean", same_loss=True).sum().backward()
        return x.grad.tolist(), y.grad.tolist()

    assert on_ranks(2, run) == [([1, 1], [0.5, 0.5]), ([5, 5], [0.5, 0.5])]


def test_a_gradient_has_a_gradient(on_ranks):
    def run(comm):
        x = torch.tensor(comm.rank + 1.0, requires_grad=True)
        (first,) = torch.autograd.grad(allreduce(x, comm) ** 3, x, create_graph=True)
        return first.item(), torch.autograd.grad(first, x)[0].item()

    assert on_ranks(2, run) == [(2 * 3 * 3**2, 4 * 6 * 3)] * 2


def test_bad_input_is_named(on_ranks):
    def run(comm):
        x = torch.ones(3, requires_grad=True)
        for call, kind, words in [
            (lambda: allreduce([1.0], comm), TypeError, "must be a torch tensor"),
            (lambda: allreduce(x.detach().to_sparse(), comm), TypeError, "sparse_allreduce"),
            (lambda: allgather(x, None), TypeError, "outside a subgroup"),
            (lambda: replicate(x, "world"), TypeError, "must be a Communicator"),
            (lambda: allreduce(x, comm, "avg"), ValueError, "op must be one of"),
            (lambda: allreduce(x, comm, "max"), ValueError, "has no gradient"),
            (lambda: reduce_scatter(x, comm), ValueError, "one row for each of the 2 ranks"),
        ]:
            with pytest.raises(kind, match=words):
                call()

    on_ranks(2, run)
