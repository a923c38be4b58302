"""Context parallelism: attention over a sequence of which each rank holds a part.

Shapes are those of `scaled_dot_product_attention`, with this rank's part of the sequence: `q` is
(batch, heads, tokens, width), and `k` and `v` may have fewer heads. Each rank has the loss of its
own tokens, and the gradients are those of the sum of these losses. So the gradient of a weight
that all ranks hold still has to be summed over them, as in data parallelism.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, einsum
from torch.autograd.function import once_differentiable

from collab.arguments import require_choice, require_count
from collab.communication import Communicator, Handle
from collab.compression.compressor import require_communicator

LAYOUTS = ("contiguous", "zigzag")
TILE = 256  # queries scored at once, so that memory does not grow with the square of the length


def chunks_of(rank: int, ranks: int, layout: str) -> list[int]:
    """Which of the sequence's equal chunks a rank holds. Zigzag pairs an early with a late one."""
    require_choice("layout", layout, LAYOUTS)
    return [rank] if layout == "contiguous" else [rank, 2 * ranks - 1 - rank]


def sequence_positions(length: int, comm: Communicator, layout: str = "contiguous") -> Tensor:
    """The positions that this rank holds of a whole sequence: its part is `x[:, positions]`."""
    require_communicator(comm, "second")
    _require_equal_chunks(require_count("length", length, 0), comm, layout)
    mine = chunks_of(comm.rank, comm.size, layout)
    chunks = torch.arange(length, device=comm.device).tensor_split(len(mine) * comm.size)
    return torch.cat([chunks[number] for number in mine])


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    comm: Communicator,
    *,
    causal: bool = False,
    layout: str = "contiguous",
    scale: float | None = None,
) -> Tensor:
    """Queries stay where they are, while keys and values go once around the ring of ranks."""
    q, k, v = _checked(q, k, v, comm, causal, layout, scale)
    ring = Ring(comm, causal, layout, q.shape[-1] ** -0.5 if scale is None else scale)
    q = q.unflatten(-3, (k.shape[-3], -1))  # the query heads that share a key head are a group, g
    block = torch.cat([k, v], -1)  # one message for both
    return RingAttention.apply(q, block, ring).flatten(-4, -3)


@dataclass
class Ring:
    """Which block a rank has at each turn, and which of its keys each query may see."""

    comm: Communicator
    causal: bool
    layout: str
    scale: float

    def pass_on(self, x: Tensor) -> Handle:
        """Start sending `x` to the next rank. The handle gives what the previous one sent."""
        rank, n = self.comm.rank, self.comm.size
        out = x.new_empty(x.shape)
        return self.comm.sendrecv(x, (rank + 1) % n, out=out, source=(rank - 1) % n, async_op=True)

    def circulate(self, block: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each rank's number and block, our own first. The next travels while this one is used."""
        rank, n = self.comm.rank, self.comm.size
        for turn in range(n):
            arriving = self.pass_on(block) if turn < n - 1 else None
            # A span is for the timeline. The gaps between spans are waits for a block.
            with self.comm.log.span("attention"), torch.autocast(block.device.type, enabled=False):
                yield (rank - turn) % n, block
            if arriving:
                block = arriving.wait()

    def scores(self, q: Tensor, k: Tensor, owner: int) -> Iterator[tuple[slice, slice, Tensor]]:
        """For each tile of queries that sees any of `owner`'s keys: rows, columns and scores."""
        rank, n = self.comm.rank, self.comm.size
        mine, theirs = chunks_of(rank, n, self.layout), chunks_of(owner, n, self.layout)
        length = q.shape[-2] // len(mine)
        for place, chunk in enumerate(mine):
            for start in range(place * length, (place + 1) * length, TILE):
                rows = slice(start, min(start + TILE, (place + 1) * length))
                if not self.causal:
                    visible = k.shape[-2]
                elif owner == rank:
                    visible = rows.stop
                else:
                    visible = length * sum(other < chunk for other in theirs)
                if not visible:
                    continue  # all its scores would be -inf, and their softmax NaN
                scores = einsum("...gqd,...kd->...gqk", q[..., rows, :], k[..., :visible, :])
                if self.causal and owner == rank:
                    diagonal = scores[..., rows]
                    diagonal += scores.new_full(diagonal.shape[-2:], -math.inf).triu(1)
                yield rows, slice(visible), scores


def merge(out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over two sets of keys, from that over each and the log-sum-exp of its scores."""
    both = torch.logaddexp(lse, other_lse)
    return (lse - both).exp() * out + (other_lse - both).exp() * other, both


class RingAttention(torch.autograd.Function):
    """Keeps no scores and no other rank's keys for backward, which sends the blocks round again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, own: Tensor, ring: Ring) -> Tensor:
        q = _widened(query) * ring.scale
        widths = [q.shape[-1], own.shape[-1] - q.shape[-1]]
        out = q.new_zeros(*q.shape[:-1], widths[1])
        lse = q.new_full((*q.shape[:-1], 1), -math.inf)
        for owner, block in ring.circulate(own):
            k, v = _widened(block).split(widths, -1)
            for rows, columns, scores in ring.scores(q, k, owner):
                peak = scores.amax(-1, keepdim=True)
                weights = _exp_(scores.sub_(peak))
                total = weights.sum(-1, keepdim=True)
                part = einsum("...gqk,...kd->...gqd", weights, v[..., columns, :]) / total
                at = (..., rows, slice(None))
                out[at], lse[at] = merge(out[at], lse[at], part, peak + total.log())
        out = out.to(query.dtype)
        ctx.save_for_backward(query, own, out, lse)
        ctx.ring, ctx.widths = ring, widths
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, None]:
        (query, own, out, lse), ring = ctx.saved_tensors, ctx.ring
        q, d_out = _widened(query) * ring.scale, _widened(d_out)
        d_q = torch.zeros_like(q)
        baseline = (d_out * out).sum(-1, keepdim=True)  # the softmax's mean of d_weights
        arriving: Any = None
        for owner, block in ring.circulate(own):
            k, v = _widened(block).split(ctx.widths, -1)
            d_block = q.new_zeros(block.shape)
            d_k, d_v = d_block.split(ctx.widths, -1)
            for rows, columns, scores in ring.scores(q, k, owner):
                at, keys = (..., rows, slice(None)), (..., columns, slice(None))
                weights = _exp_(scores.sub_(lse[at]))  # the final lse: a softmax over all keys
                d_weights = einsum("...gqd,...kd->...gqk", d_out[at], v[keys])
                d_scores = d_weights.sub_(baseline[at]).mul_(weights)
                d_q[at] += einsum("...gqk,...kd->...gqd", d_scores, k[keys])
                d_k[keys] += einsum("...gqk,...gqd->...kd", d_scores, q[at])
                d_v[keys] += einsum("...gqk,...gqd->...kd", weights, d_out[at])
            # A block's gradient follows it, collects each rank's part, and ends up at its owner.
            arriving = ring.pass_on(d_block.add_(arriving.wait()) if arriving else d_block)
        return (d_q * ring.scale).to(query.dtype), arriving.wait().to(own.dtype), None


def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    comm: Communicator,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Trade all heads of some tokens for some heads of all tokens, attend, and trade back."""
    q, k, v = _checked(q, k, v, comm, causal, "contiguous", scale)
    if k.shape[-3] % comm.size:
        raise ValueError(
            f"Ulysses gives each rank whole heads, but the key heads ({k.shape[-3]}, for "
            f"{q.shape[-3]} query heads) do not divide among {comm.size} ranks: use ring_attention"
        )
    heads, tokens = -3, -2
    q, k, v = (AllToAll.apply(x, comm, heads, tokens) for x in (q, k, v))
    shared = q.shape[heads] != k.shape[heads]
    with comm.log.span("attention"):
        out = F.scaled_dot_product_attention(
            q, k, v, is_causal=causal, scale=scale, enable_gqa=shared
        )
    return AllToAll.apply(out, comm, tokens, heads)


class AllToAll(torch.autograd.Function):
    """Cut `x` along one axis, send each rank a piece, and join what arrives along another axis."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, comm: Communicator, cut: int, join: int) -> Tensor:
        ctx.way_back = comm, join, cut
        return torch.cat(comm.alltoall(torch.stack(x.tensor_split(comm.size, cut))).unbind(), join)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return AllToAll.apply(gradient, *ctx.way_back), None, None, None


def _exp_(x: Tensor) -> Tensor:
    """In place, and by powers of two: a CPU's `exp` is ten times slower where it underflows."""
    return x.mul_(math.log2(math.e)).exp2_()


def _widened(x: Tensor) -> Tensor:
    """Half precision travels as it is, but is computed and summed in float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _require_equal_chunks(length: int, comm: Communicator, layout: str) -> None:
    chunks = len(chunks_of(comm.rank, comm.size, layout)) * comm.size
    if length % chunks:
        raise ValueError(
            f"a sequence of {length} tokens does not divide into the {chunks} equal chunks of the "
            f"{layout} layout on {comm.size} ranks: pad it to {length + -length % chunks}"
        )


def _checked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    comm: Communicator,
    causal: bool,
    layout: str,
    scale: float | None,
) -> list[Tensor]:
    """`q`, `k` and `v`, cast as autocast casts them for torch's attention."""
    require_communicator(comm, "fourth")
    qkv = [q, k, v]
    if not all(isinstance(x, Tensor) and x.is_floating_point() for x in qkv):
        raise TypeError("q, k and v must be torch tensors of floating-point numbers")
    if torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
        qkv = [x.to(torch.get_autocast_dtype(q.device.type)) for x in qkv]
    if len({x.dtype for x in qkv}) > 1:
        raise TypeError(f"q, k and v need one dtype, not {q.dtype}, {k.dtype} and {v.dtype}")
    shapes = f"q {tuple(q.shape)}, k {tuple(k.shape)}, v {tuple(v.shape)}"
    # No payload: the ranks only compare what they were given, such as the lengths of their parts.
    comm._unrecorded.allgather(np.empty(0), signature=f"{shapes}, {causal=}, {layout=}, {scale=}")
    if (
        not 3 <= q.ndim == k.ndim
        or (q.shape[:-3], q.shape[-1]) != (k.shape[:-3], k.shape[-1])
        or k.shape[:-1] != v.shape[:-1]
    ):
        raise ValueError(f"the shapes must be (batch, heads, tokens, width) and fit, not {shapes}")
    if q.shape[-3] % k.shape[-3]:
        raise ValueError(f"{q.shape[-3]} query heads do not divide among {k.shape[-3]} key heads")
    if causal and q.shape[-2] != k.shape[-2]:
        raise ValueError(f"causal attention needs as many keys as queries, not {shapes}")
    _require_equal_chunks(q.shape[-2] * comm.size, comm, layout)
    return qkv
