"""From a model and a batch to a loss, in the ways that people write the two."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from collab.experiments.on_ranks.batches import rows_in

_LABELS = ("labels", "label")
_IGNORED = -100  # the target that cross-entropy leaves out


class Scored(NamedTuple):
    """A batch's mean loss, and what is needed to combine it with other batches'."""

    loss: Tensor
    batch: Any
    scores: Any  # the outputs, or their logits
    targets: Any
    by: str  # who computed the loss: "user", "model" or "default"

    @property
    def weight(self) -> int:
        """How many things the loss is a mean of: the targets that are not padding, or the rows."""
        if self.by == "user" or not _are_classes(targets := self.targets):
            return rows_in(self.batch)
        tokens = self.batch.get("input_ids") if isinstance(self.batch, Mapping) else None
        if self.by == "model" and _repeats(targets, tokens):
            targets = targets[:, 1:]  # a language model predicts all tokens but the first
        return int((targets != _IGNORED).sum())

    @property
    def hits(self) -> tuple[int, int]:
        """How many targets got the highest score, and of how many; zeros if that is unknown."""
        scores, targets = self.scores, self.targets
        if not (_are_classes(targets) and isinstance(scores, Tensor)):
            return 0, 0
        # Whoever else scores a dict of sequences may shift their labels first.
        unsure = isinstance(self.batch, Mapping) and self.by != "default" and targets.ndim > 1
        if unsure or scores.shape[:-1] != targets.shape or scores.shape[-1] == 1:
            return 0, 0
        return int((scores.argmax(-1) == targets).sum()), int((targets != _IGNORED).sum())


def score(model: nn.Module, batch: Any, loss: Any, bare: nn.Module) -> Scored:
    """Run `model` on the batch. `bare` is the model without any wrapper, for its signature."""
    args, keywords, targets = _arguments(batch, bare)
    outputs = model(*args, **keywords)
    scores = _field(outputs, "logits", outputs)
    if loss is not None:
        given = batch if isinstance(batch, Mapping) or targets is None else targets
        return Scored(loss(outputs, given), batch, scores, targets, "user")
    # A lone number is the loss only if the model was given all that a loss needs.
    saw_all = targets is None or (
        isinstance(batch, Mapping) and any(name in keywords for name in (*_LABELS, "batch"))
    )
    own = _field(outputs, "loss", outputs if saw_all and getattr(outputs, "ndim", 1) == 0 else None)
    if isinstance(own, Tensor):
        if own.numel() != 1:
            raise ValueError(
                f"the model's loss must be one number, not of shape {tuple(own.shape)}"
            )
        return Scored(own, batch, scores, targets, "model")
    # A model that could have given a loss for this dict has not found its labels there.
    missed = isinstance(batch, Mapping) and scores is not outputs and "labels" not in batch
    if missed or not (isinstance(scores, Tensor) and isinstance(targets, Tensor)):
        holds = f"the keys {list(batch)}" if isinstance(batch, Mapping) else "no targets"
        raise TypeError(
            f"there is no loss to train on: the model gave a {type(outputs).__name__} without one"
            + (f", and the batch has {holds}" if missed or targets is None else "")
            + '. Put "labels" in the batch, or pass Workload(loss=...)'
        )
    if _are_classes(targets):
        value = nn.functional.cross_entropy(scores.flatten(0, -2), targets.flatten().long())
    else:
        value = nn.functional.mse_loss(scores.reshape(targets.shape), targets)
    return Scored(value, batch, scores, targets, "default")


def unused_keys(batch: Any, bare: nn.Module) -> list[str]:
    """The tensors of a dict batch that are neither given to the model nor its targets."""
    if not isinstance(batch, Mapping):
        return []
    args, keywords, _ = _arguments(batch, bare)
    if args or keywords.get("batch") is batch:
        return []
    tensors = [key for key, value in batch.items() if isinstance(value, Tensor)]
    return [key for key in tensors if key not in (*keywords, *_LABELS)]


def _arguments(batch: Any, bare: nn.Module) -> tuple[Sequence[Any], Mapping[str, Any], Any]:
    """What the model is given, by place and by name; and the targets, if there are any."""
    if isinstance(batch, Mapping):
        return *_by_name(batch, bare), batch.get("labels", batch.get("label"))
    parts = batch if isinstance(batch, tuple | list) else (batch,)
    inputs, targets = (parts[:-1], parts[-1]) if len(parts) > 1 else (parts, None)
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        return *_by_name(inputs[0], bare), targets
    return inputs, {}, targets


def _by_name(batch: Mapping[str, Any], bare: nn.Module) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """The entries that `forward` names. If it names none, it may take the only input."""
    names = inspect.signature(bare.forward).parameters
    if "batch" in names and "batch" not in batch:
        return (), {"batch": batch}
    if any(each.kind is each.VAR_KEYWORD for each in names.values()):
        return (), batch
    if named := {key: value for key, value in batch.items() if key in names}:
        return (), named
    inputs = [x for key, x in batch.items() if key not in _LABELS and isinstance(x, Tensor)]
    if len(inputs) == 1:
        return inputs, {}
    raise TypeError(
        f"the batch has the keys {list(batch)}, and the model's forward takes {list(names)}. "
        "Rename them, or make the batch a tuple (inputs, targets) with collate="
    )


def _field(outputs: Any, name: str, default: Any) -> Any:
    if isinstance(outputs, Mapping):
        return outputs.get(name, default)
    return getattr(outputs, name, default)


def _are_classes(targets: Any) -> bool:
    return isinstance(targets, Tensor) and not targets.is_floating_point()


def _repeats(targets: Tensor, tokens: Any) -> bool:
    alike = isinstance(tokens, Tensor) and tokens.shape == targets.shape and tokens.ndim == 2
    return alike and bool(torch.all((targets == tokens) | (targets == _IGNORED)))
