"""Optimizer state for many tensors, laid end to end so that one call covers them all."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from collab.compression._kernels.onebit.stage import aligned_zeros
from collab.compression.momentum import Momentum
from collab.torch_private import foreach
from collab.training.optimizers.settings import masks_of


@dataclass(frozen=True)
class Member:
    param: Tensor
    group: dict[str, Any]
    place: int  # within the group
    state: dict[str, Any]


def is_trainable(param: Tensor) -> bool:
    return param.requires_grad or param.grad is not None


class Buffers:
    """Flat tensors with an element for each coordinate. A method has those that it asks for."""

    work: Tensor  # the gradient at the start of a step; not saved
    scratch: Tensor  # not saved
    exp_avg: Tensor
    exp_avg_sq: Tensor
    denominator: Tensor  # the root of the variance, with bias correction, floor and eps
    exp_avg_sq_fresh: Tensor
    anchor: Tensor


class Segment(Buffers):
    """Neighbours in a block that share a parameter group and have taken equally many steps."""

    def __init__(self, members: list[Member], buffers: dict[str, Tensor]) -> None:
        vars(self).update(buffers)
        self.members, self.group = members, members[0].group
        self.params = [member.param for member in members]
        self.sizes = [param.numel() for param in self.params]
        self.states = [member.state for member in members]
        #: What an update is added to: the parameter, or a float32 copy of a 16-bit one.
        self.weights = [member.state.get("master", member.param) for member in members]
        #: For each buffer, a view in the shape of each parameter.
        self.each = {name: views(flat, self.params) for name, flat in buffers.items()}
        self.age = 0  # steps since these parameters joined, counting the one under way
        self.frozen: set[int] = set()
        self.masks: list[Tensor | None] = []

    @property
    def step_size(self) -> float:
        return float(self.group["lr"]) / self.correction(0, self.age)

    @property
    def shrink(self) -> float:
        """What weight decay multiplies the weights by."""
        return 1 - float(self.group["lr"]) * float(self.group["weight_decay"])

    def beta(self, moment: int) -> float:
        return float(self.group["betas"][moment])

    def correction(self, moment: int, updates: int) -> float:
        """Adam's bias correction for a moving average that started at zero."""
        return 1 - self.beta(moment) ** updates if self.group["bias_correction"] else 1.0

    def begin(self, step: int) -> None:
        self.age = step - self.states[0]["joined"]
        self.masks = masks_of(self.group, [member.place for member in self.members])
        self.frozen = {index for index, param in enumerate(self.params) if not is_trainable(param)}

    def read_gradients(self, indices: Iterable[int] | None = None) -> None:
        """Copy all gradients, or these, into `work`, with zeros for those that this rank lacks."""
        targets, gradients = [], []
        for index in range(len(self.params)) if indices is None else indices:
            view, gradient = self.each["work"][index], gradient_of(self.params[index])
            if gradient is None:
                view.zero_()
            else:
                targets.append(view)
                gradients.append(gradient)
        if gradients:
            foreach.copy_(targets, gradients)

    def update_moments(self, stale_steps: int = 0) -> None:
        """Adam's two moving averages, from the mean gradient in `work`."""
        self.exp_avg.lerp_(self.work, 1 - self.beta(0))
        self.exp_avg_sq.mul_(self.beta(1)).addcmul_(self.work, self.work, value=1 - self.beta(1))
        self.root(self.exp_avg_sq, self.age - stale_steps, out=self.denominator)

    def root(self, variance: Tensor, updates: int, out: Tensor, floor: float = 0.0) -> Tensor:
        torch.div(variance, self.correction(1, updates), out=out)
        if floor:
            out.clamp_(min=floor**2)
        eps = self.group["eps"]
        return out.add_(eps).sqrt_() if self.group["eps_inside_sqrt"] else out.sqrt_().add_(eps)

    def direction(self, momentum: Tensor) -> list[Tensor]:
        """Put Adam's update for a learning rate of 1 into `scratch`, and give its views."""
        torch.div(momentum, self.denominator, out=self.scratch).div_(self.correction(0, self.age))
        if decay := self.group["weight_decay"]:
            foreach.add_(self.each["scratch"], self.weights, alpha=decay)
        return self.each["scratch"]

    def descend(self, but: Set[int] = frozenset()) -> None:
        """Adam's update, with decoupled weight decay."""
        if not (weights := self.unfrozen(self.weights, but)):
            return
        if self.group["weight_decay"]:
            foreach.mul_(weights, self.shrink)
        momenta, roots = (
            self.unfrozen(self.each[name], but) for name in ("exp_avg", "denominator")
        )
        foreach.addcdiv_(weights, momenta, roots, value=-self.step_size)

    def unfrozen(self, items: list[Tensor], but: Set[int] = frozenset()) -> list[Tensor]:
        if not (left_out := but | self.frozen):
            return items
        return [item for index, item in enumerate(items) if index not in left_out]

    def mask(self, name: str) -> None:
        for view, mask in zip(self.each[name], self.masks, strict=False):
            if mask is not None:
                view.mul_(mask)
        for index in self.frozen:
            self.each[name][index].zero_()


class Block(Buffers):
    """Takes over the members' state, and leaves views of the flat buffers in its place."""

    def __init__(self, members: list[Member], saved: Sequence[str], unsaved: Sequence[str]) -> None:
        self.members = members
        self.momentum: Momentum | None = None  # from the first fused step on
        self.params = [member.param for member in members]
        self.size = sum(param.numel() for param in self.params)
        self.device = self.params[0].device if members else torch.device("cpu")
        wide = any(param.dtype == torch.float64 for param in self.params)
        dtype = torch.float64 if wide else torch.float32
        names = (*saved, *unsaved)
        buffers = {name: _zeros(self.size, dtype, self.device) for name in names}
        vars(self).update(buffers)
        for name in saved:
            for member, view in zip(members, views(buffers[name], self.params), strict=True):
                if name in member.state:
                    view.copy_(member.state[name])
                member.state[name] = view
        for member in members:
            if member.param.element_size() < 4:
                master = member.state.get("master", member.param.detach())
                member.state["master"] = master.to(self.device, torch.float32)
            else:
                member.state.pop("master", None)
        self._narrow = [(m.param, m.state["master"]) for m in members if "master" in m.state]

        self.segments: list[Segment] = []
        start = 0
        for _, alike in groupby(members, lambda member: (id(member.group), member.state["joined"])):
            segment = list(alike)
            stop = start + sum(member.param.numel() for member in segment)
            self.segments.append(
                Segment(segment, {name: flat[start:stop] for name, flat in buffers.items()})
            )
            start = stop

    def read_params(self) -> None:
        """Follow any change that others have made to a 16-bit parameter, such as loading it."""
        for param, master in self._narrow:
            torch.where(param == master.to(param.dtype), master, param, out=master)

    def write_params(self) -> None:
        for param, master in self._narrow:
            param.copy_(master)


def _zeros(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if size and device.type == "cpu" and dtype == torch.float32:
        return torch.from_numpy(aligned_zeros(size))  # on huge pages, which torch does not ask for
    return torch.zeros(size, dtype=dtype, device=device)


def views(flat: Tensor, like: Iterable[Tensor]) -> list[Tensor]:
    shapes = [tensor.shape for tensor in like]
    pieces = flat.split([shape.numel() for shape in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def gradient_of(param: Tensor) -> Tensor | None:
    gradient = param.grad
    if gradient is not None and gradient.layout != torch.strided:
        raise TypeError(
            f"a parameter of shape {tuple(param.shape)} has a sparse gradient, and compression "
            "needs dense ones: build the embedding with sparse=False"
        )
    return gradient


def is_usable(gradient: Tensor) -> bool:
    """Whether it is finite, and its square is too."""
    if not gradient.numel():
        return True
    limit = torch.finfo(torch.promote_types(gradient.dtype, torch.float32)).max ** 0.5
    return all(abs(end) < limit for end in torch.stack(torch.aminmax(gradient)).tolist())
