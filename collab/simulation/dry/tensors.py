"""Tensors that hold no memory, and operators that only work out their shapes.

They are plain CPU tensors, all over one mapping that nothing ever touches. So autograd, DDP's C++
and subclasses of Tensor run as they are, which FakeTensors do not allow. Small tensors that
follow from constants, such as indices and step counts, are really computed.
"""

import mmap
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from collab import torch_private
from collab.communication import source_lines
from collab.simulation.dry import kernels
from collab.simulation.dry.like_a_gpu import NO_GPU
from collab.simulation.dry.recording import Recording
from collab.torch_private import dispatch
from collab.training.alerts import module_of

_SMALL = 1 << 20  # elements
_LARGEST = 1 << 40
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # or Linux would refuse so much
_COUNTING = ("arange", "linspace", "scalar_tensor")
# Their operators make calls, so they are run, and the operators inside them are skipped.
_RUN_THROUGH = ("collab", "c10d", "_c10d_functional", "_dtensor", "fsdp", "profiler")
# These look at values only to see whether anything is amiss, and are told that nothing is.
_GUARDS = (
    "torch.nn.init",
    *(f"collab.training.{name}" for name in ("replicas", "drift", "zero.parameter")),
)
_ASKS_IF_FINITE = "collab.training.optimizers.communicating"


class Block:
    """The memory that a storage would take on the GPU. It lives as long as the storage does."""

    def __init__(self, recording: Recording, nbytes: int, known: bool) -> None:
        self._recording, self.nbytes = recording, 0
        self.known = known  # the storage has the true values
        self.is_hollow = not known
        self.resize(nbytes)

    def resize(self, nbytes: int) -> None:
        self._recording.hold(nbytes - self.nbytes)
        self.nbytes = nbytes

    def __del__(self) -> None:
        self._recording.held -= self.nbytes


def block_of(tensor: Tensor) -> Block | None:
    """None for a tensor from before the dry run."""
    with torch_private.as_plain_tensors():
        return getattr(tensor.untyped_storage(), "_dry", None)


def is_known(tensor: Tensor) -> bool:
    return (block := block_of(tensor)) is None or block.known


def forget_values(tensor: Tensor) -> None:
    if (block := block_of(tensor)) is None:
        raise ValueError(at_users_line("this writes to a tensor from outside fn: make it inside"))
    block.known = False


class _Shape(NamedTuple):
    """Of a tensor that an operator returns. `alias` is its place among the inputs, if it is one."""

    size: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int
    alias: int | None


class WithoutValues(dispatch.TorchDispatchMode):
    """Sees every operator, after autograd and autocast."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording
        self._nowhere = mmap.mmap(-1, _LARGEST, mmap.MAP_PRIVATE | _NO_RESERVE)
        self._plans: dict[Any, tuple[Any, kernels.Cost]] = {}  # layers repeat their shapes

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if dispatch.is_tracing():
            return op(*args, **kwargs)
        if any(map(dispatch.has_own_dispatch, types)):
            return NotImplemented  # a DTensor comes back as its plain tensors
        if op.namespace in _RUN_THROUGH:
            with self:
                return dispatch.run_on_cpu(op, args, kwargs)
        if torch.is_inference_mode_enabled():  # autograd would have taken `linear` apart
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        with torch_private.as_plain_tensors():
            return self._run(op, args, kwargs)

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        name, given = op.overloadpacket.__name__, list[Tensor]()
        key = op, _described(args, given), _described(tuple(kwargs.items()), given)
        device = kwargs.get("device") or (given[0].device if given else None)
        if device is not None and device.type == "meta":
            return op(*args, **kwargs)
        if device is not None and device.type != "cpu":
            raise ValueError(at_users_line(NO_GPU))
        if any(
            tensor.requires_grad and not tensor.is_meta and not block_of(tensor) for tensor in given
        ):
            raise ValueError(at_users_line("this uses a model from outside fn: build it inside"))
        if name == "resize_" and not is_known(args[0]):
            return args[0].set_(self._hollow(self._plan(key, op, args, kwargs, given)[0]))
        if op.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in op.tags:
            made = op(*args, **kwargs)
            return self._adopted(made) if name in ("lift_fresh", "set_") else made
        known = all(tensor.is_meta or is_known(tensor) for tensor in given)
        try:
            shapes, cost = self._plan(key, op, args, kwargs, given)
        except (RuntimeError, NotImplementedError) as error:
            if known:
                return _each(op(*args, **kwargs), Tensor, self._adopted)
            if not (dispatch.needs_values(op) or isinstance(error, NotImplementedError)):
                raise
            return _without_values(name, name == "equal")
        outputs: list[_Shape] = []
        _each(shapes, _Shape, outputs.append)
        written = list(dispatch.written_by(op, args, kwargs))
        if known and _is_worth_computing(op, name, given, outputs, written):
            made = _each(op(*args, **kwargs), Tensor, self._adopted)
        else:
            made = _each(shapes, _Shape, lambda shape: self._output(shape, given))
            for tensor in written:
                forget_values(tensor)
        self._recording.compute(self._phase(), *cost)
        return made

    def _plan(self, key: Any, op: Any, args: Any, kwargs: Any, given: list[Tensor]) -> Any:
        """The shapes of the results, from the operator's meta kernel, and its cost."""
        if key not in self._plans:
            twins = {id(tensor): _on_meta(tensor) for tensor in given}
            args, values = _each((args, list(kwargs.values())), Tensor, lambda t: twins[id(t)])
            kwargs = dict(zip(kwargs, values, strict=True))
            kwargs |= {"device": torch.device("meta")} if "device" in kwargs else {}
            result, inputs, made = op(*args, **kwargs), [twins[id(t)] for t in given], list[Any]()

            def shape(t: Tensor) -> _Shape:
                made.append(t)
                alias = next((at for at, each in enumerate(inputs) if each is t), None)
                return _Shape(t.shape, t.stride(), t.dtype, t.untyped_storage().nbytes(), alias)

            shapes = _each(result, Tensor, shape)
            made = made or list(dispatch.written_by(op, args, kwargs))
            cost = kernels.cost(self._recording.gpu, op, args, kwargs, result, inputs, made)
            self._plans[key] = shapes, cost
        return self._plans[key]

    def _output(self, shape: _Shape, given: list[Any]) -> Tensor:
        if shape.alias is None:
            return self._hollow(shape)
        if given[shape.alias].shape != shape.size:  # an `out` that the operator resizes
            given[shape.alias].set_(self._hollow(shape))
        return given[shape.alias]

    def _hollow(self, shape: _Shape) -> Tensor:
        if shape.nbytes > _LARGEST // 2:
            words = f"a tensor of shape {tuple(shape.size)} is larger than any GPU's memory"
            raise ValueError(at_users_line(words))
        offset = 64 * next(self._recording.numbers)  # so that pointers tell tensors apart
        count = max(shape.nbytes, 1)
        memory = torch.frombuffer(self._nowhere, dtype=torch.uint8, count=count, offset=offset)
        storage: Any = memory.untyped_storage()
        storage._dry = Block(self._recording, shape.nbytes, known=False)
        return torch.empty(0, dtype=shape.dtype).set_(storage, 0, shape.size, shape.stride)

    def _adopted(self, tensor: Tensor) -> Tensor:
        if block_of(tensor) is None:
            storage: Any = tensor.untyped_storage()
            storage._dry = Block(self._recording, storage.nbytes(), known=True)
        return tensor

    def _phase(self) -> str:
        if torch_private.backward_id() != -1:
            return "recompute" if torch.is_grad_enabled() else "backward"
        return "optimizer" if self._recording.optimizers else "forward"


def _is_worth_computing(
    op: Any, name: str, given: list[Tensor], outputs: list[_Shape], written: list[Tensor]
) -> bool:
    """Weights and data are not, however small, so that a small model acts as a large one will."""
    if any(shape.size.numel() > _SMALL for shape in outputs):
        return False
    dtypes = [shape.dtype for shape in outputs] + [tensor.dtype for tensor in written]
    if not any(dtype.is_floating_point for dtype in dtypes):
        return True
    if torch.Tag.nondeterministic_seeded in op.tags:
        return False
    is_new = not given or name.endswith("_like") or name.startswith("new_")
    return not is_new or name in _COUNTING or not any(shape.size for shape in outputs)


def _described(value: Any, tensors: list[Tensor]) -> Any:
    """What of an argument decides the shapes of the results. Its tensors are added to `tensors`."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided:
            raise ValueError(at_users_line("the size of a sparse tensor depends on its values"))
        tensors.append(value)
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple([_described(each, tensors) for each in value])
    return float if type(value) is float else (type(value), value)


def _each(value: Any, kind: type, change: Any) -> Any:
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list | tuple):
        changed = [_each(each, kind, change) for each in value]
        return changed if isinstance(value, list) else tuple(changed)
    return value


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def at_users_line(words: str) -> str:
    place = source_lines.innermost_of_user(traceback.walk_stack(sys._getframe()))
    return f"{words}\n  at {place}" if place else words


def _without_values(what: str, all_is_well: Any) -> Any:
    """Code has asked for a tensor's values."""
    asker = next(
        module
        for frame, _ in traceback.walk_stack(sys._getframe())
        if not (module := module_of(frame)).startswith((__package__, "torch._", "torch.utils"))
    )
    if asker in _GUARDS:
        return all_is_well
    if asker == _ASKS_IF_FINITE:
        return True
    what = {"_local_scalar_dense": "item(), if, or the like"}.get(what, f"{what}()")
    inside = f" in {asker}" if asker.startswith(("collab.", "torch.", "transformers.")) else ""
    words = f"the step depends on a tensor's values, and a dry run has none: {what}{inside}"
    raise ValueError(at_users_line(words))


@contextmanager
def guarded_memory() -> Iterator[None]:
    """Stand-ins for the methods that reach a tensor's memory with no operator."""

    def reading(name: str, all_is_well: Any) -> Any:
        real = getattr(Tensor, name)

        def read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not dispatch.has_own_dispatch(type(tensor)) and not is_known(tensor):
                return _without_values(name, all_is_well)
            return real(tensor, *args, **kwargs)

        return read

    def resize(storage: Any, nbytes: int) -> Any:
        """ZeRO and FSDP free a parameter by this."""
        if (block := getattr(storage, "_dry", None)) is not None:
            block.resize(nbytes)
        return storage if block and block.is_hollow else real_resize(storage, nbytes)

    def size(storage: Any) -> int:
        return storage._dry.nbytes if hasattr(storage, "_dry") else real_size(storage)

    def show(tensor: Tensor, **options: Any) -> str:
        if dispatch.has_own_dispatch(type(tensor)) or is_known(tensor):
            return real_repr(tensor, **options)
        return f"tensor(..., size={tuple(tensor.shape)}, dtype={tensor.dtype})"

    real_resize, real_size = UntypedStorage.resize_, UntypedStorage.nbytes
    real_repr = Tensor.__repr__
    readers = {"numpy": reading("numpy", np.empty(0)), "tolist": reading("tolist", [])}
    readers |= {name: reading(name, None) for name in ("__dlpack__", "__reduce_ex__")}
    with (
        patch.multiple(Tensor, **readers, __repr__=show),
        patch.multiple(UntypedStorage, resize_=resize, nbytes=size, size=size),
        patch.object(UntypedStorage, "resizable", lambda _: True),
        patch.object(torch, "from_dlpack", lambda tensor: tensor.data),
    ):
        yield
