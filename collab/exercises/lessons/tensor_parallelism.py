"""The exercises of the lesson on tensor parallelism."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from collab.communication import Communicator
from collab.exercises.exercise import Exercise
from collab.training import allgather, allreduce, reduce_scatter, replicate


def parallel_attention(
    comm: Communicator, x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, wo: Tensor
) -> Tensor:
    x = replicate(x, comm)  # once for all three, so that their gradients are added here first
    heads = F.scaled_dot_product_attention(x @ wq, x @ wk, x @ wv)
    return allreduce((heads @ wo).sum(0), comm, same_loss=True)


def sequence_mlp(comm: Communicator, x: Tensor, gain: Tensor, up: Tensor, down: Tensor) -> Tensor:
    x = x * replicate(gain, comm)  # this rank's tokens give only a part of its gradient
    partial = torch.tanh(allgather(x, comm) @ up) @ down  # (ranks, tokens / ranks, width)
    return reduce_scatter(partial, comm)


def parallel_log_softmax(comm: Communicator, logits: Tensor) -> Tensor:
    everyones = allgather(logits.logsumexp(-1, keepdim=True), comm)
    return logits - everyones.logsumexp(0)


def _random(comm: Communicator, seed: int, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    values = [torch.randn(shape, generator=generator) / 2 for shape in shapes]
    return [each.to(comm.device).requires_grad_() for each in values]


def _heads(comm: Communicator, seed: int) -> Iterator[tuple[Tensor, ...]]:
    for tokens, width, heads in ((5, 8, 1), (12, 6, 2)):
        weights = [(heads, width, 3)] * 3 + [(heads, 3, width)]
        whole = _random(comm, seed, (tokens, width))
        yield *whole, *_random(comm, seed + 1 + comm.rank, *weights)


def _tokens(comm: Communicator, seed: int) -> Iterator[tuple[Tensor, ...]]:
    for tokens, width in ((3, 8), (10, 4)):
        x, up, down = _random(comm, seed + 1 + comm.rank, (tokens, width), (width, 5), (5, width))
        yield x, *_random(comm, seed, (width,)), up, down


def _logits(comm: Communicator, seed: int) -> Iterator[tuple[Tensor, ...]]:
    for shape, offset in (((4, 50), 0), ((8, 25), 100)):  # exp(100) is too large for float32
        (logits,) = _random(comm, seed + comm.rank, shape)
        yield ((4 * logits.detach() + offset).requires_grad_(),)


ATTENTION = Exercise(
    "parallel-attention",
    parallel_attention,
    _heads,
    backward=True,
    hint="x is the same on all ranks, and so is the result: which operator belongs at each end?",
    fewer_rounds="Queries, keys and values all come from x. Its gradient needs one allreduce.",
    fewer_bytes="Add up this rank's heads before the allreduce, and sum the gradient of x once.",
)
SEQUENCE = Exercise(
    "sequence-mlp",
    sequence_mlp,
    _tokens,
    backward=True,
    hint="Every rank has the same gain but other tokens. Who adds up the parts of its gradient?",
    fewer_rounds="A rank needs only its own tokens of the sum, which is half an allreduce.",
    fewer_bytes="A rank needs only its own tokens of the sum, which is half an allreduce.",
)
LOG_SOFTMAX = Exercise(
    "parallel-log-softmax",
    parallel_log_softmax,
    _logits,
    backward=True,
    # Also enough for the usual way: allreduces of the maximum, the sum, and the sum's gradient.
    rounds=lambda comm, logits: 6 * (comm.size - 1),
    bytes=lambda comm, logits: 6 * (comm.size - 1) * len(logits) * logits.element_size(),
    hint="Logits can be large enough to overflow exp. And each rank has a loss of its own here.",
    fewer_rounds="Three calls will do, forward and backward together.",
    fewer_bytes="Leave the logits where they are: one number for each token is enough to send.",
)
