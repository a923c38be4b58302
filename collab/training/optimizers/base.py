"""What the three optimizers share: the warm-up, the flat state and the skipping of bad steps."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from collab.arguments import require_count
from collab.communication import Communicator
from collab.training import schedules
from collab.training.alerts import warn
from collab.training.optimizers import checkpoint, settings, variance
from collab.training.optimizers.blocks import (
    Block,
    Member,
    Segment,
    gradient_of,
    is_trainable,
    is_usable,
)
from collab.training.optimizers.channel import Channel
from collab.training.optimizers.own_gradients import OwnGradientsOptimizer
from collab.training.optimizers.watched import WatchedOptimizer
from collab.training.replicas import marks_agree

_NO_GRADIENT, _GRADIENT, _NON_FINITE = range(3)


@dataclass
class Progress:
    steps: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    compressing: bool = False
    floor_level: float = 0.0
    floored: int = 0
    schedule: dict[str, int] = field(default_factory=dict)  # a method's own counters


class CompressedOptimizer(OwnGradientsOptimizer, WatchedOptimizer):
    """Takes each rank's own gradients, and does all the communication itself.

    A step communicates first and changes state afterwards, so one that fails or meets a
    non-finite gradient changes nothing. A method supplies `_compressed_step`.
    """

    _saved_buffers: ClassVar[tuple[str, ...]] = ("exp_avg", "exp_avg_sq", "denominator")
    _unsaved_buffers: ClassVar[tuple[str, ...]] = ("work",)

    def __init__(
        self,
        params: ParamsT,
        comm: Communicator,
        schedule: dict[str, int],
        defaults: dict[str, Any],
        /,
        *,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        bias_correction: bool = True,
        eps_inside_sqrt: bool = False,
        variance_floor: float = 0.1,
        reducer: Any = "1bit",
        max_skips: int | None = 25,
        comm_backend_name: str | None = None,
        cuda_aware: bool = False,
        **others: Any,
    ) -> None:
        settings.refuse_unknown(type(self).__name__, others)
        settings.require_number("variance_floor", variance_floor)
        for name, count in schedule.items():
            require_count(name, count)
        if max_skips is not None:
            require_count("max_skips", max_skips)
        self._route = settings.route(comm, comm_backend_name, cuda_aware)
        self.comm, self.variance_floor, self.max_skips = comm, float(variance_floor), max_skips
        self._agreed = (type(self).__name__, *schedule.items(), ("floor", self.variance_floor))
        self._channel = Channel(comm, reducer)
        self._progress = Progress()
        self._reports: list[str] = []
        shared = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "bias_correction": bias_correction,
            "eps_inside_sqrt": eps_inside_sqrt,
        }
        super().__init__(params, shared | defaults)

    @property
    def phase(self) -> str:
        """What the next step will be: `warm-up` or `compressed`, and for 0/1 Adam also `local`."""
        return "compressed" if self._progress.compressing else "warm-up"

    @property
    def steps(self) -> int:
        """The steps taken, not counting skipped ones."""
        return self._progress.steps

    @property
    def skipped_steps(self) -> int:
        return self._progress.skipped

    @property
    def floored(self) -> int:
        """How many coordinates had their variance raised to the floor."""
        return self._progress.floored

    def floored_coordinates(self, param: Tensor) -> Tensor:
        """True at the coordinates of `param` whose variance was raised to the floor."""
        return variance.at_floor(self._main, param, self._progress.floor_level)

    @property
    def reducer(self) -> Any:
        """The reducer that holds this rank's errors. Loading a checkpoint replaces it."""
        return self._channel.reducer

    @property
    def codec_seconds(self) -> float:
        """All the time spent encoding and decoding so far."""
        return self._channel.codec_seconds

    def error_norms(self) -> tuple[float, float]:
        """The Euclidean norms of this rank's worker and server error."""
        return self._channel.error_norms()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """All ranks call this, and the new parameters take rank 0's values."""
        super().add_param_group(param_group)
        self._lay_out()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, on all ranks. If any has a non-finite gradient, all skip it."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        progress = self._progress
        with torch.no_grad(), self.comm.using(**self._route), self.comm.uninterrupted():
            schedules_differed = self._align_schedules()
            if self._admit_newcomers() and self._try_step():
                progress.skipped_in_a_row = 0
            else:
                progress.skipped += 1
                progress.skipped_in_a_row += 1
        self._warn_of_ddp()
        if schedules_differed:
            warn(schedules.APART)
        while self._reports:  # only now, since a filter can turn a warning into an exception
            warnings.warn(self._reports.pop(0), variance.FreezeWarning, stacklevel=3)
        if self.max_skips and progress.skipped_in_a_row >= self.max_skips:
            raise FloatingPointError(
                f"{type(self).__name__} skipped {progress.skipped_in_a_row} steps in a row after "
                f"step {progress.steps}, because some rank's gradient was not finite. Check the "
                "data, lower the learning rate or lengthen the warm-up; max_skips=None carries on."
            )
        return loss

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state, which loads with `weights_only=True`."""
        with self._only_copying():
            return checkpoint.save(self, super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """All ranks call this. The run goes on bit for bit if each loads what it saved."""
        with self._only_copying():
            checkpoint.load(self, state_dict)

    def _check_group(self, group: dict[str, Any]) -> None:
        settings.check_group(group)

    def _must_agree(self, group: dict[str, Any]) -> Hashable:
        return *self._agreed, bool(group.get("non_freeze"))

    @property
    def _leaves_gradients(self) -> bool:
        """Whether `_compressed_step` is to find the gradients where they are, and not in `work`."""
        return False

    def _exact_step(self, segment: Segment) -> None:
        """The rule of the warm-up. `segment.work` holds the mean gradient."""
        segment.update_moments()
        segment.descend()

    def _compressed_step(self, block: Block) -> bool:
        """Step from this rank's gradient in `block.work`, or return False and change nothing."""
        raise NotImplementedError

    def _after_step(self) -> None:
        """Move the schedule on, and call `_start_compressing` when the warm-up is over."""
        raise NotImplementedError

    def _align_schedules(self) -> bool:
        """A step is taken by all ranks or by none, but that of a scheduler after it is not."""
        groups = self.param_groups
        if self._sends_nothing or not any("initial_lr" in group for group in groups):
            return False
        empty = partial(self.comm._control.allgather, np.empty(0, np.uint8))
        alike = marks_agree(self.comm, empty, "the schedule", schedules.checksum(groups))
        return not alike and schedules.align(self.comm, self, groups)

    @property
    def _sends_nothing(self) -> bool:
        """Whether the next step is one that the ranks take without each other."""
        return False

    def _try_step(self) -> bool:
        main, exact = self._main, self._exact
        self._read_gradients()
        if not self._channel.average(exact.work):
            return False
        if self._progress.compressing:
            if not self._compressed_step(main):
                return False
        elif self._channel.average(main.work):
            for segment in main.segments:
                self._exact_step(segment)
        else:
            return False
        for segment in exact.segments:
            self._exact_step(segment)
        main.write_params()
        exact.write_params()
        self._progress.steps += 1
        self._after_step()
        return True

    def _read_gradients(self) -> None:
        scale, overflowed = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        for block in (self._main, self._exact):
            block.read_params()
            for segment in block.segments:
                segment.begin(self.steps + 1)
                if block is self._exact or not self._leaves_gradients:
                    segment.read_gradients()
            if scale is not None:
                block.work.div_(scale.to(block.device))
            if overflowed is not None:  # clipping may have hidden the overflow since
                hidden = torch.as_tensor(overflowed, device=block.device) > 0
                block.work[:1].masked_fill_(hidden, torch.nan)

    def _start_compressing(self) -> None:
        self._report(variance.describe_unsettled(self._main))
        # A tensor that has only had zeros for gradients waits for a real one, out of the noise.
        idle = [m.param for m in self._main.members if not m.state["exp_avg_sq"].any()]
        for param in idle:
            del self._state[param]
        if idle:
            self._lay_out()
            for segment in self._main.segments:
                segment.begin(self.steps)
        self._channel.open(param.shape for param in self._main.params)
        self._progress.compressing = True
        self._apply_floor()

    def _apply_floor(self, stale_steps: int = 0) -> None:
        progress = self._progress
        floor = variance.apply_floor(self._main, self.variance_floor, stale_steps)
        progress.floor_level, progress.floored = floor

    def _report_floor(self) -> None:
        self._report(variance.describe_floor(self._main, self._progress.floor_level, self.floored))

    def _report(self, finding: str | None) -> None:
        if finding:
            self._reports.append(f"{type(self).__name__} at step {self.steps}: {finding}.")

    def _members(self) -> Iterator[Member]:
        for group in self.param_groups:
            for place, param in enumerate(group["params"]):
                yield Member(param, group, place, self._state.get(param, {}))

    def _lay_out(self) -> None:
        members = list(self._members())
        self._waiting = [m for m in members if not m.state and m.param.numel()]
        self._main, self._exact = (
            Block(
                [member for member in members if member.state.get("exact") is exact],
                self._saved_buffers,
                self._unsaved_buffers,
            )
            for exact in (False, True)
        )

    def _admit_newcomers(self) -> bool:
        """As in torch's optimizers, a parameter gets state with its first gradient on any rank."""
        waiting = [member for member in self._waiting if is_trainable(member.param)]
        if not waiting:
            return True
        late = self._progress.compressing
        news = np.array([_news(member.param, late) for member in waiting], np.uint8)
        self.comm._control.allreduce(news, "max")
        if (news == _NON_FINITE).any():
            return False
        joining = [member for member, new in zip(waiting, news, strict=True) if new]
        if not joining:
            return True
        params = [*self._main.params, *self._exact.params, *(member.param for member in joining)]
        if len(devices := {str(param.device) for param in params}) > 1:
            raise ValueError(f"the parameters must be on one device, not on {sorted(devices)}")
        for member in joining:
            exact = late or bool(member.group.get("non_freeze"))
            self._state[member.param] = {"joined": self.steps, "exact": exact}
        if count := late and sum(not member.group.get("non_freeze") for member in joining):
            self._report(
                f"{count} more tensor(s) got a first gradient after the warm-up. There is no "
                "variance to freeze for them, so they will be averaged exactly"
            )
        self._lay_out()
        return True


def _news(param: Tensor, late: bool) -> int:
    gradient = gradient_of(param)
    if gradient is None or (late and not gradient.any()):
        return _NO_GRADIENT
    return _GRADIENT if is_usable(gradient) else _NON_FINITE
