"""Splitting the vocabulary: each rank keeps the embeddings and the logits of its own words.

The output layer is a `ColumnParallel`. Gathering its logits would send a whole vocabulary of
numbers for each token, and the cross entropy here sends three.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from collab.arguments import require_choice
from collab.communication import Communicator
from collab.parallel.tensor.linear import sum_and_scatter_tokens
from collab.parallel.tensor.slices import SplitLayer, Splits, keep, require_divisible
from collab.training.operators import allreduce


class VocabularyParallelEmbedding(SplitLayer):
    """Keeps a slice of `embedding`'s words: (..., tokens) to (..., tokens, width).

    All ranks pass all tokens. With `sequence_parallel` each gets (..., tokens / ranks, width).
    """

    def __init__(
        self, embedding: nn.Embedding, comm: Communicator, *, sequence_parallel: bool = False
    ) -> None:
        super().__init__(embedding, nn.Embedding, comm, sequence_parallel)
        if embedding.max_norm is not None or embedding.scale_grad_by_freq or embedding.sparse:
            raise ValueError("a split embedding has no max_norm, scale_grad_by_freq or sparse")
        words = require_divisible(embedding.num_embeddings, "words of the vocabulary", comm.size)
        self.weight = keep(embedding, "weight", comm, dim=0)
        padding = embedding.padding_idx
        is_here = padding is not None and padding // words == comm.rank
        self.padding_idx = (padding or 0) % words if is_here else None

    def forward(self, tokens: Tensor) -> Tensor:
        is_mine, row = _find(tokens, len(self.weight), self.comm)
        # A word's owner looks it up, and the other ranks add zeros.
        x = torch.where(is_mine[..., None], F.embedding(row, self.weight, self.padding_idx), 0)
        if self.sequence_parallel:
            return sum_and_scatter_tokens(x, self.comm)
        return allreduce(x, self.comm, same_loss=True)

    def splits(self) -> Splits:
        return {"weight": (0, self.comm)}


def vocabulary_parallel_cross_entropy(
    logits: Tensor,
    targets: Tensor,
    comm: Communicator,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """torch's `cross_entropy` on every rank, from each rank's slice of the logits.

    `logits` is (..., vocabulary / ranks), and `targets` is (...) and the same on all ranks.
    Forward makes three allreduces of one number for each token. Backward sends nothing.
    """
    require_choice("reduction", reduction, ("mean", "sum", "none"))
    if logits.shape[:-1] != targets.shape:
        raise ValueError(
            f"logits of shape {tuple(logits.shape)} need targets of shape "
            f"{tuple(logits.shape[:-1])}, not {tuple(targets.shape)}: the words come last"
        )
    counts = targets != ignore_index
    is_mine, column = _find(torch.where(counts, targets, 0), logits.shape[-1], comm)

    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    largest = allreduce(logits.detach().amax(-1), comm, "max")
    shifted = logits - largest[..., None]  # so that exp cannot overflow
    total = allreduce(shifted.exp().sum(-1), comm, same_loss=True)
    target = torch.where(is_mine, shifted.gather(-1, column[..., None])[..., 0], 0)
    target = allreduce(target, comm, same_loss=True)

    losses = torch.where(counts, total.log() - target, 0)
    if reduction == "none":
        return losses
    return losses.sum() / counts.sum() if reduction == "mean" else losses.sum()


def _find(tokens: Tensor, words: int, comm: Communicator) -> tuple[Tensor, Tensor]:
    """Whether each token is one of this rank's `words`, and its place among its owner's."""
    vocabulary = torch.arange(words * comm.size, device=tokens.device)
    try:  # A token that no rank owns would count as zeros. `gather` refuses it.
        tokens = vocabulary.gather(0, tokens.flatten()).view(tokens.shape)
    except RuntimeError as error:
        raise IndexError(f"tokens are integers from 0 to {len(vocabulary) - 1}: {error}") from None
    return tokens // words == comm.rank, tokens % words
