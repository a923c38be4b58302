"""A reducer for each bucket. Errors follow their parameters, and a failed step is taken back."""

import math
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from collab.arguments import require_count
from collab.communication import Communicator
from collab.communication.device import device_of
from collab.compression import ExactMean, as_reducer
from collab.compression.compressor import require_communicator
from collab.training.optimizers import checkpoint
from collab.training.optimizers.channel import error_norms

#: The parameters of a bucket, each by the order in which it was first met.
Layout = tuple[int, ...]


def check_reducer(comm: Communicator, spec: Any, seed: int, place: str) -> None:
    """Refuse bad arguments before anything is sent."""
    require_communicator(comm, place)
    require_count("seed", seed, least=0)
    as_reducer(comm, spec)


@dataclass
class Held:
    reducer: Any
    restored: bool = False  # from a checkpoint, and not used since


class BucketReducers:
    """The reducers of one model. A step is some calls of `reduce`, and `commit` or `take_back`."""

    def __init__(
        self,
        comm: Communicator,
        spec: Any,
        seed: int,
        kind: str,
        params: Iterable[Tensor] = (),
        divide_first: bool = False,
    ) -> None:
        sample = as_reducer(comm, spec)
        self._exact = type(sample) is ExactMean
        # State that cannot be cut up outlives a rebuild only if it covers a single parameter.
        self._one_by_one = not hasattr(sample, "set_residual") and bool(sample.state_dict())
        self.comm, self._spec, self._seed = comm, spec, seed
        self._kind, self._divide_first = kind, divide_first
        self._keys: dict[Tensor, int] = {}
        self._shapes: list[tuple[int, ...]] = []
        self._buckets: dict[Layout, Held] = {}
        self._owed: dict[int, Tensor] = {}  # by parameters that are between two buckets
        self._earlier_seconds = 0.0
        self._undo: list[Callable[[], None]] = []
        self._finite: list[Callable[[], Any]] = []
        for param in params:
            self._key(param)

    @property
    def codec_seconds(self) -> float:
        """All the time spent encoding and decoding so far."""
        reducers = (bucket.reducer for bucket in self._buckets.values())
        return self._earlier_seconds + sum(getattr(r, "codec_seconds", 0.0) for r in reducers)

    def error_norms(self) -> tuple[float, float]:
        """The Euclidean norms of this rank's worker and server error, over all buckets."""
        norms = [error_norms(bucket.reducer) for bucket in self._buckets.values()]
        return math.hypot(*(norm[0] for norm in norms)), math.hypot(*(norm[1] for norm in norms))

    def residual(self, param: Tensor) -> Tensor:
        """This rank's errors for `param`. Their mean over the ranks has yet to reach its grad."""
        key = self._keys.get(param, -1)
        owed = self._owed
        for layout in self._buckets:
            if key in layout:
                owed = self._residuals(layout)
        if key not in owed:
            return torch.zeros_like(param, dtype=torch.float32)
        # A bucket holds each gradient in the order of its parameter's memory.
        strides = torch.empty_like(param, device="meta").stride()
        scale = self.comm.size if self._divide_first else 1
        return (scale * owed[key].to(param.device)).as_strided(param.shape, strides)

    def state_dict(self) -> dict[str, Any]:
        """This rank's errors, in a form that loads with `weights_only=True`."""
        return checkpoint.header(self._kind, self.comm) | {
            "shapes": list(self._shapes),
            "buckets": {key: bucket.reducer.state_dict() for key, bucket in self._buckets.items()},
            "divide_first": self._divide_first,
            "owed": {key: owed.clone() for key, owed in self._owed.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """All ranks call this, for the model that was saved."""
        checkpoint.check_header(state, self._kind)
        if state.get("divide_first", False) != self._divide_first:
            raise ValueError("the checkpoint was saved with the other setting of divide")
        shapes = [tuple(shape) for shape in state["shapes"]]
        for saved, live in zip(shapes, self._shapes[: len(self._keys)], strict=False):
            _require_same_shape(saved, live)
        buckets, owed = {}, {}
        if checkpoint.errors_carry_over(state, self.comm, self._kind):
            owed = {key: values.clone() for key, values in state["owed"].items()}
            for layout, saved in state["buckets"].items():
                buckets[layout] = Held(self._new_reducer(layout, shapes), restored=True)
                buckets[layout].reducer.load_state_dict(saved)
        self._earlier_seconds = self.codec_seconds
        self._shapes = shapes + self._shapes[len(shapes) : len(self._keys)]
        self._buckets, self._owed = buckets, owed

    def reduce(self, flat: Tensor, params: list[Tensor]) -> None:
        """Overwrite `flat`, the gradients of `params` one after another, with its mean."""
        layout = tuple(map(self._key, params))
        if self._one_by_one:
            for key, piece in self._cut(flat, layout).items():
                self._reduce_layout(piece, (key,))
        else:
            self._reduce_layout(flat, layout)

    def commit(self) -> None:
        """End the step. One that is not finite will be skipped, so it leaves no errors behind."""
        if not all(finite() for finite in self._finite):
            self.take_back()
        self._undo, self._finite = [], []

    def take_back(self) -> None:
        """End the step with every reducer as it was before."""
        while self._undo:
            self._undo.pop()()
        self._finite = []

    def _reduce_layout(self, flat: Tensor, layout: Layout) -> None:
        if layout not in self._buckets:
            self._rebuild(layout, self._overlapping(layout), flat.device)
        self._call(self._buckets[layout], flat)

    def _call(self, held: Held, flat: Tensor) -> None:
        reducer, ranks = held.reducer, self.comm.size
        self._undo.append(partial(setattr, held, "restored", held.restored))
        held.restored = False
        if self._divide_first:
            flat.div_(ranks)
        if self._exact:
            self.comm.allreduce(flat, "sum" if self._divide_first else "mean")
            return
        self._undo.append(_undo_point(reducer))
        reducer(flat)
        if self._divide_first:  # a reducer gives the mean, so it has divided a second time
            flat.mul_(ranks)
        if hasattr(type(reducer), "last_call_finite"):
            self._finite.append(lambda: reducer.last_call_finite)
        else:
            self._finite.append(flat.isfinite().all().item)

    def _overlapping(self, layout: Layout) -> list[Layout]:
        return [old for old in self._buckets if not set(old).isdisjoint(layout)]

    def _rebuild(self, layout: Layout, replaced: list[Layout], device: torch.device) -> None:
        reducer = self._new_reducer(layout, self._shapes)
        for old in replaced:
            self._owed |= self._residuals(old)
            self._earlier_seconds += getattr(self._buckets.pop(old).reducer, "codec_seconds", 0.0)
        if not self._owed.keys().isdisjoint(layout):
            owed = torch.zeros(sum(self._sizes(layout)), dtype=torch.float32, device=device)
            for key, piece in self._cut(owed, layout).items():
                if key in self._owed:
                    piece.copy_(self._owed.pop(key))
            reducer.set_residual(owed)
        self._buckets[layout] = Held(reducer)

    def _residuals(self, layout: Layout) -> dict[int, Tensor]:
        reducer = self._buckets[layout].reducer
        owed = reducer.residual() if hasattr(reducer, "set_residual") else None
        if owed is None:
            return {}
        device = device_of(owed)
        device.synchronize()  # CuPy may have made it on another stream than torch's
        flat = owed if isinstance(owed, Tensor) else device.as_tensor(owed)
        return self._cut(flat, layout)

    def _new_reducer(self, layout: Layout, shapes: list[tuple[int, ...]]) -> Any:
        seed = self._seed * 1_000_003 + layout[0]  # or equal buckets would share random choices
        return as_reducer(self.comm, self._spec, shapes=[shapes[key] for key in layout], seed=seed)

    def _key(self, param: Tensor) -> int:
        if param not in self._keys:
            key = len(self._keys)
            if key == len(self._shapes):
                self._shapes.append(tuple(param.shape))
            _require_same_shape(self._shapes[key], tuple(param.shape))
            self._keys[param] = key
        return self._keys[param]

    def _sizes(self, layout: Layout) -> list[int]:
        return [math.prod(self._shapes[key]) for key in layout]

    def _cut(self, flat: Tensor, layout: Layout) -> dict[int, Tensor]:
        return dict(zip(layout, flat.split(self._sizes(layout)), strict=True))


def _undo_point(reducer: Any) -> Callable[[], None]:
    for kind in type(reducer).__mro__:
        if "undo_point" in vars(kind):
            return reducer.undo_point()
        if "state_dict" in vars(kind):  # a subclass with state that its parent cannot undo
            break
    return partial(reducer.load_state_dict, deepcopy(reducer.state_dict()))


def _require_same_shape(saved: tuple[int, ...], live: tuple[int, ...]) -> None:
    if saved != live:
        raise ValueError(
            f"the checkpoint has a parameter of shape {saved} where this model has one of "
            f"shape {live}: it is from another model, or from other DDP settings"
        )
