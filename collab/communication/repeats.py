"""A shortcut for the allreduce that a loop makes again and again. Skip it at first reading.

Most of a small call's time goes to working out what the last one had worked out already. So a line
that repeats its call sends the same description again. If every other rank answers with those
very words, the call is agreed. If not, it goes on through `life.run`, like every other call.
"""

from itertools import repeat
from typing import Any

import numpy as np

from collab.communication import source_lines
from collab.communication.arrays import Operand, readable
from collab.communication.call.calls import Call, plain
from collab.communication.call.options import Options
from collab.communication.call.plans import Plan
from collab.communication.call.progress import progress
from collab.communication.call.transfers import CHUNK_BYTES
from collab.communication.dtypes import Array, combine, divide
from collab.communication.groups import Group
from collab.communication.interrupts import shield
from collab.costs.collectives import ALLREDUCE

_MOST_LINES = 256


class Repeats:
    """The latest allreduce on each of the user's lines, if it was a plain one on the host."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._by_line: dict[str, tuple[Call, tuple[Any, ...]]] = {}

    def allreduce(self, x: Any, op: str, details: Any, options: Options) -> Any:
        """Blocking, in place, and on the main thread."""
        group, where = self._group, source_lines.where(3)
        shared, details = group.shared, details if details is None else plain(details)
        if (known := self._by_line.get(where)) and not (
            (shield.depth and not options.lockstep) or progress.outstanding or group.workers
            or group.closed or shared.broken or shared.log.ops
        ):  # fmt: skip
            # A plain array is its own buffer, and making an Operand of it takes a while.
            like = None if type(x) is np.ndarray and x.flags.carray else readable(x, op, True)
            if known[1] == (_kind_of(x, like), op, details, options):
                earlier, flat = known[0], like.flat() if like else x.ravel()
                again = self._by_library if earlier.cargo is None else self._with_cargo
                with shield:
                    if not ((announced := not shield.pending) and again(earlier, flat, op)):
                        call = self._describe(x, op, details, options, where)
                        call.announced = announced
                        return progress.submit(call, True)
                    shared.bytes_sent += options.recorded and earlier.traffic.sent
                    return like.store(flat) if like else x

        call = self._describe(x, op, details, options, where)
        given, is_on_mpi = call.plan.like, call.route is group.cargo_route
        result = progress.submit(call, True)
        went_plainly = call.may_block if call.cargo is None else call.at_once
        if is_on_mpi and went_plainly and not options.pacer and given.array.nbytes <= CHUNK_BYTES:
            if len(self._by_line) >= _MOST_LINES:
                self._by_line.clear()
            kind = _kind_of(x, None if given.array is x else given)  # bfloat16 is seen as uint16
            self._by_line[where] = call, (kind, op, details, options)
        return result

    def _describe(self, x: Any, op: str, details: Any, options: Options, where: str) -> Call:
        group = self._group
        plan = Plan(ALLREDUCE, group.rank, group.size, x, None, op)
        return Call(group, options, plan, True, op, details, where)

    def _with_cargo(self, earlier: Call, flat: Array, op: str) -> bool:
        with progress.lock:
            cargoes = self._group.matcher.announce(earlier, flat.tobytes())
        if cargoes:
            parts = map(np.frombuffer, map(cargoes.get, self._group.members), repeat(flat.dtype))
            combine(np, [*parts], flat, earlier.dtype, op)
        return cargoes is not None

    def _by_library(self, earlier: Call, flat: Array, op: str) -> bool:
        group = self._group
        with progress.lock:
            if not group.matcher.announce(earlier, None, earlier.checked) and earlier.checked:
                return False
            group.host.allreduce(flat, flat, earlier)
        if op == "mean":
            divide(flat, earlier.dtype, group.size)
        return True


def _kind_of(x: Any, like: Operand | None) -> tuple[Any, ...]:
    return (like.shape, like.dtype, like.device) if like else (x.shape, x.dtype)
