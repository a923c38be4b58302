"""From the way in which a gradient is wrong, to the mistake that makes it so."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from collab.costs.units import name_ranks

Where = np.ndarray | slice
_ALL = slice(None)


class Reference(NamedTuple):
    """A parameter of the whole model, and its flattened gradient in one process."""

    weights: np.ndarray
    gradient: np.ndarray
    tolerance: float
    noise: float

    @property
    def allowed(self) -> float:
        return self.tolerance * rms(self.gradient) + self.noise

    @property
    def is_faint(self) -> bool:
        return 0 < rms(self.gradient) < 2 * self.noise

    def matches(self, gradient: np.ndarray, where: Where = _ALL) -> bool:
        return rms(gradient - self.gradient[where]) <= self.allowed


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2))) if values.size else 0.0


def factor_of(gradient: np.ndarray, reference: Reference, where: Where = _ALL) -> float | None:
    """The number, not zero, by which `gradient` is a multiple of the right one, if it is."""
    right = reference.gradient[where]
    if rms(right) <= reference.noise or not np.isfinite(gradient).all():
        return None
    factor = float(gradient @ right / (right @ right))
    return factor if factor and reference.matches(gradient / factor, where) else None


def cause(gradients: np.ndarray, held: np.ndarray, right: Reference, axes: dict[str, int]) -> str:
    """What is likely wrong, or "" if nothing is. The arrays have a row for each rank."""
    holders = np.flatnonzero(held.any(1)).tolist()
    wrong = [r for r in holders if not right.matches(gradients[r, held[r]], held[r])]
    if rms(right.gradient[~held.any(0)]) > right.allowed and not wrong:
        part = "a part of it" if holders else "it"
        return f"no rank holds {part}: check the slices, and that the mesh has all the ranks"
    if not wrong:
        return ""
    if broken := [rank for rank in wrong if not np.isfinite(gradients[rank]).all()]:
        return f"not finite on {name_ranks(broken, ' and ')}"
    if not gradients.any():
        return "no gradient: it is frozen, or behind a call that autograd cannot see, as comm's are"

    grid = (*axes.values(), -1)
    gradients, held = gradients.reshape(grid), held.reshape(grid)
    # Copies of one element lie along an axis. Where they differ, each may have only a part.
    apart = [at for at in range(len(axes)) if _spread(gradients, held, (at,)) > right.allowed]
    names = " and ".join(list(axes)[at] for at in apart)
    sums, copies = gradients.sum(tuple(apart)), held.sum(tuple(apart))
    where = np.nonzero(copies)[-1]
    factor = factor_of(sums[copies > 0], right, where)
    if factor and not apart:
        return _of_factor(factor, axes, right.tolerance)
    unsummed = f"not summed over {names}, and so different between replicas"
    for way, together in (("sum", sums), ("mean", sums / np.maximum(copies, 1))):
        if apart and right.matches(together[copies > 0], where):
            return f"{unsummed}: the {way} of the ranks' gradients is right"
    if factor and wrong == holders:
        return f"{unsummed}: their sum would be {_of_factor(factor, axes, right.tolerance)}"
    if _spread(gradients, held, tuple(range(len(axes)))) > right.allowed:
        along = f" along {names}" if apart else ""
        return f"different between replicas{along}, and wrong on {name_ranks(wrong, ' and ')}"
    return (
        f"wrong on {name_ranks(wrong, ' and ')}, and by no constant factor: the fault may be in a "
        "later layer, whose backward pass hands it a wrong gradient"
    )


def _spread(gradients: np.ndarray, held: np.ndarray, along: tuple[int, ...]) -> float:
    """How far the copies of an element lie from their mean along these axes."""
    copies = np.maximum(held.sum(along, keepdims=True), 1)
    return rms((gradients - gradients.sum(along, keepdims=True) / copies)[held])


def _of_factor(factor: float, axes: dict[str, int], tolerance: float) -> str:
    if factor < 0:
        return f"{factor:.3g} times what it should be: a sign is wrong"
    times = max(factor, 1 / factor)
    axes = {axis: size for axis, size in axes.items() if size > 1}
    for count in range(1, 4):
        sizes = {
            " times that of ".join(chosen): math.prod(axes[axis] for axis in chosen)
            for chosen in itertools.combinations_with_replacement(axes, count)
        }
        if fits := [name for name in sizes if math.isclose(sizes[name], times, rel_tol=tolerance)]:
            size = f"the size of {' or of '.join(fits)}"
            if factor > 1:
                return f"{sizes[fits[0]]} times too large, {size}: summed twice, or never divided"
            return f"{sizes[fits[0]]} times too small, {size}: divided by the wrong size, or twice"
    how = f"{times:.3g} times too {'large' if factor > 1 else 'small'}"
    for (wanted, above), (used, below) in itertools.permutations(axes.items(), 2):
        if math.isclose(above / below, factor, rel_tol=tolerance):
            return f"{how}: divided by the wrong size, that of {used} in place of {wanted}'s"
    return f"{how}, which is no axis's size: divided by the wrong size, such as a count of tokens"
