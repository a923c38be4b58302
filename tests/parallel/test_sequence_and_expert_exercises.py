"""The exercises of two lessons tell an answer that is wrong from one that only costs too much.

The costly answers work on everything in one place, so they also vouch for the references.
"""

import pytest
import torch
import torch.nn.functional as F

from collab.exercises import check

pytestmark = pytest.mark.slow


def whole(comm, x, axis):
    return torch.cat(comm.allgatherv(x.movedim(axis, 0))).movedim(0, axis)


def shift_it_all(comm, tokens):
    return F.pad(whole(comm, tokens, 1)[:, 1:], (0, 1), value=-100).chunk(comm.size, 1)[comm.rank]


def window_over_it_all(comm, q, k, v, window):
    q, k, v = whole(comm, torch.stack([q, k, v]), -2)
    mask = torch.ones(k.shape[-2], k.shape[-2], dtype=torch.bool).tril().triu(1 - window)
    return F.scaled_dot_product_attention(q, k, v, mask).chunk(comm.size, -2)[comm.rank]


def gather_the_cache(comm, q, k, v):
    return F.scaled_dot_product_attention(q, whole(comm, k, -2), whole(comm, v, -2))


def ask_all_experts(comm, x, weights, experts):
    outputs = [torch.stack([each(rows) for each in experts], 1) for rows in comm.allgatherv(x)]
    return (torch.cat(comm.alltoallv(outputs), 1) * weights[..., None]).sum(1)


def ask_every_rank(comm, x, chosen, expert):
    return ask_all_experts(comm, x, F.one_hot(chosen, comm.size), [expert])


def steer(bias, chosen, rate):
    counts = F.one_hot(chosen.flatten(), len(bias)).sum(0)
    return bias - rate * (counts * len(bias) - counts.sum()).sign()


ANSWERS = {
    "next-tokens": (lambda comm, tokens: tokens.roll(-1, 1), shift_it_all),
    "window-attention": (
        lambda comm, q, k, v, window: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        window_over_it_all,
    ),
    "decode-attention": (
        lambda comm, q, k, v: comm.allreduce(F.scaled_dot_product_attention(q, k, v), "mean"),
        gather_the_cache,
    ),
    "there-and-back": (lambda comm, x, chosen, expert: expert(x), ask_every_rank),
    "send-once": (
        lambda comm, x, w, experts: ask_all_experts(comm, x, w > 0, experts),
        ask_all_experts,
    ),
    "balance-bias": (
        lambda comm, bias, chosen, rate: steer(bias, chosen, rate),
        lambda comm, bias, chosen, rate: steer(bias, whole(comm, chosen, 0), rate),
    ),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_a_wrong_answer_and_a_costly_one_both_fail(cluster, name):
    wrong, costly = (check(cluster, name, answer) for answer in ANSWERS[name])
    assert "is wrong" in wrong.summary
    assert costly.summary.startswith("The results are right, but")
