"""The exercises of the lesson on long sequences. Each rank holds a contiguous part."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from collab.communication import Communicator
from collab.exercises.exercise import Exercise


def next_tokens(comm: Communicator, tokens: Tensor) -> Tensor:
    following = torch.full_like(tokens[:, :1], -100)
    sending = comm.send(tokens[:, :1], comm.rank - 1, async_op=True) if comm.rank else None
    if comm.rank + 1 < comm.size:
        comm.recv(following, comm.rank + 1)
    if sending:
        sending.wait()
    return torch.cat([tokens[:, 1:], following], 1)


def window_attention(comm: Communicator, q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    rank, n, length, block = comm.rank, comm.size, q.shape[-2], torch.stack([k, v])
    tail = block[..., length - (window - 1) :, :]
    halo = comm.sendrecv(tail, (rank + 1) % n, out=torch.empty_like(tail), source=(rank - 1) % n)
    k, v = torch.cat([halo, block], -2) if rank else block
    at = torch.arange(k.shape[-2], device=q.device)
    behind = at[-length:, None] - at
    return F.scaled_dot_product_attention(q, k, v, (behind >= 0) & (behind < window))


def decode_attention(comm: Communicator, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = q @ k.mT / q.shape[-1] ** 0.5
    mine = torch.cat([scores.softmax(-1) @ v, scores.logsumexp(-1, keepdim=True)], -1)
    parts = comm.allgather(mine)
    return (parts[..., -1:].softmax(0) * parts[..., :-1]).sum(0)


def _random(comm: Communicator, seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(comm.device)


def _texts(comm: Communicator, seed: int) -> Iterator[tuple[Tensor]]:
    for shape in [(3, 50), (2, 1)]:
        yield ((1000 * _random(comm, seed + comm.rank, *shape)).abs().long(),)


def _windows(comm: Communicator, seed: int) -> Iterator[tuple[Tensor | int, ...]]:
    for length, window in [(40, 5), (7, 7)]:
        yield *_random(comm, seed + comm.rank, 3, 2, 3, length, 8), window


def _caches(comm: Communicator, seed: int) -> Iterator[tuple[Tensor, ...]]:
    for sharpness in (1, 60):  # the second overflows a plain exp
        q = sharpness * _random(comm, seed, 2, 3, 1, 16)
        yield q, *_random(comm, seed + 1 + comm.rank, 2, 2, 3, 50 + comm.rank, 16)


NEXT_TOKENS = Exercise(
    "next-tokens",
    next_tokens,
    _texts,
    hint="The target of a rank's last token is the next rank's first. The very last gets -100.",
    fewer_rounds="No message depends on another, so send and receive at the same time.",
    fewer_bytes="A rank lacks only one token of each sequence.",
)
WINDOW_ATTENTION = Exercise(
    "window-attention",
    window_attention,
    _windows,
    hint="A query sees its own key and the window - 1 before it. Rank 0 has nobody before it.",
    fewer_rounds="Only the previous rank has keys that you need. Send k and v together.",
    fewer_bytes="A rank's first query looks furthest back, and only window - 1 tokens.",
)
DECODE_ATTENTION = Exercise(
    "decode-attention",
    decode_attention,
    _caches,
    rounds=math.inf,
    bytes=lambda comm, q, k, v: 2 * (comm.size - 1) * q.nbytes,
    hint="Weight each rank's output by exp(its lse - the lse of all). Large scores overflow exp.",
    fewer_bytes="Leave the keys and values where they are, and send each rank's output and lse.",
)
