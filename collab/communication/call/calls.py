"""What one rank knows about one of its calls."""

from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass
from math import inf
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from collab.communication import source_lines
from collab.communication.call.options import Options
from collab.communication.call.plans import Plan
from collab.costs.traffic import Traffic

if TYPE_CHECKING:
    from collab.communication.groups import Group

T = TypeVar("T")
# A call advances in steps. Each yields the time at which it wants the next one.
Steps = Generator[float, None, T]
MOVING = 0.0  # data is in flight and moves only while it is polled
WAITING = inf  # nothing can happen until another rank acts

_LONGEST_TEXT = 10_000

# What all ranks of a call must agree on, as a plain tuple so that it can be marshalled.
FIELDS = ("call", "shape", "dtype", "op", "root", "transport", "details")
Signature = tuple[str, Any, str | None, str | None, int | None, str, Hashable]

# Calls pair up by their order on a channel: (group,) or (group, sender, receiver), and then
# the tag of a message that has one.
Channel = tuple[int, ...]


class Request(Protocol):
    def Test(self) -> bool:
        """Make progress and say whether the transfer is over, as mpi4py's requests do."""


@dataclass(frozen=True, slots=True)
class Route:
    """The way that a call's data takes."""

    backend: Any
    kind: str  # what the ranks must agree on
    label: str  # what the log says
    staged: bool = False  # device memory passes through pinned host memory
    move: "Callable[[Call], Steps[None]] | None" = None  # in place of the backend's own methods
    traffic: "Callable[[Call], Traffic] | None" = None  # what that sends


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


class Call:
    """Made on the caller's thread, so that it has the caller's line, options and span."""

    __slots__ = (
        *("blocking", "cargo", "cell", "channel", "checked", "committed", "context", "delay"),
        *("give_up", "gpu", "group", "matched", "may_block", "meeting", "move", "number", "offer"),
        *("offers", "options", "other_half", "peers", "plan", "route", "row", "scratch"),
        *("announced", "at_once", "signature", "started", "traffic", "turn", "where", "words"),
    )
    # The matcher fills these in.
    cell: int
    number: int
    words: bytes  # the description, as it is sent
    offers: dict[int, Any]  # by world rank
    matched: float  # when the last rank joined
    # `transfers.prepare` does these.
    traffic: Traffic
    move: "Callable[[Call], Steps[None]] | None"
    other_half: "Call | None"  # of a sendrecv; only a message has it

    def __init__(
        self,
        group: "Group",
        options: Options,
        plan: Plan,
        blocking: bool,
        op: Any = None,
        details: Hashable = None,
        where: str | None = None,
        tag: int = 0,
    ) -> None:
        self.started = perf_counter()
        self.group = group
        self.options = options
        self.plan = plan
        self.blocking = blocking
        self.row = row = plan.row
        self.where = where or source_lines.where(4)
        self.route = route = group.route(plan.like, options, row.is_message)
        self.channel: Channel = group.channel
        self.peers = group.peers  # the other ranks that take part, numbered as in the world
        self.offer = plan.offer  # told to the peers but not compared, such as a split's colour
        name, root, path = row.name, plan.root, route.kind
        log = group.shared.log
        self.context = log.context() if name in log.ops and options.recorded else None
        if row.is_message:
            me, other = group.members[group.rank], group.members[root or 0]
            self.channel += (me, other) if row.to_root else (other, me)
            self.channel += (tag,) if tag else ()
            name, root, self.peers = "message", None, () if other == me else (other,)
            self.other_half = None
        if plan.shape is None and plan.is_late:  # only one rank knows where the array is
            path = options.transport + " (CUDA-aware)" * options.cuda_aware
        self.signature: Signature = (
            name, plan.shape, plan.dtype, op and str(op), root, path,
            details if details is None else plain(details),
        )  # fmt: skip
        # In lockstep the ranks still meet where they have something to tell each other.
        self.committed = options.lockstep and not (  # no rank will leave before the data has moved
            options.pacer or plan.is_late or (row.is_message and path == "nccl")
        )
        self.checked = not self.committed
        self.give_up: BaseException | None = None
        self.gpu: Any = None  # an `OnGpu`, if the arrays are there
        self.scratch: Any = None
        self.at_once = False  # it votes with its description
        self.announced = False  # `repeats` has sent its description already
        self.meeting: Any = None  # the matcher's record of the peers

        # Each rank brings its own of these to the vote.
        self.may_block = False  # the library's blocking call is safe
        self.delay = 0.0  # how long after `matched` an emulated link lets the call finish
        self.turn = 0  # its place in the order of NCCL's kernels
        self.cargo: Any = None  # a small payload; after the vote, those of all by world rank

    @property
    def name(self) -> str:
        return self.row.name

    @property
    def dtype(self) -> Any:
        return self.signature[2]

    @property
    def op(self) -> Any:
        return self.signature[3]

    @property
    def details(self) -> Hashable:
        return self.signature[6]

    @property
    def root(self) -> Any:
        """For a message, the other rank."""
        return self.plan.root

    @property
    def tag(self) -> int:
        return self.channel[3] if len(self.channel) > 3 else 0

    def release(self) -> None:
        """A finished call lives on in handles and messages, and must not keep arrays alive."""
        del self.plan, self.route
        self.gpu = self.scratch = self.move = self.other_half = None

    def describe(self) -> str:
        """Such as `allreduce(float32[4], op=sum)`, with the group unless it is the world."""
        _, shape, dtype, op, root, _, _ = self.signature
        arguments = [] if shape is None else [f"{dtype}[{', '.join(map(str, shape))}]"]
        arguments += [f"op={op}"] if op else []
        arguments += [] if root is None else [f"root={root}"]
        arguments += [f"tag={self.tag}"] if self.tag else []
        words = f"{self.name}({', '.join(arguments)})"
        if self.name in ("send", "recv") and self.peers:
            words += f" {'to' if self.name == 'send' else 'from'} rank {self.peers[0]}"
        return words if self.group.name == "world" else f"{words} on group {self.group.name}"
