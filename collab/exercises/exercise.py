"""An exercise as its author writes it."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any

from collab.arguments import as_list, require_count, require_name
from collab.communication import Communicator
from collab.costs.collectives import FORMULAS

Target = float | Callable[..., float] | None


@dataclass(frozen=True)
class Exercise:
    """An answer must do what `reference(comm, *arguments)` does, within a target of cost.

    `cases(comm, seed)` yields this rank's arguments, a tuple for each case. `seed` is the same on
    all ranks. What is compared is the result, the gradients of the arguments, and the arguments
    themselves if the reference returns nothing on any rank.

    `rounds` and `bytes` bound the critical path. Each is a number, `math.inf` for no bound, or a
    function of `(comm, *arguments)`. The default is what the reference takes.
    """

    name: str
    reference: Callable[..., Any] = field(repr=False)
    cases: Callable[[Communicator, int], Iterable[Any]] = field(repr=False)
    _: KW_ONLY
    rounds: Target = None
    bytes: Target = None
    ranks: Collection[int] = (2, 4)  # the sizes of `comm` to try
    allowed: Collection[str] | None = None  # the collectives to allow; messages always are
    backward: bool = False  # also run backward from the result, and count what that sends
    call: Callable[..., Any] | None = None  # call(answer, comm, *arguments), to drive a class, say
    tolerance: float = 1e-4  # as a share of an array's largest magnitude
    hint: str = ""  # for a wrong result
    fewer_rounds: str = ""  # the hints for a right one that costs too much
    fewer_bytes: str = ""
    function: str = ""  # its name in a submission; `row_sum` by default, for "row-sum"
    points: float = 1

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name):
            raise TypeError(f"an exercise's first argument is its name, not {self.name!r:.60}")
        if not callable(self.reference):
            raise TypeError(f"reference must be a function of comm, not {self.reference!r:.60}")
        if not callable(self.cases):
            raise TypeError("cases must be a function (comm, seed) that yields a rank's arguments")
        for what in ("rounds", "bytes"):
            target = getattr(self, what)
            if not (target is None or callable(target) or _is_amount(target)):
                raise ValueError(f"{what} must be a number from 0 up or a function, not {target!r}")
        for what in ("tolerance", "points"):
            if not _is_amount(value := getattr(self, what)) or value == math.inf:
                raise ValueError(f"{what} must be a number from 0 up, not {value!r}")
        ranks = {require_count("each of ranks", n, least=2) for n in as_list(self.ranks)}
        if not ranks:
            raise ValueError("ranks must hold at least one number of ranks to try")
        object.__setattr__(self, "ranks", tuple(sorted(ranks)))
        if self.allowed is not None:
            object.__setattr__(self, "allowed", tuple(as_list(self.allowed)))
            for name in self.allowed:
                require_name("collective", name, FORMULAS)
        object.__setattr__(self, "function", self.function or self.name.replace("-", "_"))


def _is_amount(value: Any) -> bool:
    return isinstance(value, Real) and float(value) >= 0
