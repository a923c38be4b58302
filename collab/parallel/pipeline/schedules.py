"""Pipeline schedules: for each rank, the order of its forward and backward passes.

Each of the first four functions gives the actions of one rank of p, for m micro-batches.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from collab.arguments import require_count, require_name
from collab.parallel.pipeline import actions
from collab.parallel.pipeline.actions import Action, Slot

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from collab.results.pipeline import PipelineResult
    from collab.results.trace import TraceResult

Time = float | Sequence[float]  # one for all ranks, or one for each
_MOST_PASSES = 2**21
_MOST_DRAWN = 4096


def gpipe(rank: int, p: int, m: int) -> list[Action]:
    """All forward passes, and then all backward passes."""
    return [Action("F", i) for i in range(m)] + [Action("B", i) for i in range(m)]


def one_f_one_b(rank: int, p: int, m: int) -> list[Action]:
    """Just enough forward passes to fill the later ranks, and then one of each in turn."""
    forwards, backwards = ([Action(kind, i) for i in range(m)] for kind in "FB")
    return in_turns(forwards, backwards, warm_up=p - rank - 1)


def interleaved(rank: int, p: int, m: int, v: int = 1) -> list[Action]:
    """1F1B over v chunks: p micro-batches go through one chunk, and then through the next."""
    order = [(i, c) for first in range(0, m, p) for c in range(v) for i in range(first, first + p)]
    forwards = [Action("F", i, c) for i, c in order]
    backwards = [Action("B", i, v - 1 - c) for i, c in order]
    return in_turns(forwards, backwards, warm_up=2 * (p - rank - 1) + (v - 1) * p)


def zero_bubble(rank: int, p: int, m: int) -> list[Action]:
    """ZB-H1: 1F1B with each W put off by `rank` micro-batches, as no other rank waits for it."""
    row = []
    for action in one_f_one_b(rank, p, m):
        row.append(action)
        if action.kind == "B" and action.microbatch >= rank:
            row.append(Action("W", action.microbatch - rank))
    return row + [Action("W", i) for i in range(max(m - rank, 0), m)]


def in_turns(forwards: list[Action], backwards: list[Action], warm_up: int) -> list[Action]:
    """`warm_up` forward passes, then a forward and a backward in turn, then the last backwards."""
    row = forwards[:warm_up]
    for turn, backward in enumerate(backwards):
        row += [*forwards[warm_up + turn : warm_up + turn + 1], backward]
    return row


_ROWS: dict[str, Any] = {
    "gpipe": gpipe,
    "1f1b": one_f_one_b,
    "interleaved": interleaved,
    "zero-bubble": zero_bubble,
}


def schedule(name: str, ranks: int, microbatches: int, *, chunks: int = 1) -> Schedule:
    """`gpipe`, `1f1b`, `zero-bubble`, or `interleaved` with `chunks` stages on each rank."""
    name = str(name).lower().replace("_", "-")
    require_name("schedule", name, _ROWS)
    p, m = require_count("ranks", ranks), require_count("microbatches", microbatches)
    v = require_count("chunks", chunks)
    require_count("ranks times microbatches times chunks", p * m * v, most=_MOST_PASSES)
    if v > 1 and name != "interleaved":
        raise ValueError(f"{name} has one chunk on each rank, not {v}: use 'interleaved'")
    if name == "interleaved" and m % p:
        raise ValueError(
            f"interleaved takes micro-batches in groups of one for each rank, and {p} ranks do "
            f"not divide {m} micro-batches"
        )
    sizes = (p, m, v) if v > 1 else (p, m)
    return Schedule([_ROWS[name](rank, *sizes) for rank in range(p)])


class Schedule(list[list[Action]]):
    """A list of actions for each rank, such as `Schedule(["F0 F1 B0 B1", "F0 B0 F1 B1"])`.

    An action is `"F3"` or `("F", 3)`; for chunk 1, `"F3.1"` or `("F", 3, 1)`. The lists may be
    edited. Times are in any unit, for one micro-batch through all chunks of a rank: `backward`
    is the whole pass, and `weight` the part that a W takes, by default half.
    """

    def __init__(self, rows: Any) -> None:
        super().__init__(actions.parse(rows))

    @property
    def microbatches(self) -> int:
        return actions.extent(actions.parse(self))[0]

    @property
    def chunks(self) -> int:
        return actions.extent(actions.parse(self))[1]

    @property
    def name(self) -> str | None:
        """That of the shipped schedule with these very actions, if there is one."""
        rows = actions.parse(self)
        m, v = actions.extent(rows)
        for name in _ROWS:
            fits = m % len(rows) == 0 if name == "interleaved" else v == 1
            if fits and rows == schedule(name, len(rows), m, chunks=v):
                return name
        return None

    def validate(self, microbatches: int | None = None) -> None:
        """Raise a ValueError that explains a missing or misplaced action, or a deadlock."""
        rows = actions.parse(self)
        m, v = actions.extent(rows)
        actions.require_complete(rows, microbatches or m, v)
        actions.play(rows, lambda rank, action: 1)

    def timeline(
        self,
        forward: Time = 1,
        backward: Time = 2,
        weight: Time | None = None,
        *,
        transfer: float = 0,
    ) -> list[Slot]:
        """When each action starts and ends, if a message between two ranks takes `transfer`."""
        rows = actions.parse(self)
        m, v = actions.extent(rows)
        actions.require_complete(rows, m, v)
        f, b = _by_rank("forward", forward, len(rows)), _by_rank("backward", backward, len(rows))
        w = [x / 2 for x in b] if weight is None else _by_rank("weight", weight, len(rows))
        if any(part > whole for part, whole in zip(w, b, strict=True)):
            raise ValueError(f"weight is a part of backward, so {weight} cannot exceed {backward}")
        present = [set(row) for row in rows]

        def length(rank: int, action: Action) -> float:
            if action.kind == "B":
                return (b[rank] - w[rank] * (action.to("W") in present[rank])) / v
            return (f if action.kind == "F" else w)[rank] / v

        return actions.play(rows, length, *_by_rank("transfer", transfer, 1))

    def duration(
        self,
        forward: Time = 1,
        backward: Time = 2,
        weight: Time | None = None,
        *,
        transfer: float = 0,
    ) -> float:
        """How long a step takes."""
        return max(slot.end for slot in self.timeline(forward, backward, weight, transfer=transfer))

    def held(self) -> list[int]:
        """The most activations that each rank holds, each of one micro-batch in one chunk."""
        self.validate()
        most = []
        for row in actions.parse(self):
            frees = {action.to("F"): action for action in row}  # the last of its passes
            changes = ((a.kind == "F") - (frees[a.to("F")] == a) for a in row)
            most.append(max(accumulate(changes)))
        return most

    def plan(
        self, forward: Time = 1, backward: Time = 2, weight: Time | None = None
    ) -> PipelineResult:
        """The timeline as a `Result`, to plot, export or summarise."""
        from collab.results.pipeline import planned

        return planned(self.timeline(forward, backward, weight), self.name)

    def plot(self, ax: Axes | None = None, **times: Any) -> Axes:
        """Draw `plan(**times)`."""
        return self.plan(**times).plot(ax)

    def compare(self, trace: TraceResult, ranks: Sequence[int] | None = None) -> PipelineResult:
        """The last step in `trace`, beside the plan for the times that its actions took.

        If the trace has several pipelines, `ranks` are those of one, as the world numbers them.
        """
        from collab.results.pipeline import compared

        self.validate()
        rows = actions.parse(self)
        return compared(trace, rows, ranks, lambda length: actions.play(rows, length), self.name)

    def __repr__(self) -> str:
        rows = (row if isinstance(row, str) else " ".join(map(str, row)) for row in self)
        return "\n".join(f"rank {rank}: {row}" for rank, row in enumerate(rows))

    def _repr_svg_(self) -> str | None:
        from collab.results.export import content

        if sum(map(len, self)) > _MOST_DRAWN:
            return None
        try:
            plan = self.plan()
        except ValueError:  # it has no timeline, and `validate` says why
            return None
        return content(plan, Path("schedule.svg"), "notebook", None, {}).decode()


def _by_rank(name: str, time: Time, ranks: int) -> list[float]:
    times = np.asarray(time)
    is_number = times.dtype.kind in "iuf" and times.shape in ((), (ranks,))
    if not (is_number and all(isfinite(each) and each >= 0 for each in times.flat)):
        each = f", or one for each of the {ranks} ranks" * (ranks > 1)
        raise ValueError(f"{name} must be a number from 0 up{each}, not {time!r:.60}")
    return np.broadcast_to(times, ranks).astype(float).tolist()
