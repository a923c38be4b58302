"""The references against one process, and the answers that learners are likely to give."""

import pytest
import torch
import torch.nn.functional as F

from collab.exercises import check
from collab.exercises.lessons import tensor_parallelism as lesson
from collab.training import allgather, allreduce, reduce_scatter, replicate

pytestmark = pytest.mark.slow


def three_entries(comm, x, wq, wk, wv, wo):
    heads = F.scaled_dot_product_attention(*(replicate(x, comm) @ w for w in (wq, wk, wv)))
    return allreduce((heads @ wo).sum(0), comm, same_loss=True)


def gain_not_summed(comm, x, gain, up, down):
    return reduce_scatter(torch.tanh(allgather(x * gain, comm) @ up) @ down, comm)


def gathers_logits(comm, logits):
    return logits - allgather(logits, comm).logsumexp((0, 2))[:, None]


def maximum_and_sum(comm, logits):
    shifted = logits - allreduce(logits.detach().amax(-1, keepdim=True), comm, "max")
    return shifted - allreduce(shifted.exp().sum(-1, keepdim=True), comm).log()


@pytest.mark.parametrize(
    ("name", "answer", "words"),
    [
        ("parallel-attention", three_entries, "needs one allreduce"),
        ("sequence-mlp", gain_not_summed, "Who adds up the parts"),
        ("parallel-log-softmax", gathers_logits, "Leave the logits where they are"),
        ("parallel-log-softmax", maximum_and_sum, "passed"),
    ],
)
def test_a_likely_answer_gets_its_verdict(cluster, name, answer, words):
    verdict = check(cluster, name, answer)
    assert (bool(verdict), words in str(verdict)) == (words == "passed", True), verdict


def test_the_references_give_what_one_process_does(cluster):
    def compare(comm, reference, formula, shapes, cuts, result_cut):
        def mine(tensor, dim):
            return tensor if dim is None else tensor.chunk(comm.size, dim)[comm.rank]

        torch.manual_seed(0)
        wholes = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        parts = [part.detach().requires_grad_() for part in map(mine, wholes, cuts)]
        expected, found = formula(*wholes), reference(comm, *parts)
        torch.testing.assert_close(found, mine(expected, result_cut))
        (expected.sin().sum() + found.sin().sum()).backward()
        for whole, part, cut in zip(wholes, parts, cuts, strict=True):
            torch.testing.assert_close(part.grad, mine(whole.grad, cut))

    def attention(x, wq, wk, wv, wo):
        return (((x @ wq @ (x @ wk).mT / 2).softmax(-1) @ x @ wv) @ wo).sum(0)

    def mlp(x, gain, up, down):
        return torch.tanh(x * gain @ up) @ down

    heads = [(5, 6), *[(8, 6, 4)] * 3, (8, 4, 6)]
    cluster.run(compare, lesson.parallel_attention, attention, heads, [None, 0, 0, 0, 0], None)
    shapes = [(8, 3), (3,), (3, 4), (4, 3)]
    cluster.run(compare, lesson.sequence_mlp, mlp, shapes, [0, None, 1, 0], 0)
    cluster.run(compare, lesson.parallel_log_softmax, lambda x: x.log_softmax(1), [(3, 8)], [1], 1)
