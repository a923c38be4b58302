"""The networks of the built-in workloads."""

from itertools import pairwise

import torch
from torch import Tensor, nn


def mlp(*widths: int) -> nn.Module:
    """Linear layers with a ReLU between each two."""
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Block(nn.Module):
    """A pre-norm transformer layer with causal attention."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        batch, length, _ = x.shape
        by_head = self.attention_in(x).view(batch, length, 3, self.heads, -1)
        query, key, value = by_head.permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


def transformer(alphabet: int, context: int, width: int, heads: int, layers: int) -> nn.Module:
    """Scores for the next character at every position."""
    blocks = [Block(width, heads) for _ in range(layers)]
    return nn.Sequential(
        Embedding(alphabet, context, width),
        *blocks,
        nn.LayerNorm(width),
        nn.Linear(width, alphabet),
    )


class Embedding(nn.Module):
    """A learnt vector for each character, plus one for its position."""

    def __init__(self, alphabet: int, context: int, width: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(alphabet, width)
        self.positions = nn.Parameter(torch.randn(context, width))

    def forward(self, codes: Tensor) -> Tensor:
        return self.characters(codes) + self.positions[: codes.shape[1]]
