"""Inputs for each collective whose right answer every rank can work out by itself.

The values are float32 multiples of 1/256, so their sums are exact in any order. They repeat with
a prime period, so that filling and checking a large array needs no second one.
"""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np

from collab.communication import Communicator
from collab.communication.arrays import Operand
from collab.communication.dtypes import Array
from collab.costs import collectives as table
from collab.costs.bandwidth import PIECEWISE

# Those that move data, and that all ranks call alike.
COLLECTIVES = tuple(name for name in table.FORMULAS if not table.COLLECTIVES[name].is_message)
IN_PLACE = ("allreduce", "reduce", "broadcast")
_ROWS = (table.ROWS, table.RAGGED)
ITEM_BYTES = 4
_PERIOD = 65521
_SHIFT = 7919  # between one rank's values and the next one's


@cache
def _pattern() -> np.ndarray:
    return np.round(np.random.default_rng(0).standard_normal(_PERIOD, np.float32) * 256) / 256


def of_rank(rank: int, first: int = 0) -> np.ndarray:
    """One period of a rank's values, from its element `first` on."""
    return np.roll(_pattern(), -(rank * _SHIFT + first))


@lru_cache(maxsize=8)
def total(n: int) -> np.ndarray:
    """One period of the sum over `n` ranks."""
    return sum(map(of_rank, range(1, n)), of_rank(0))


def _periods(flat: Array) -> tuple[Array, Array]:
    whole = flat.size // _PERIOD
    return flat[: whole * _PERIOD].reshape(whole, _PERIOD), flat[whole * _PERIOD :]


def granule(collective: str, n: int) -> int:
    """A size in bytes must be a multiple of this."""
    return ITEM_BYTES * (n if collective in PIECEWISE else 1)


@dataclass(frozen=True)
class Case:
    """One call: the root is rank 0, reductions are sums, and `sendrecv` shifts to the right."""

    comm: Communicator
    collective: str
    size: int  # bytes, as nccl-tests counts them

    @property
    def length(self) -> int:
        """Elements in the array, or in each rank's piece of it."""
        return self.size // granule(self.collective, self.comm.size)

    def new_input(self) -> Array:
        if self.collective == "scatter" and self.comm.rank:
            return None
        gives, xp = table.COLLECTIVES[self.collective].gives, self.comm.xp
        x = xp.empty((self.comm.size, self.length) if gives in _ROWS else self.length, np.float32)
        return self.fill(list(x) if gives == table.RAGGED else x)

    def fill(self, x: Array, first: int = 0) -> Array:
        if isinstance(x, list):
            return [self.fill(part, row * self.length) for row, part in enumerate(x)]
        period = self.comm.xp.asarray(of_rank(self.comm.rank, first))
        body, tail = _periods(x.reshape(-1))
        body[...], tail[...] = period, period[: tail.size]
        return x

    def result_shape(self) -> tuple[int, ...]:
        has_rows = table.COLLECTIVES[self.collective].gets in _ROWS
        return (self.comm.size, self.length) if has_rows else (self.length,)

    def expected_period(self, row: int = 0) -> np.ndarray:
        n, rank = self.comm.size, self.comm.rank
        match self.collective:
            case "allreduce" | "reduce":
                return total(n)
            case "reduce_scatter":
                return np.roll(total(n), -rank * self.length)
            case "scatter" | "alltoall" | "alltoallv":
                return of_rank(row, rank * self.length)
            case "sendrecv":
                return of_rank((rank - 1) % n)
        return of_rank(row)

    def fault(self, result: Any, x: Array) -> str | None:
        """What is wrong with what a call on `x` returned, in words; None if nothing is."""
        if table.COLLECTIVES[self.collective].to_root and self.comm.rank:
            return None
        if result is None and self.collective in IN_PLACE:
            result = x
        if result is None:
            return "it returned nothing"
        shape = self.result_shape()
        try:
            if isinstance(result, list | tuple) and len(shape) == 2:
                rows = [Operand(row).array for row in result]
                found = (
                    len(rows),
                    *next((r.shape for r in rows if r.shape != shape[1:]), shape[1:]),
                )
            else:
                array = Operand(result).array
                rows, found = [array] if array.ndim < 2 else list(array), array.shape
        except TypeError:
            return f"it returned a {type(result).__name__}, not an array"
        if found != shape:
            return f"the result has shape {found}, not {shape}"
        for number, row in enumerate(rows):
            expected = self.expected_period(number)
            if (at := self._first_difference(row, expected)) is not None:
                place = f"{number}, {at}" if len(shape) == 2 else at
                return f"element [{place}] is {float(row[at]):g}, not {expected[at % _PERIOD]:g}"
        return None

    def alignment(self, flat: Array) -> float:
        """The dot product of `flat` with the right result."""
        period = self.comm.xp.asarray(self.expected_period())
        body, tail = _periods(flat)
        return float((body.sum(axis=0) * period).sum() + (tail * period[: tail.size]).sum())

    def _first_difference(self, row: Array, expected: np.ndarray) -> int | None:
        xp = self.comm.xp
        period = xp.asarray(expected)
        body, tail = _periods(xp.asarray(row))
        # Not equality: a mean multiplied by n is a fair way to the sum.
        step = 64
        blocks = [(at * _PERIOD, body[at : at + step]) for at in range(0, len(body), step)]
        for first, block in [*blocks, (body.size, tail)]:
            right = abs(block - period[: block.shape[-1]]) < 1e-3
            if not right.all():
                return first + int(right.argmin())
        return None
