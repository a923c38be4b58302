"""What one rank knows about one of its calls."""

from collections.abc import Generator, Hashable
from dataclasses import dataclass
from math import inf
from typing import Any, TypeVar

import numpy as np

from collab.communication.pacing import Pacer

T = TypeVar("T")
# A call advances in steps. Each yields the time at which it wants the next one.
Steps = Generator[float, None, T]
MOVING = 0.0  # data is in flight and moves only while it is polled
WAITING = inf  # nothing can happen until another rank acts

_LONGEST_TEXT = 10_000

# What all ranks of a call must agree on, as a plain tuple so that it can be marshalled.
FIELDS = ("call", "shape", "dtype", "op", "root", "transport", "details")
Signature = tuple[str, Any, str | None, str | None, int | None, str, Hashable]

# Calls pair up by their order on a channel: (group,) or (group, sender, receiver).
Channel = tuple[int, ...]


def plain(value: object) -> Hashable:
    """A caller's `signature` in built-in types, which compare equal to their copies elsewhere."""
    if value is None or type(value) in (int, float, bool, bytes):
        return value
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if isinstance(value, str | np.dtype) and len(str(value)) <= _LONGEST_TEXT:
        return str(value)
    if isinstance(value, np.number | np.bool_):
        return value.item()
    raise TypeError(
        f"signature must be short text, a number or a tuple of those, not {value!r:.60}"
    )


@dataclass(frozen=True)
class Options:
    """What `using`, `link` and `lockstep` have set."""

    transport: str = "auto"
    cuda_aware: bool = False
    check: bool = True
    timeout: float | None = None
    pacer: Pacer | None = None
    lockstep: bool = False


@dataclass(slots=True, eq=False)
class Call:
    name: str
    signature: Signature
    group_name: str
    channel: Channel
    peers: tuple[int, ...]  # the other ranks that take part, numbered as in the world
    where: str
    options: Options
    blocking: bool
    checked: bool
    started: float
    offer: Any = None  # told to the peers but not compared, such as a split's colour
    cell: int = 0
    number: int = 0
    meeting: Any = None  # the matcher's record of the peers
    offers: Any = None  # every rank's offer, by world rank
    matched: float = 0.0
    committed: bool = False  # no rank will leave before the data has moved
    may_block: bool = False  # every rank will use the library's blocking call
    arrival: float = 0.0  # when an emulated link lets the call finish
    give_up: BaseException | None = None

    @property
    def dtype(self) -> Any:
        return self.signature[2]

    @property
    def op(self) -> Any:
        return self.signature[3]

    @property
    def root(self) -> Any:
        return self.signature[4]

    def describe(self) -> str:
        """Such as `allreduce(float32[4], op=sum)`, with the group unless it is the world."""
        _, shape, dtype, op, root, _, _ = self.signature
        arguments = [] if shape is None else [f"{dtype}[{', '.join(map(str, shape))}]"]
        arguments += [f"op={op}"] if op else []
        arguments += [] if root is None else [f"root={root}"]
        words = f"{self.name}({', '.join(arguments)})"
        if self.name in ("send", "recv") and self.peers:
            words += f" {'to' if self.name == 'send' else 'from'} rank {self.peers[0]}"
        return words if self.group_name == "world" else f"{words} on group {self.group_name}"
