"""Finding and mending ranks that are a step apart.

A collective happens on all ranks or on none, but the update after it is each rank's own affair,
and an interrupt may stop some ranks before it and others after. So each rank counts its updates,
and a wrapper compares the counts whenever the ranks meet anyway.
"""

import zlib
from collections.abc import Sequence
from functools import cache
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from collab.communication import Communicator
from collab.costs.units import name_ranks
from collab.torch_private import not_compiled, version
from collab.training import schedules
from collab.training.alerts import warn
from collab.training.replicas import from_root, make_equal

_SAMPLES = 16
_open: "WeakValueDictionary[int, Drift]" = WeakValueDictionary()  # in one order on all ranks
_numbers = count()


class Drift:
    """What has been done to `params` since the ranks last met.

    At a meeting they compare `mark()`. All then call `restart()` if it is equal, or else `mend()`.
    """

    def __init__(self, comm: Communicator, params: Sequence[Tensor]) -> None:
        self.comm, self.params, self._ids = comm, params, set(map(id, params))
        self._mendings, self._leader, self._has_warned = 0, 0, False
        # For each optimizer that has stepped, how many of the mendings have reached it.
        self._reached: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._stepped: WeakKeyDictionary[Optimizer, None] = WeakKeyDictionary()
        self.restart()
        _listen_to_optimizers()
        self._number = next(_numbers)
        _open[self._number] = self

    def close(self) -> None:
        _open.pop(self._number, None)

    def restart(self) -> None:
        self._steps, self._half_done = 0, False
        self._stepped.clear()

    def mark(self) -> int:
        settings = [schedules.checksum(self._groups(each)) for each in self._stepped]
        # No two ranks can be known to have stopped at the same point of an update.
        unsure = self.comm.rank if self._half_done else None
        return zlib.crc32(repr((self._progress(), settings, unsure)).encode())

    def mend(self) -> None:
        """An optimizer is mended at its next step, since a rank may not have met it yet."""
        comm, own = self.comm, np.array(self._progress(), np.int64)
        with comm.uninterrupted():
            self._half_done = True  # so that a mending that fails is tried again
            progress = comm._control.allgather(own, signature="how far each rank is").tolist()
            self._leader = progress.index(max(progress))
            finding = self._mend_weights(progress)
            self._mendings, self._has_warned = self._mendings + 1, bool(finding)
            self.restart()
        if finding:
            warn(finding)

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if self._reached.setdefault(optimizer, 0) < self._mendings:
            with self.comm.uninterrupted():
                groups = self._groups(optimizer)
                differed = schedules.align(self.comm, optimizer, groups, self._leader)
                params = [p for group in groups for p in group["params"] if id(p) in self._ids]
                self._mend_state(optimizer, params)
                self._reached[optimizer] = self._mendings
            if differed and not self._has_warned:
                warn(schedules.APART)
        self._stepped[optimizer] = None
        self._half_done |= not has_closure  # with a closure, the ranks meet inside the step

    def after_step(self) -> None:
        self._steps, self._half_done = self._steps + 1, False

    def concerns(self, optimizer: Optimizer) -> bool:
        return not getattr(optimizer, "_steps_together", False) and bool(self._groups(optimizer))

    def _groups(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        groups = optimizer.param_groups
        return [group for group in groups if not self._ids.isdisjoint(map(id, group["params"]))]

    def _progress(self) -> list[int]:
        """The rank with the greatest is the one to follow."""
        return [not self._half_done, self._steps]

    def _mend_weights(self, progress: list[list[int]]) -> str | None:
        """Returns what the user should know, if anything."""
        raise NotImplementedError

    def _mend_state(self, optimizer: Optimizer, params: list[Tensor]) -> None:
        raise NotImplementedError


class ReplicaDrift(Drift):
    """Every rank has all of `params`, so all can take those of the rank that is furthest on."""

    def __init__(
        self, comm: Communicator, params: Sequence[Tensor], by_value: bool = False
    ) -> None:
        """With `by_value` the weights are compared too, for ranks whose updates may differ."""
        self._by_value = by_value
        self._latest: list[list[float]] = []
        super().__init__(comm, params)

    def restart(self) -> None:
        super().restart()
        self._versions = sum(version(param) for param in self.params)
        self._samples, self._latest = self._latest, []

    def mark(self) -> int:
        return zlib.crc32(repr((super().mark(), self._by_value and self._sample())).encode())

    def _sample(self) -> list[list[float]]:
        """A few values of each trainable parameter."""
        counts = [(p, min(_SAMPLES, p.numel())) for p in self.params if p.requires_grad]
        return [p.data.as_strided((n,), (p.numel() // n,)).tolist() for p, n in counts]

    def _progress(self) -> list[int]:
        writes = sum(version(param) for param in self.params) - self._versions
        if not (writes or self._reached):  # an update by hand through `.data` leaves no other trace
            self._latest = self._sample()
            writes = sum(old != new for old, new in zip(self._samples, self._latest, strict=False))
        return [*super()._progress(), writes]

    def _mend_weights(self, progress: list[list[int]]) -> str | None:
        if not make_equal(self.comm, self.params, root=self._leader):
            return None
        self._latest = self._latest and self._sample()
        cause = "an interrupt stops some before an update and others after it"
        if self._by_value:
            cause += ", or they clip by a norm that includes a part with a wrapper of its own"
        return (
            f"the ranks' weights had moved apart, as when {cause}. All now go on from rank "
            f"{self._leader}'s weights, optimizer state and schedule. Step counts of your own may "
            "still differ."
        )

    def _mend_state(self, optimizer: Optimizer, params: list[Tensor]) -> None:
        make_equal(self.comm, params, root=self._leader)  # a closure's step may have come between
        for param in params:
            if state := from_root(self.comm, optimizer.state.get(param), self._leader):
                optimizer.state[param] = state
            else:
                optimizer.state.pop(param, None)


class ShardDrift(Drift):
    """Each weight exists once, so the model is still one model. Only the counts can be apart."""

    def _mend_weights(self, progress: list[list[int]]) -> str | None:
        full = [1, max(steps for _, steps in progress)]
        if not (behind := [rank for rank, each in enumerate(progress) if each != full]):
            return None
        return (
            f"{name_ranks(behind)} missed an update or a part of one, as after an interrupt. Those "
            f"shards go on without it, and with rank {self._leader}'s step count and schedule. "
            "Step counts of your own may still differ."
        )

    def _mend_state(self, optimizer: Optimizer, params: list[Tensor]) -> None:
        states = [optimizer.state.get(param, {}) for param in params]
        counts = [
            {name: value for name, value in state.items() if not getattr(value, "ndim", 0)}
            for state in states
        ]
        for state, theirs in zip(states, from_root(self.comm, counts, self._leader), strict=True):
            state.update({name: theirs[name] for name in theirs.keys() & state.keys()})


@cache
def _listen_to_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


@not_compiled
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for drift in list(_open.values()):
        if drift.concerns(optimizer):
            drift.before_step(optimizer, any(map(callable, [*args[1:], *kwargs.values()])))


@not_compiled
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for drift in list(_open.values()):
        if drift.concerns(optimizer):
            drift.after_step()
