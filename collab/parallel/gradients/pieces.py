"""Which piece of the whole model a rank's parameter is.

A learner's layers do not say what they have cut, so each piece is found by its values.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from collab.parallel.gradients.causes import Reference, factor_of, rms
from collab.torch_private import as_plain_tensors
from collab.training.zero.shard import Shard


class Values(NamedTuple):
    weights: np.ndarray
    gradient: np.ndarray  # zeros, if it has none


# Where a piece's elements lie in the flattened whole, and their gradients.
Piece = tuple[np.ndarray, np.ndarray]


class _Place(NamedTuple):
    """Where a piece's weights fit. Norms and biases often start alike, so the first four choose."""

    likeness: int  # of the gradients
    common_words: int  # at the end of the two names
    is_free: bool
    is_beside_the_piece_before: bool
    whole: str
    positions: np.ndarray


def values_of(param: Tensor, dtype: torch.dtype) -> Values:
    """In float64 on the host, the weights rounded to `dtype`. Data-parallel shards are joined."""

    def joined(tensor: Tensor | None, dtype: torch.dtype) -> np.ndarray:
        tensor = torch.zeros_like(param) if tensor is None else tensor
        if hasattr(tensor, "full_tensor"):  # torch's DTensor
            tensor = tensor.full_tensor()
        array = tensor.detach().to_dense().cpu().to(dtype).double().numpy().copy()
        if isinstance(param, Shard):
            comm, shape = param._whole
            return comm._unrecorded.allgather(array).ravel()[: shape.numel()].reshape(shape)
        return array

    with as_plain_tensors():
        return Values(joined(param, dtype), joined(param.grad, torch.float64))


def locate(
    own: dict[str, Values], references: dict[str, Reference]
) -> tuple[dict[str, list[Piece]], list[str]]:
    """This rank's pieces of each whole parameter, and the names of those that fit nowhere."""
    pieces: dict[str, list[Piece]] = {name: [] for name in references}
    strays, layer, rows = [], "", np.arange(0)  # the last two are of the piece before
    for name, (weights, gradient) in own.items():
        if not weights.size:
            continue
        name = ".".join(word for word in name.split(".") if word != "module")  # a wrapper's
        gradient = gradient.ravel()
        places = [
            _Place(
                _likeness(gradient, reference, index.ravel()),
                _common_words(name, whole),
                not pieces[whole],
                whole.rpartition(".")[0] == layer,
                whole,
                index,
            )
            for whole, reference in references.items()
            for index in _places(weights, reference.weights, rows)
        ]
        if not places:
            strays.append(name)
            continue
        *_, whole, index = max(places, key=lambda place: place[:4])
        # Of two copies of a piece on one rank, a wrong one goes last, and so is the one judged.
        is_right = references[whole].matches(gradient, index.ravel())
        pieces[whole].insert(0 if is_right else len(pieces[whole]), (index.ravel(), gradient))
        layer = whole.rpartition(".")[0]
        if index.ndim == 2:
            rows = index[:, 0] // references[whole].weights.shape[1]
    return pieces, strays


def _common_words(name: str, other: str) -> int:
    pairs = zip(reversed(name.split(".")), reversed(other.split(".")), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _likeness(gradient: np.ndarray, reference: Reference, where: np.ndarray) -> int:
    """2 for the gradient there or a multiple of it, 1 for what may be a part of it, and else 0."""
    right = reference.gradient[where]
    if factor_of(gradient, reference, where) or reference.matches(gradient, where):
        return 2 if gradient.any() else 0
    return int(np.mean(gradient * right) > 0.4 * rms(gradient) * rms(right))


def _places(piece: np.ndarray, whole: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Each way in which `piece` lies in `whole`, as flat positions in the shape of `piece`."""
    if piece.ndim != whole.ndim or piece.flat[0] not in whole:
        return
    positions = np.arange(whole.size).reshape(whole.shape)
    # A bias is likely cut as its weight is, and a weight may be kept as (in, out), for x @ w.
    as_its_weight = [rows] if piece.shape == rows.shape and rows.max() < len(whole) else []
    transposed = (i.T for i in _slices(piece.T, whole, positions)) if piece.ndim == 2 else ()
    blocks, slices = _blocks(piece, positions), _slices(piece, whole, positions)
    for index in itertools.chain(as_its_weight, blocks, slices, transposed):
        if index.shape == piece.shape and np.array_equal(whole.flat[index], piece):
            yield index


def _blocks(piece: np.ndarray, positions: np.ndarray) -> Iterator[np.ndarray]:
    """The equal, contiguous parts of that shape."""
    cuts = [
        [slice(begin, begin + part) for begin in range(0, length, part)]
        for part, length in zip(piece.shape, positions.shape, strict=True)
    ]
    return (np.asarray(positions[block]) for block in itertools.product(*cuts))


def _slices(piece: np.ndarray, whole: np.ndarray, positions: np.ndarray) -> Iterator[np.ndarray]:
    """Any choice of rows or of columns: unequal parts, or some heads of a fused projection."""
    for dim in range(piece.ndim):
        if np.delete(piece.shape, dim).tolist() == np.delete(whole.shape, dim).tolist():
            numbers = {row.tobytes(): n for n, row in enumerate(np.moveaxis(whole, dim, 0))}
            chosen = [numbers.get(row.tobytes(), 0) for row in np.moveaxis(piece, dim, 0)]
            if len(set(chosen)) == len(chosen):
                yield positions.take(chosen, dim)
