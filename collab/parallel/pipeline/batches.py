"""Cutting a batch into micro-batches, and each one's share of the mean loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from collab.communication import Communicator

Batch = Tensor | tuple[Tensor, ...] | list[Tensor] | None
Count = Callable[[Any], Tensor | int]
_IGNORED = -100  # the label that torch's losses leave out


def as_tensors(what: str, value: Any) -> list[Tensor]:
    tensors = list(value) if isinstance(value, tuple | list) else [value]
    if not tensors or not all(isinstance(x, Tensor) for x in tensors):
        raise TypeError(f"{what} must be a tensor or a tuple of tensors, not {value!r:.60}")
    return tensors


def require_whole_batch(inputs: Batch, targets: Batch, m: int, comm: Communicator) -> None:
    """All ranks hear how many rows the first and the last have, so all refuse alike."""
    heard = comm._barrier_with((_rows(inputs), _rows(targets)), "a pipeline's step")
    rows, labels = heard[0][0], heard[-1][1]
    if min(rows, labels) < 0:
        raise ValueError(
            "the first rank needs the inputs and the last the targets, each a tensor or a tuple "
            "of tensors with one row for each sample along the first axis"
        )
    if rows != labels:
        raise ValueError(f"the inputs have {rows} rows, but the targets have {labels}")
    if rows < m:
        raise ValueError(f"a batch of {rows} rows cannot be cut into {m} micro-batches")


def _rows(batch: Batch) -> int:
    """-1 if it is no batch."""
    tensors = batch if isinstance(batch, tuple | list) else [batch]
    lengths = {len(x) if isinstance(x, Tensor) and x.ndim else -1 for x in tensors}
    return lengths.pop() if len(lengths) == 1 else -1


def cut(batch: Any, m: int) -> list[Any]:
    """Into m micro-batches along the first axis. The first ones take the rows left over."""
    if isinstance(batch, Tensor):
        # Copies, since a stage that writes to one view would spoil the others for autograd.
        return [part.clone() for part in batch.tensor_split(m)]
    return list(zip(*(cut(x, m) for x in batch), strict=True))


def terms(targets: Any) -> Tensor | int:
    """What a mean loss divides by, up to a constant: the labels that count, or else the rows."""
    if isinstance(targets, Tensor):
        return (targets != _IGNORED).sum() if targets.dtype == torch.int64 else len(targets)
    return len(targets[0])


def shares(targets: list[Any], count: Count) -> Tensor:
    """The mean over the batch is the sum of the micro-batches' means, each times its share."""
    counts = torch.stack([torch.as_tensor(count(part)) for part in targets]).double()
    return counts / counts.sum()


def as_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"loss must return a micro-batch's mean as a scalar tensor, not {found}")
    return loss.reshape(()) if loss.ndim else loss


def mean(losses: dict[int, Tensor], shares: Tensor) -> Tensor:
    """Of the batch, from each micro-batch's."""
    means = torch.stack([losses[i] for i in range(len(shares))])
    shares = shares.to(means)
    return (torch.where(shares > 0, means, 0) * shares).sum()  # the mean of nothing is NaN
