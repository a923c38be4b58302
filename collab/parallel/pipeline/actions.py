"""The actions of a pipeline's schedule: how they are spelt, what each waits for, and when it runs.

With p ranks, chunk c of rank r is stage c·p + r of the model. A send never holds up its sender,
so an action waits only for the one before it on its rank, and for one message.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from collab.arguments import require_count

_KINDS = {"f": "F", "b": "B", "i": "I", "w": "W"}
_KINDS |= {"forward": "F", "fwd": "F", "backward": "B", "bwd": "B", "weight": "W", "weights": "W"}
_SPELLING = re.compile(r"(\d*)([a-z]+)\s*(\d+)(?:\.(\d+))?")


class Action(NamedTuple):
    """`F` is a forward pass and `B` a backward pass, less its weight gradients if a `W` follows."""

    kind: str
    microbatch: int
    chunk: int = 0

    def __str__(self) -> str:
        return f"{self.kind}{self.microbatch}" + (f".{self.chunk}" if self.chunk else "")

    def __repr__(self) -> str:
        return repr(str(self))

    def to(self, kind: str) -> "Action":
        """Another pass of the same micro-batch through the same chunk."""
        return Action(kind, self.microbatch, self.chunk)


Rows = list[list[Action]]  # by rank
Place = tuple[int, Action]  # a rank, and an action of that rank


class Slot(NamedTuple):
    rank: int
    action: Action
    start: float
    end: float


def parse(rows: Any) -> Rows:
    """From a list, or a dict by rank, of each rank's actions; or from text, a line to a rank."""
    if isinstance(rows, str):
        rows = [line for line in rows.splitlines() if line.strip()]
    elif isinstance(rows, Mapping):
        if set(rows) != set(range(len(rows))):
            raise ValueError(f"a schedule's keys must be the ranks from 0 up, not {list(rows)}")
        rows = [rows[rank] for rank in range(len(rows))]
    if not isinstance(rows, Iterable) or not (rows := list(rows)):
        raise ValueError(f"a schedule is a list of actions for each rank, not {rows!r:.60}")
    return [_parse_row(row, rank, len(rows)) for rank, row in enumerate(rows)]


def _parse_row(row: Any, rank: int, ranks: int) -> list[Action]:
    if isinstance(row, str):
        row = re.sub(r"^\s*(rank)?\s*\d+\s*:|,", " ", row, flags=re.IGNORECASE).split()
    if not isinstance(row, Iterable):
        raise ValueError(f"rank {rank} needs a list of actions, not {row!r:.60}")
    actions = [_parse_action(item, rank, ranks) for item in row if item is not None]  # None: idle
    present = set(actions)
    for action in actions:  # torch writes I for a B that leaves its weight gradients to a W
        if action.kind == "I" and action.to("W") not in present:
            raise ValueError(f"rank {rank} lacks {action.to('W')}, the other half of {action}")
    return [action.to("B") if action.kind == "I" else action for action in actions]


def _parse_action(item: Any, rank: int, ranks: int) -> Action:
    stage, parts = "", item
    if isinstance(item, str) and (found := _SPELLING.fullmatch(item.strip().lower())):
        stage, kind, *digits = found.groups()
        parts = (kind, *(int(number) for number in digits if number))
    if not (
        isinstance(parts, tuple | list) and len(parts) in (2, 3) and str(parts[0]).lower() in _KINDS
    ):
        raise ValueError(
            f"rank {rank} has {item!r:.60}, which is no action. Write F, B or W and a micro-batch, "
            "as in 'F3' or ('F', 3); for chunk 1, 'F3.1' or ('F', 3, 1)"
        )
    numbers = [require_count(f"a number in {item!r}", number, 0) for number in parts[1:]]
    if stage:  # torch's spelling, in which 5F3 is stage 5's
        if int(stage) % ranks != rank:
            raise ValueError(f"rank {rank} has {item}, but stage {stage} is on another rank")
        numbers[1:] = [int(stage) // ranks]
    return Action(_KINDS[str(parts[0]).lower()], *numbers)


def extent(rows: Rows) -> tuple[int, int]:
    """The numbers of micro-batches and of chunks."""
    actions = [action for row in rows for action in row] or [Action("F", 0)]
    return max(a.microbatch for a in actions) + 1, max(a.chunk for a in actions) + 1


def neighbour(rank: int, action: Action, ranks: int, chunks: int, step: int) -> Place | None:
    """The action that takes this one's result (`step=1`), or that gives it its input (`-1`)."""
    stage = action.chunk * ranks + rank + (step if action.kind == "F" else -step)
    if action.kind == "W" or not 0 <= stage < ranks * chunks:
        return None
    return stage % ranks, Action(action.kind, action.microbatch, stage // ranks)


def require_complete(rows: Rows, microbatches: int, chunks: int) -> None:
    """Every rank takes each micro-batch through each chunk once: F, then B, then perhaps W."""
    for rank, row in enumerate(rows):
        for action, times in Counter(row).items():
            if times > 1:
                raise ValueError(f"rank {rank} runs {action} {times} times")
            if action.microbatch >= microbatches:
                raise ValueError(
                    f"rank {rank} has {action}, but there are {microbatches} micro-batches, "
                    "counted from 0"
                )
        turn = {action: number for number, action in enumerate(row)}
        for chunk in range(chunks):
            for microbatch in range(microbatches):
                f, b, w = (Action(kind, microbatch, chunk) for kind in "FBW")
                for action, word in ((f, "forward"), (b, "backward")):
                    if action not in turn:
                        raise ValueError(
                            f"rank {rank} is missing {action}, the {word} pass of micro-batch "
                            f"{microbatch}" + f" through chunk {chunk}" * (chunks > 1)
                        )
                for first, second in ((f, b), (b, w)):
                    if turn[first] > turn.get(second, len(row)):
                        raise ValueError(
                            f"rank {rank} runs {second} before {first}, whose result it needs"
                        )


def play(rows: Rows, length: Callable[[int, Action], float], transfer: float = 0.0) -> list[Slot]:
    """Start every action as early as it can. One takes `length(rank, action)`.

    A message to another rank takes `transfer`. Raises ValueError at a deadlock.
    """
    ranks, (_, chunks) = len(rows), extent(rows)
    slots: list[Slot] = []
    ends: dict[Place, float] = {}
    done, clocks = [0] * ranks, [0.0] * ranks
    awaited: dict[Place, int] = {}  # by which rank
    free = list(range(ranks))
    while free:
        rank = free.pop()
        while done[rank] < len(rows[rank]):
            action, start = rows[rank][done[rank]], clocks[rank]
            if source := neighbour(rank, action, ranks, chunks, -1):
                if source not in ends:
                    awaited[source] = rank
                    break
                start = max(start, ends[source] + transfer * (source[0] != rank))
            clocks[rank] = ends[rank, action] = start + length(rank, action)
            slots.append(Slot(rank, action, start, clocks[rank]))
            done[rank] += 1
            if (rank, action) in awaited:
                free.append(awaited.pop((rank, action)))
    if awaited:
        raise ValueError(_deadlock({r: (rows[r][done[r]], on) for on, r in awaited.items()}))
    return sorted(slots, key=lambda slot: slot.rank)


def _deadlock(stuck: dict[int, tuple[Action, Place]]) -> str:
    """Follow who waits for whom until a rank comes round again."""
    path, rank = [], min(stuck)
    while rank not in path:
        path.append(rank)
        rank = stuck[rank][1][0]
    lines = ["this schedule would deadlock:"]
    for waiter in path[path.index(rank) :]:
        action, (peer, needed) = stuck[waiter]
        what = "activation" if action.kind == "F" else "gradient"
        lines.append(
            f"  rank {waiter} waits at {action} for the {what} from rank {peer}'s {needed}, "
            f"but rank {peer} is stuck at {stuck[peer][0]}"
        )
    return "\n".join(lines)
