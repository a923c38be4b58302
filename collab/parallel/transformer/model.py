"""A small language model for one process. `on_mesh.py` splits it in every way."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from collab.arguments import require_count
from collab.parallel.tensor.slices import require_divisible


class Transformer(nn.Module):
    """From (batch, tokens) to the logits of each next token, (batch, tokens, vocabulary).

    Its layers are `embedding`, `block0`, `block1`, ... and `head`. With `experts`, each block's
    MLP is a mixture of so many. If `tied`, the head uses the embedding's weight.
    """

    def __init__(
        self,
        vocabulary: int,
        width: int,
        heads: int,
        layers: int,
        *,
        experts: int = 0,
        top_k: int = 2,
        tied: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.vocabulary = require_count("vocabulary", vocabulary)
        self.width, self.heads = require_count("width", width), require_count("heads", heads)
        self.layers = require_count("layers", layers)
        self.experts = require_count("experts", experts, least=0)
        require_divisible(width, "features", heads, "heads")

        self.embedding = Embedding(vocabulary, width)
        for number in range(layers):
            mlp = Mixture(width, experts, top_k) if experts else MLP(width)
            self.add_module(f"block{number}", Block(width, heads, mlp, dropout))
        self.head = Head(width, vocabulary)
        if tied:
            self.head.output.weight = self.embedding.words.weight

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.children():
            x = layer(x)
        return x


class Embedding(nn.Module):
    """A learnt vector for each word, plus fixed waves that tell its position."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.words.weight, std=width**-0.5)  # small enough for a tied head
        self.positions: Callable[[int], Tensor] = torch.arange  # of so many tokens

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.words(tokens)
        width, positions = x.shape[-1], self.positions(tokens.shape[-1]).to(x.device)
        feature = torch.arange(width, device=x.device, dtype=torch.float64)
        angles = positions[:, None] / 10_000 ** (feature // 2 * 2 / width)
        return x * width**0.5 + torch.sin(angles + feature % 2 * math.pi / 2).to(x.dtype)


class Block(nn.Module):
    """Attention and then an MLP, each after a norm and added to its input."""

    def __init__(self, width: int, heads: int, mlp: nn.Module, dropout: float) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(width), Attention(width, heads)
        self.mlp_norm, self.mlp = nn.LayerNorm(width), mlp
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Attention(nn.Module):
    """Causal. `qkv` gives one head after another, so a slice of its features is whole heads."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_width = width // heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.attend = partial(F.scaled_dot_product_attention, is_causal=True)

    def forward(self, x: Tensor) -> Tensor:
        by_head = self.qkv(x).unflatten(-1, (-1, 3, self.head_width))
        q, k, v = by_head.transpose(-4, -3).unbind(-2)  # each (batch, heads, tokens, head_width)
        return self.out(self.attend(q, k, v).transpose(-3, -2).flatten(-2))


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))


class Mixture(nn.Module):
    """What `ExpertParallel` computes, the slow and plain way: every expert sees every token."""

    def __init__(self, width: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.top_k = require_count("top_k", top_k, most=experts)
        self.router = nn.Linear(width, experts, bias=False)
        self.experts = nn.ModuleList(MLP(width) for _ in range(experts))

    def forward(self, x: Tensor) -> Tensor:
        scores, chosen = self.router(x).softmax(-1).topk(self.top_k)
        outputs = torch.stack([expert(x) for expert in self.experts], -2)
        return (outputs.take_along_dim(chosen[..., None], -2) * scores[..., None]).sum(-2)


class Head(nn.Module):
    def __init__(self, width: int, vocabulary: int) -> None:
        super().__init__()
        self.norm, self.output = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.norm(x))
