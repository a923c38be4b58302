"""Ring attention and Ulysses against one process: values, gradients, bytes, work and refusals."""

import itertools
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from collab import MismatchError
from collab.algorithms import count
from collab.parallel import context, ring_attention, ulysses_attention
from collab.parallel.context import sequence_positions

WAYS = {
    "contiguous": (ring_attention, "contiguous"),
    "zigzag": (partial(ring_attention, layout="zigzag"), "zigzag"),
    "ulysses": (ulysses_attention, "contiguous"),
}


def inputs(comm, length, heads, key_heads, dtype=torch.float64, batch=(2,), widths=(5, 3)):
    """Whole q, k, v and the output's gradient, which like a model's are not contiguous."""
    torch.manual_seed(0)
    sizes = (heads, widths[0]), (key_heads, widths[0]), (key_heads, widths[1]), (heads, widths[1])
    return [torch.randn(*batch, length, *s).transpose(-2, -3).to(comm.device, dtype) for s in sizes]


def with_gradients(attention, q, k, v, d_out):
    qkv = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attention(*qkv)
    return [out, *torch.autograd.grad(out, qkv, d_out)]


def both_ways(comm, way, whole, causal, **options):
    """The output and the three gradients for this rank's part: ours, and one process's."""
    attention, layout = WAYS[way]
    mine = sequence_positions(whole[0].shape[-2], comm, layout)
    alone = partial(F.scaled_dot_product_attention, is_causal=causal, enable_gqa=True, **options)
    expected = with_gradients(alone, *(x.double() for x in whole))
    ours = partial(attention, comm=comm, causal=causal, **options)
    found = with_gradients(ours, *(x[..., mine, :] for x in whole))
    return found, [x[..., mine, :] for x in expected]


def check_against_one_process(comm):
    n = comm.size
    with patch.object(context, "TILE", 2):  # so that chunks have several tiles, the last one short
        for way, causal, group in itertools.product(WAYS, [False, True], [1, 3]):
            key_heads = n if way == "ulysses" else 2
            whole = inputs(comm, 6 * n, group * key_heads, key_heads)
            assert_close(*both_ways(comm, way, whole, causal))
    for way, (_, layout) in WAYS.items():  # chunks of one token, and no batch axis
        whole = inputs(comm, 2 * n if layout == "zigzag" else n, 2 * n, 2 * n, batch=())
        assert_close(*both_ways(comm, way, whole, True, scale=0.7))


@pytest.mark.parametrize("n", [1, 3, 4])  # the next test has two
def test_outputs_and_gradients_are_those_of_one_process(on_ranks, n):
    on_ranks(n, check_against_one_process)


def test_on_two_groups_at_once_whose_ranks_are_reversed(cluster):
    cluster.run(lambda comm: check_against_one_process(comm.split(comm.rank % 2, -comm.rank)))


@pytest.mark.gpu
def test_attention_on_a_gpu(gpu_cluster):
    gpu_cluster.run(check_against_one_process)


def test_scores_that_would_overflow_give_no_nan(on_ranks):
    def run(comm):
        for way in ("contiguous", "zigzag"):
            assert_close(*both_ways(comm, way, inputs(comm, 12, 2, 1), True, scale=500.0))

    on_ranks(3, run)


def test_queries_may_attend_to_another_sequence(on_ranks):
    def run(comm):
        (q, *_, d_out), (_, k, v, _) = inputs(comm, 4, 2, 2), inputs(comm, 6, 2, 2)
        expected = with_gradients(F.scaled_dot_product_attention, q, k, v, d_out)
        parts = [x.chunk(2, -2)[comm.rank] for x in (q, k, v, d_out)]
        for attention in (ring_attention, ulysses_attention):
            found = with_gradients(partial(attention, comm=comm), *parts)
            assert_close(found, [x.chunk(2, -2)[comm.rank] for x in expected])

    on_ranks(2, run)


def test_half_precision_is_merged_in_float32_and_rounded_once(cluster):
    def run(comm):
        for dtype in (torch.bfloat16, torch.float16):
            whole = inputs(comm, 40, 2, 1, dtype)
            found, expected = both_ways(comm, "zigzag", whole, True)
            assert {x.dtype for x in found} == {dtype}
            half_a_step = torch.finfo(dtype).eps / 2
            for at in (0, 3):  # the output, and v's gradient, which does not read the rounded one
                assert_close(found[at].double(), expected[at], rtol=half_a_step, atol=1e-5)
            assert_close([x.double() for x in found], expected, rtol=0, atol=8 * half_a_step)
        q, k, v, _ = inputs(comm, 4, 2, 1, torch.bfloat16)
        with torch.autocast("cpu", torch.bfloat16):  # rotary embeddings leave q and k in float32
            cast = ring_attention(q.float(), k.float(), v, comm)
        assert torch.equal(cast, ring_attention(q, k, v, comm))

    cluster.run(run)


@pytest.mark.parametrize("c", [1, 3, 4])
def test_bytes_and_rounds_are_the_formulas(on_ranks, c):
    def run(comm):
        for way, dtype in itertools.product(WAYS, [torch.float32, torch.bfloat16]):
            attention = partial(WAYS[way][0], comm=comm, causal=True)
            q, k, v, d_out = inputs(comm, 4, 2 * c, c, dtype, widths=(5, 5))
            whole, keys = c * q.nbytes, c * k.nbytes
            forward = count(comm, lambda _, f, *qkv: f(*qkv), attention, q, k, v)
            both = count(comm, lambda _, *args: with_gradients(*args), attention, q, k, v, d_out)
            if way == "ulysses":
                there = back = 2 * (whole + keys) * (c - 1) // c**2
            else:
                there = (c - 1) * 2 * keys // c
                back = there + (c > 1) * c * 2 * k.float().nbytes
                assert forward.rounds == c - 1 and not both.library_calls
            assert (forward.sent, both.sent) == ((there,) * c, (there + back,) * c)

    on_ranks(c, run)


def test_zigzag_evens_out_the_work_that_contiguous_shards_leave_to_the_last_rank(cluster):
    def scores_computed(comm, layout):
        ring, x = context.Ring(comm, True, layout, 1.0), torch.ones(1, 8, 1)
        with patch.object(context, "TILE", 1):
            return sum(s.numel() for owner in range(4) for *_, s in ring.scores(x, x[0], owner))

    assert cluster.run(scores_computed, "contiguous") == [64 * r + 36 for r in range(4)]
    assert cluster.run(scores_computed, "zigzag") == [32 * 33 // 2 // 4] * 4
    held = cluster.run(lambda comm: sequence_positions(16, comm, "zigzag").tolist())
    assert held == [[0, 1, 14, 15], [2, 3, 12, 13], [4, 5, 10, 11], [6, 7, 8, 9]]


def test_a_block_is_on_its_way_before_the_work_on_the_last_and_none_is_kept(on_ranks):
    def run(comm):
        q, k, v, d_out = inputs(comm, 50, 2, 2)
        saved, order, scores, pass_on = [], [], context.Ring.scores, context.Ring.pass_on
        with (
            patch.object(context.Ring, "scores", lambda *a: order.append("work") or scores(*a)),
            patch.object(context.Ring, "pass_on", lambda *a: order.append("send") or pass_on(*a)),
            torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x),
        ):
            ring_attention(q.requires_grad_(), k, v, comm)
        assert order == ["send", "work", "send", "work", "work"]
        lse = q[..., 0]
        assert sum(x.numel() for x in saved) == sum(x.numel() for x in (q, k, v, d_out, lse))

    on_ranks(3, run)


def test_what_does_not_fit_is_refused_with_the_numbers(on_ranks):
    def run(comm):
        q, k, v, _ = inputs(comm, 5, 6, 2)
        ring, ulysses = partial(ring_attention, comm=comm), partial(ulysses_attention, comm=comm)
        for call, words in [
            (lambda: sequence_positions(10, comm), "10 tokens .* 3 equal chunks .* pad it to 12"),
            (lambda: sequence_positions(9, comm, "zigzag"), "9 tokens .* 6 equal chunks"),
            (lambda: ring(q, k, v, layout="zigzag"), "15 tokens .* 6 equal chunks"),
            (lambda: ring(q, k, v, layout="striped"), "'contiguous', 'zigzag', not 'striped'"),
            (lambda: ulysses(q, k, v), r"key heads \(2, for 6 query heads\) .* 3 ranks"),
            (lambda: ring(q[:, :5], k, v), "5 query heads .* 2 key heads"),
            (lambda: ring(q[:, :, :2], k, v, causal=True), "as many keys as queries"),
            (lambda: ring(q[:1], k, v), r"q \(1, 6, 5, 5\), k \(2, 2, 5, 5\)"),
            (lambda: ring(q[0, 0], k[0, 0], v[0, 0]), "batch, heads, tokens, width"),
            (lambda: ring(q.float(), k, v), "one dtype"),
            (lambda: ring(q.numpy(), k, v), "torch tensors"),
            (lambda: ring_attention(q, k, v, None), "communicator"),
        ]:
            with pytest.raises((ValueError, TypeError), match=words):
                call()
        with pytest.raises(MismatchError, match=r"(?s)q \(2, 6, 4, 5\).*q \(2, 6, 3, 5\)"):
            ring(*(x.tensor_split(3, -2)[comm.rank] for x in inputs(comm, 10, 6, 2)[:3]))
        with pytest.raises(MismatchError, match=r"(?s)causal=True.*causal=False"):
            ring(q, k, v, causal=comm.rank == 0)

    on_ranks(3, run)
