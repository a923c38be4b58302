"""Tensors that know that they are one rank's piece of a parameter, or of its gradient.

Code that treats each element by itself is right on a piece. Two of torch's tools that do not are
made right here, by a collective: `clip_grad_norm_` and `GradScaler`. For the rest only the author
knows whether the piece or the whole was meant, so there is a warning.
"""

import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from collab.communication import Communicator
from collab.torch_private import (
    CHECK_AND_UNSCALE,
    GO_BETWEENS,
    allow_foreach,
    as_plain_tensors,
    not_compiled,
)
from collab.training.alerts import module_of, warn

FLAT = (
    "a sharded model's parameters() are flat pieces, so a matrix looks like a bias to code that "
    "chooses by p.ndim or p.shape, as for weight decay. Ask len(p.full_shape) instead."
)
_PARTIAL = (
    "{} of a shard covers only this rank's piece of the parameter, and differs from rank to rank. "
    "For the gradient's norm use clip_grad_norm_, and for whole weights `with model.gathered():`. "
    "An optimizer must treat each element by itself. If you do mean the piece, take it as "
    "x.as_subclass(torch.Tensor)."
)
_COUNT = (
    "{} of a shard counts only this rank's piece. The parameter has p.full_shape.numel() "
    "elements. If you do mean the piece, ask len(p) or p.nbytes."
)
_RANDOM = (
    "{} fills only this rank's piece of the parameter, and ranks with the same seed draw the same "
    "numbers for theirs. Do this before wrapping, or inside `with model.gathered():`."
)
_HOOK = (
    "a shard's gradient comes from a reduce-scatter, so a hook from {} never sees it. Register "
    "the hook on the parameter in model.module, or change the shard's grad after backward()."
)
_COMBINED = (
    "{} combines different pieces of the parameter, since each rank has another shard. The "
    "wrapper has made the weights equal and averaged the gradients already."
)
_WARNINGS = {
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm", "_foreach_norm"), _PARTIAL),
    **dict.fromkeys(("mean", "nanmean", "std", "var", "std_mean", "var_mean", "prod"), _PARTIAL),
    **dict.fromkeys(("max", "min", "amax", "amin", "aminmax", "argmax", "argmin"), _PARTIAL),
    **dict.fromkeys(("median", "quantile", "kthvalue", "topk", "sort", "argsort"), _PARTIAL),
    **dict.fromkeys(("any", "all", "histc", "histogram", "dist", "cosine_similarity"), _PARTIAL),
    **dict.fromkeys(("numpy", "__array__"), _PARTIAL.format("NumPy's view")),
    **dict.fromkeys(("numel", "nelement"), _COUNT),
    **dict.fromkeys(("normal_", "uniform_", "bernoulli_", "randn_like", "rand_like"), _RANDOM),
    **dict.fromkeys(("register_hook", "register_post_accumulate_grad_hook"), _HOOK),
    **dict.fromkeys(("all_reduce", "broadcast"), _COMBINED),
}
_SUMS = {"sum", "nansum", "dot", "count_nonzero"}
_USES = {
    *("item", "tolist", "numpy", "__array__", "__float__", "__int__", "__bool__"),
    *("sqrt", "pow", "__pow__"),
}
_DIMENSIONS = {"ndim", "dim", "ndimension"}
# These modules pass a call on, so the one that counts is their caller.
_GO_BETWEENS = {
    *(__name__, "torch.overrides", "torch.functional", *GO_BETWEENS),
    *("torch.nn.init", "torch.nn.functional", "torch.nn.parameter"),
    *("torch.nn.utils.convert_parameters", "torch.distributed.distributed_c10d"),
    "torch.distributed.c10d_logger",
}


class Whole(NamedTuple):
    """What a piece is a piece of."""

    comm: Communicator
    shape: torch.Size


class Piece(Tensor):
    """A shard's gradient, or what the user's code has computed from either."""

    _whole: Whole

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _OURS.issuperset(types):
            return NotImplemented
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if is_attribute := name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        with as_plain_tensors():
            result = func(*args, **kwargs)
            if is_attribute and name == "grad":
                return _as(Piece, result, args[0]._whole)
            if name not in _DIMENSIONS and type(result) in (bool, torch.dtype, torch.device):
                return result
            if name == CHECK_AND_UNSCALE:
                return _share_overflow(args[0], args[1])
            if torch.compiler.is_compiling() and not name.endswith("_norm"):
                return result  # a trace cannot ask who called, and only a norm is worth breaking it
            caller = sys._getframe(1)
            while caller.f_back and module_of(caller) in _GO_BETWEENS:
                caller = caller.f_back
            module = module_of(caller)
            if module.startswith("collab.communication"):
                _sent(args, caller)
            elif module == "torch.nn.utils.clip_grad" and name.endswith("_norm"):
                return _whole_norms(args[0], result, args[1])
            elif not module.startswith(("torch.", "collab.")):
                return _for_user(name, _pieces([*args, *kwargs.values()]), args, result)
            return result

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._plain().__deepcopy__(memo)

    def _plain(self) -> Tensor:
        with as_plain_tensors():
            return self.detach()


class Sum(Piece):
    """A sum over pieces. It is of use once the ranks have added theirs up, and not before."""

    def __format__(self, spec: str) -> str:
        return format(self._plain() if self.ndim else self.item(), spec)


class Shard(Piece, nn.Parameter):
    """What `parameters()` of a sharded model gives."""

    @classmethod
    def of(cls, param: nn.Parameter, values: Tensor, comm: Communicator) -> "Shard":
        shard: Any = cls(values, param.requires_grad)
        # Models mark parameters with attributes such as `_no_weight_decay`.
        vars(shard).update({k: v for k, v in vars(param).items() if not isinstance(v, Tensor)})
        shard._whole = Whole(comm, param.shape)
        return shard

    @property
    def full_shape(self) -> torch.Size:
        """The shape of the whole parameter."""
        return self._whole.shape

    def _plain(self) -> Tensor:
        return nn.Parameter(super()._plain(), self.requires_grad)


_OURS = {Tensor, nn.Parameter, Piece, Sum, Shard}
allow_foreach(Shard, Piece)


def _for_user(name: str, pieces: list[Piece], args: Any, result: Any) -> Any:
    """Warn if the call took a piece for the whole, and let its result be known as a piece too."""
    only_a_pattern = name in ("to", "type_as") and not isinstance(args[0], Piece)
    if not pieces or only_a_pattern or name == "as_subclass" or name.startswith("new_"):
        return result
    whole, sums = pieces[0]._whole, all(type(piece) is Sum for piece in pieces)
    if name in _DIMENSIONS:
        if len(whole.shape) != 1 and not sums:
            warn(FLAT)
        return result
    message = _WARNINGS.get(name)
    if whole.comm.size == 1 and message is not _HOOK:
        return result
    if sums:
        if name in _USES:
            warn(_PARTIAL.format("a sum"))
            return result
    elif message and not (name in ("max", "min") and any(map(torch.is_tensor, args[1:]))):
        warn(message.format(f"{name.removeprefix('linalg_')}()"))
        return result
    if any(result is each for each in args):
        return result
    if sums or name in _SUMS:
        # As a penalty in the loss, a sum gives each piece the right gradient.
        is_penalty = type(result) is Tensor and result.requires_grad
        return result if is_penalty else _as(Sum, result, whole)
    for each in result if isinstance(result, list | tuple) else [result]:
        if type(each) is Tensor and each.ndim == 1:
            _as(Piece, each, whole)
    return result


def _sent(args: Any, frame: FrameType) -> None:
    """The user has handed these to a communicator."""
    while frame.f_back and module_of(frame.f_back).startswith("collab.communication"):
        frame = frame.f_back
    for piece in _pieces(args):
        if type(piece) is Sum:
            del piece._whole
            piece.__class__ = Tensor  # type: ignore[assignment]
        elif (call := frame.f_code.co_name) in ("allreduce", "broadcast"):
            comm = piece._whole.comm
            if comm.size > 1 and frame.f_locals.get("self") is comm:
                warn(_COMBINED.format(f"{call}()"))


@not_compiled
def _share_overflow(gradients: list[Tensor], found: Tensor) -> None:
    for comm in dict.fromkeys(piece._whole.comm for piece in _pieces(gradients)):
        comm.allreduce(found, "max", signature="GradScaler's overflow")


@not_compiled
def _whole_norms(tensors: Any, norms: Any, order: float) -> Any:
    """The norm of the pieces' norms is the norm of the whole, for every order."""
    if isinstance(tensors, Tensor):
        return _whole_norms([tensors], [norms], order)[0]
    norms, places = list(norms), dict[Any, list[int]]()
    for at, tensor in enumerate(tensors):
        if isinstance(tensor, Piece):
            places.setdefault(tensor._whole.comm, []).append(at)
    for comm, chosen in places.items():
        own = torch.stack([norms[at] for at in chosen])
        everyones = comm.allgather(own, signature=("clip_grad_norm_", order))
        for at, norm in zip(chosen, torch.linalg.vector_norm(everyones, order, 0), strict=True):
            norms[at] = norm
    return norms


def _pieces(values: Iterable[Any]) -> list[Piece]:
    nested = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [each for value in nested for each in value if isinstance(each, Piece)]


def _as(kind: type[Piece], tensor: Any, whole: Whole) -> Any:
    if type(tensor) is Tensor:
        tensor.__class__, tensor._whole = kind, whole  # type: ignore[attr-defined]
    return tensor
