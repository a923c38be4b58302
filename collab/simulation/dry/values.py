"""What a call gives in a dry run. Lengths, flags and other small arrays keep real values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from collab.communication.dtypes import UFUNCS
from collab.costs.collectives import ONE, RAGGED, ROWS, Collective
from collab.simulation.dry.tensors import at_users_line, forget_values, is_known

_MOST_BYTES = 1 << 26


def nbytes(x: Any) -> int:
    if isinstance(x, list | tuple):
        return sum(map(nbytes, x))
    if isinstance(x, Tensor):
        return math.prod(x.shape) * x.element_size()
    return 0 if x is None else np.asarray(x).nbytes


def values_of(x: Any, copies: int = 1) -> Any:
    """A copy in NumPy, or None. A tensor of floats is data, and the other ranks' is not known.

    The call's result is worked out from so many `copies`.
    """
    if isinstance(x, list | tuple):
        parts = [values_of(part, copies) for part in x]
        return None if any(part is None for part in parts) else parts
    is_small = nbytes(x) * copies <= _MOST_BYTES
    if isinstance(x, Tensor):
        has_values = is_small and is_known(x) and not x.is_floating_point()
        return x.data.numpy().copy() if has_values else None
    if not is_small:
        words = "NumPy arrays take real memory, also in a dry run: for data, use torch.empty(shape)"
        raise ValueError(at_users_line(words))
    return np.array(x)


def outcome(row: Collective, given: Sequence[Any], rank: int, op: Any, root: int | None) -> Any:
    """Of a collective, from every rank's values."""
    parts = given if row.gives is ONE else [each[rank] for each in given]
    if row.reduces:
        total = getattr(np, UFUNCS[op]).reduce(parts)
        return total / len(parts) if op == "mean" else total
    if row.gets is ONE:
        return parts[root or 0]
    return list(parts) if row.gets is RAGGED else np.stack(parts)


def unknown_outcome(row: Collective, x: Any, n: int, rank: int) -> Any:
    """A tensor of the right shape, if all ranks give one like `x`."""
    part = (x if row.gives is ONE else x[rank]).data
    if is_known(part):
        forget_values(part := part.clone())
    whole = part.expand(n, *part.shape) if row.gets in (ROWS, RAGGED) else part
    return list(whole.contiguous()) if row.gets is RAGGED else whole


def stored(values: Any, target: Any, like: Any) -> Any:
    """`values` in `target`, or else in a new array of the kind of `like`."""
    like = like[0] if isinstance(like, list | tuple) else like
    if isinstance(values, list) or isinstance(target, list | tuple):
        pairs = zip(values, target or [None] * len(values), strict=True)
        return [stored(each, place, like) for each, place in pairs]
    if isinstance(like, Tensor):
        values = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
        if target is None:
            return values.to(like.dtype, copy=True, memory_format=torch.contiguous_format)
        target.data.copy_(values if values.shape == target.shape else values.reshape(target.shape))
    elif isinstance(target, np.ndarray):
        target[...] = values
    else:
        return np.array(values) if target is None else values.item()
    return target
