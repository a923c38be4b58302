"""Any reducer as a communication hook of PyTorch's DistributedDataParallel."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from collab.compression import as_reducer
from collab.compression.compressor import require_count
from collab.training import checkpoint
from collab.training.channel import error_norms

_KIND = "ddp_hook"
#: The parameters of a bucket, each by the order in which the hook first met it.
Layout = tuple[int, ...]


def ddp_hook(comm: Any, reducer: Any, *, seed: int = 0) -> tuple["HookState", Callable[..., Any]]:
    """The arguments for `DistributedDataParallel.register_comm_hook`.

    `reducer` is a method's name, a compressor or a factory `comm -> Reducer`, and each bucket
    gets a reducer of its own. `comm` must have the ranks of DDP's process group.
    """
    return HookState(comm, reducer, seed), _reduce_bucket


@dataclass
class _Bucket:
    reducer: Any
    restored: bool = False  # from a checkpoint, and not used since


class HookState:
    """The reducers of one model's buckets. Errors follow their parameters into new buckets."""

    def __init__(self, comm: Any, spec: Any, seed: int) -> None:
        if not hasattr(comm, "allreduce"):
            raise TypeError(f"the first argument is the communicator, not {comm!r}")
        require_count("seed", seed, least=0)
        sample = as_reducer(comm, spec)
        # State that cannot be cut up outlives a rebuild only if it covers a single parameter.
        self._one_by_one = not hasattr(sample, "set_residual") and bool(sample.state_dict())
        self.comm, self._spec, self._seed = comm, spec, seed
        self._keys: dict[Tensor, int] = {}
        self._shapes: list[tuple[int, ...]] = []
        self._buckets: dict[Layout, _Bucket] = {}
        self._owed: dict[int, Tensor] = {}  # by parameters that are between two buckets
        self._earlier_seconds = 0.0
        self._fault: BaseException | None = None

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
        return owed[key].to(param.device, copy=True).as_strided(param.shape, strides)

    def state_dict(self) -> dict[str, Any]:
        """This rank's errors, in a form that loads with `weights_only=True`."""
        return checkpoint.header(_KIND, self.comm) | {
            "shapes": list(self._shapes),
            "buckets": {key: bucket.reducer.state_dict() for key, bucket in self._buckets.items()},
            "owed": {key: owed.clone() for key, owed in self._owed.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """All ranks call this, for a model that is wrapped as the saved one was."""
        checkpoint.check_header(state, _KIND)
        shapes = [tuple(shape) for shape in state["shapes"]]
        for saved, live in zip(shapes, self._shapes[: len(self._keys)], strict=False):
            _require_same_shape(saved, live)
        buckets, owed = {}, {}
        if checkpoint.errors_carry_over(state, self.comm, _KIND):
            owed = {key: values.clone() for key, values in state["owed"].items()}
            for layout, saved in state["buckets"].items():
                buckets[layout] = _Bucket(self._new_reducer(layout, shapes), restored=True)
                buckets[layout].reducer.load_state_dict(saved)
        self._earlier_seconds = self.codec_seconds
        self._shapes = shapes + self._shapes[len(shapes) : len(self._keys)]
        self._buckets, self._owed = buckets, owed

    def _reduce(self, flat: Tensor, params: list[Tensor]) -> None:
        layout = tuple(map(self._key, params))
        if self._one_by_one:
            for key, piece in self._cut(flat, layout).items():
                self._reduce_layout(piece, (key,))
        else:
            self._reduce_layout(flat, layout)

    def _reduce_layout(self, flat: Tensor, layout: Layout) -> None:
        if layout not in self._buckets:
            parts = [old for old in self._buckets if not set(old).isdisjoint(layout)]
            covered = sorted(key for part in parts for key in part) == sorted(layout)
            if covered and all(self._buckets[part].restored for part in parts):
                self._reduce_as_saved(flat, layout, parts)
                return
            self._rebuild(layout, parts, flat.device)
        self._buckets[layout].reducer(flat)
        self._buckets[layout].restored = False

    def _reduce_as_saved(self, flat: Tensor, layout: Layout, parts: list[Layout]) -> None:
        """A new DDP starts with one large bucket, and only then finds the saved ones again."""
        pieces = self._cut(flat, layout)
        for part in parts:
            joined = torch.cat([pieces[key] for key in part])
            self._buckets[part].reducer(joined)
            self._buckets[part].restored = False
            for key, mean in self._cut(joined, part).items():
                pieces[key].copy_(mean)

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
        self._buckets[layout] = _Bucket(reducer)

    def _residuals(self, layout: Layout) -> dict[int, Tensor]:
        reducer = self._buckets[layout].reducer
        owed = reducer.residual() if hasattr(reducer, "set_residual") else None
        if owed is None:
            return {}
        flat = torch.as_tensor(owed)
        if flat.is_cuda:  # CuPy may have made it on another stream than torch's
            torch.cuda.synchronize(flat.device)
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


# DDP insists on this name for the bucket, and on these annotations.
def _reduce_bucket(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    flat = bucket.buffer()
    if bucket.index() == 0:
        state._fault = None
    if state._fault is None:
        try:
            if flat.layout != torch.strided:
                raise TypeError(
                    "ddp_hook needs dense gradients: build embeddings with sparse=False"
                )
            with state.comm.uninterrupted():
                state._reduce(flat, bucket.parameters())
        except BaseException as fault:
            state._fault = fault
            _raise_after_backward(state)
    done: torch.futures.Future[Tensor] = torch.futures.Future(
        devices=[flat.device] if flat.is_cuda else None
    )
    done.set_result(flat)
    return done


def _raise_after_backward(state: HookState) -> None:
    """An exception from a hook would leave DDP half-way through its buckets, and unusable."""

    def throw() -> None:
        fault, state._fault = state._fault, None
        if fault is not None:
            raise fault

    # DDP has yet to queue its own last callback. Queueing twice puts this one behind it.
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(throw))


def _require_same_shape(saved: tuple[int, ...], live: tuple[int, ...]) -> None:
    if saved != live:
        raise ValueError(
            f"the hook's checkpoint has a parameter of shape {saved} where this model has one of "
            f"shape {live}: it is from another model, or from other DDP settings"
        )
