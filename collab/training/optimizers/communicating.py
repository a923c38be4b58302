"""What DiLoCo and DeMo share: an equal start, bad gradients, interrupts and checkpoints."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from collab.arguments import require_count
from collab.communication import Communicator
from collab.compression.compressor import require_communicator
from collab.training import schedules
from collab.training.alerts import warn
from collab.training.optimizers import checkpoint, settings
from collab.training.optimizers.blocks import is_trainable
from collab.training.optimizers.own_gradients import OwnGradientsOptimizer
from collab.training.replicas import checksum_of, make_equal, marks_agree


class CommunicatingOptimizer(OwnGradientsOptimizer):
    """A method supplies `_step`. `agreed` are its settings that all ranks must have alike."""

    _steps_together = True  # so `drift` need not count its steps
    _joins_islands = True  # see `owners.claim`

    def __init__(
        self,
        params: ParamsT,
        comm: Communicator,
        defaults: dict[str, Any],
        agreed: dict[str, Any],
        max_skips: int | None,
    ) -> None:
        require_communicator(comm, "second")
        if max_skips is not None:
            require_count("max_skips", max_skips)
        self.comm, self.max_skips, self._agreed = comm, max_skips, agreed
        self.steps = self.skipped_steps = self._skipped_in_a_row = 0
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. All ranks call this equally often."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad(), self.comm.uninterrupted():
            self._step(self._unscale_and_check())
        self._warn_of_ddp()
        return loss

    def _step(self, finite: bool) -> None:
        """`finite` says whether this rank's gradients are."""
        raise NotImplementedError

    def _check_group(self, group: dict[str, Any]) -> None:
        settings.check_parameters(group["params"])

    def _must_agree(self, group: dict[str, Any]) -> Hashable:
        return type(self).__name__, *self._agreed.items()

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _trained(self) -> list[Tensor]:
        return [param for param in self._params() if is_trainable(param) and param.numel()]

    def _unscale_and_check(self) -> bool:
        """`grad_scale` and `found_inf` are what a GradScaler leaves on the optimizer."""
        gradients = [param.grad for param in self._params() if param.grad is not None]
        if (scale := getattr(self, "grad_scale", None)) is not None:
            for gradient in gradients:
                gradient.div_(scale.to(gradient.device))
        total = sum(gradient.sum(dtype=wide(gradient)) for gradient in gradients)
        return bool(torch.as_tensor(total).isfinite()) and not getattr(self, "found_inf", False)

    def _count(self, skipped: bool) -> None:
        self.skipped_steps += skipped
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if skipped else 0

    @property
    def _is_stuck(self) -> bool:
        return self.max_skips is not None and self._skipped_in_a_row >= self.max_skips

    def _level(self, shared: Sequence[Tensor], with_settings: bool = True) -> None:
        """See that all ranks are at one step, with the same settings and `shared` tensors.

        An interrupt stops each rank at another point of its loop. Like the checks of every call,
        the comparison carries no payload, and is neither logged nor paced.
        """
        comm, groups, name = self.comm, self.param_groups if with_settings else [], type(self)
        mark = self.steps, schedules.checksum(groups), checksum_of(shared)
        empty = partial(comm._unrecorded.allgather, np.empty(0, np.uint8))
        if marks_agree(comm, empty, f"a step of {name.__name__}", mark):
            return
        steps = comm._control.allgather(self.steps).tolist()
        self.steps = max(steps)
        settings_differed = schedules.align(comm, self, groups, leader=steps.index(self.steps))
        if make_equal(comm, shared):
            warn(
                f"the weights that {name.__name__} keeps equal had moved apart, as when they are "
                "edited or loaded on some ranks only. All now go on from rank 0's."
            )
        if min(steps) < max(steps):
            warn(
                f"the ranks had taken {min(steps)} to {max(steps)} steps, as after an interrupt. "
                "All now count on from the furthest, with its schedule. Step counts of your own "
                "may still differ."
            )
        elif settings_differed:
            warn(schedules.APART)

    def _saved(self, base: dict[str, Any], **own: Any) -> dict[str, Any]:
        """torch's layout, and under "collab" the format version, the counts and `own`."""
        counts = [self.steps, self.skipped_steps, self._skipped_in_a_row]
        own |= checkpoint.header(type(self).__name__, self.comm)
        return checkpoint.plain(base | {"collab": own | {"agreed": self._agreed, "counts": counts}})

    def _own_part(self, saved: Any) -> Mapping[str, Any]:
        """What `_saved` put under "collab", if it suits this optimizer."""
        own: Any = saved.get("collab") if isinstance(saved, Mapping) else None
        checkpoint.check_header(own, type(self).__name__)
        for name, value in self._agreed.items():
            if own["agreed"][name] != value:
                raise ValueError(
                    f"the checkpoint was saved with {name}={own['agreed'][name]}, and this "
                    f"{type(self).__name__} has {name}={value}"
                )
        return own

    def _load_counts(self, own: Mapping[str, Any]) -> None:
        self.steps, self.skipped_steps, self._skipped_in_a_row = own["counts"]


def wide(tensor: Tensor) -> torch.dtype:
    """The dtype in which to keep and sum it: float32, or float64 if it is that already."""
    return torch.promote_types(tensor.dtype, torch.float32)


def follow(copy: Tensor, param: Tensor) -> Tensor:
    """Bring a wide copy up to date, but keep the digits that a 16-bit `param` has no room for."""
    return torch.where(param == copy.to(param.dtype), copy, param, out=copy)
