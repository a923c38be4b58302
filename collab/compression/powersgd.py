"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): a low-rank mean by one power iteration a call."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from collab.arguments import require_count
from collab.communication import Communicator
from collab.communication.dtypes import Array
from collab.compression.reducer import FeedbackReducer
from collab.compression.scheme import ArrayScheme, Scheme, State, Vector, all_finite


class PowerSGD(FeedbackReducer):
    """Sends each matrix as two factors of `rank` columns, through two plain allreduces.

    With `shapes`, the input is those tensors one after another, as in a bucket of gradients. A
    tensor is a matrix of its first axis by the rest; vectors, and matrices that are no larger
    than their factors, are sent exactly. Without `shapes`, a vector is folded into a square.
    """

    _replicated = ("right_factors",)

    def __init__(
        self,
        comm: Communicator,
        rank: int = 4,
        *,
        shapes: Iterable[Sequence[int]] | None = None,
        error_feedback: bool = True,
        seed: int = 0,
    ) -> None:
        require_count("rank", rank)
        if error_feedback not in (True, False):
            raise ValueError(f"PowerSGD's error_feedback is True or False, not {error_feedback!r}")
        self.rank, self.error_feedback = int(rank), bool(error_feedback)
        self.shapes = None if shapes is None else [tuple(map(int, shape)) for shape in shapes]
        settings = f"rank={self.rank}, error_feedback={self.error_feedback}, shapes={self.shapes}"
        super().__init__(comm, f"PowerSGD({settings})", (self.error_feedback, False), seed)

    def with_shapes(self, shapes: Iterable[Sequence[int]]) -> "PowerSGD":
        """A new reducer with these settings, for a buffer of the given tensors."""
        return PowerSGD(
            self.comm, self.rank, shapes=shapes, error_feedback=self.error_feedback, seed=self._seed
        )

    def _new_scheme(self, vector: Vector, shape: tuple[int, ...]) -> Scheme:
        shapes = self.shapes
        if shapes is None:
            side = math.isqrt(vector.size)
            shapes = [(side, -(-vector.size // side)) if len(shape) == 1 and side else shape]
        elif (total := sum(map(math.prod, shapes))) != vector.size:
            raise ValueError(f"shapes add up to {total} elements, but the array has {vector.size}")
        return _PowerIteration(vector, shapes, self.rank)


@dataclass(frozen=True)
class _Matrix:
    place: slice
    rows: int
    columns: int

    def of(self, flat: Array, xp: Any) -> Array:
        values = flat[self.place]
        if missing := self.rows * self.columns - values.size:
            values = xp.concatenate([values, xp.zeros(missing, np.float32)])
        return values.reshape(self.rows, self.columns)

    def put(self, flat: Array, matrix: Array) -> None:
        flat[self.place] = matrix.ravel()[: self.place.stop - self.place.start]


class _PowerIteration(ArrayScheme):
    def __init__(self, vector: Vector, shapes: list[tuple[int, ...]], rank: int) -> None:
        super().__init__(vector)
        self._rank = rank
        self._matrices: list[_Matrix] = []
        self._exact: list[slice] = []
        at = 0
        for shape in shapes:
            place = slice(at, min(at + math.prod(shape), vector.size))
            rows, columns = math.prod(shape[:1]), math.prod(shape[1:])
            if (rows + columns) * rank < place.stop - at:
                self._matrices.append(_Matrix(place, rows, columns))
            else:
                self._exact.append(place)
            at = place.stop

    def step(
        self, x: Array, state: State, seed: tuple[int, ...], signature: tuple
    ) -> tuple[Array, State]:
        vector, xp, layout = self.vector, self.vector.xp, self._matrices
        with vector.phase("encode"):
            due = x + state.get("worker_error", 0)
            matrices = [matrix.of(due, xp) for matrix in layout]
            guesses = self._guesses(state, seed[0])
            lefts = [matrix @ guess for matrix, guess in zip(matrices, guesses, strict=True)]
            exact = [due[place] for place in self._exact]
            message = _join(lefts + exact, xp)
        vector.comm.allreduce(message, op="mean", signature=signature)
        mean, sent = xp.full_like(due, np.nan), due.copy()
        if not all_finite(message):
            return mean, {}

        with vector.phase("server"):
            parts = _split(message, lefts + exact)
            for place, part in zip(self._exact, parts[len(lefts) :], strict=True):
                mean[place] = part
            lefts = [xp.linalg.qr(left)[0] for left in parts[: len(lefts)]]
            own = [matrix.T @ left for matrix, left in zip(matrices, lefts, strict=True)]
        if not layout:
            return mean, {}
        message = vector.comm.allreduce(_join(own, xp), op="mean")

        with vector.phase("decode"):
            rights = _split(message, own)
            for matrix, left, right, mine in zip(layout, lefts, rights, own, strict=True):
                matrix.put(mean, left @ right.T)
                if vector.keep_worker:
                    matrix.put(sent, left @ mine.T)
            guesses = [_next_guess(*pair, xp) for pair in zip(rights, guesses, strict=True)]
            return mean, {"worker_error": due - sent, "right_factors": _join(guesses, xp)}

    def _guesses(self, state: State, seed: int) -> list[Array]:
        """The last call's right factors or, at first, the same random ones on every rank."""
        xp = self.vector.xp
        shaped = [xp.empty((matrix.columns, self._rank), np.float32) for matrix in self._matrices]
        flat = state.get("right_factors")
        if flat is None:
            size = sum(guess.size for guess in shaped)
            flat = xp.asarray(np.random.default_rng(seed).standard_normal(size, np.float32))
        return _split(flat, shaped)


def _next_guess(right: Array, previous: Array, xp: Any) -> Array:
    # Columns are scaled to 1, or the next product would square the input's magnitude. A column
    # of zeros would stay zero for ever, so it keeps its previous direction.
    peaks = abs(right).max(axis=0)
    return xp.where(peaks > 0, right / xp.where(peaks > 0, peaks, 1), previous)


def _join(arrays: list[Array], xp: Any) -> Array:
    return xp.concatenate([array.ravel() for array in arrays])


def _split(flat: Array, like: list[Array]) -> list[Array]:
    parts, at = [], 0
    for array in like:
        parts.append(flat[at : at + array.size].reshape(array.shape))
        at += array.size
    return parts
