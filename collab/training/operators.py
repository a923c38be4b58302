"""Collectives as torch operators: out of place, differentiable, and nodes in a traced graph.

A collective's gradient depends on what is being minimised:

- By default it is the sum of the ranks' losses. A result that reaches every rank then collects
  a gradient from each, so the gradient of an allreduce is an allreduce.
- With `same_loss=True`, all ranks go on to compute one and the same loss, which counts once. Each
  already holds the whole gradient of the result, and backward sends nothing. A tensor-parallel
  layer needs this at its exit, and `replicate` at its entry.
"""

from typing import Any

import torch
from torch import Tensor

from collab.communication import Communicator
from collab.communication.communicator import by_key

_LINEAR_OPS = ("sum", "mean")
_OPS = (*_LINEAR_OPS, "prod", "min", "max")


def allreduce(x: Tensor, comm: Communicator, op: str = "sum", *, same_loss: bool = False) -> Tensor:
    """A new tensor that combines the `x` of all ranks of `comm`, which may be a subgroup."""
    _check(x, comm, op)
    return _allreduce(x, comm._key, comm.size, op, same_loss)


def allgather(x: Tensor, comm: Communicator, *, same_loss: bool = False) -> Tensor:
    """All ranks' `x`, with shape `(comm.size, *x.shape)`."""
    _check(x, comm)
    return _allgather(x, comm._key, comm.size, comm.rank, same_loss)


def reduce_scatter(x: Tensor, comm: Communicator, op: str = "sum") -> Tensor:
    """Rank r gets all ranks' `x[r]` combined. Its gradient is an allgather in both conventions."""
    _check(x, comm, op)
    if x.ndim == 0 or x.shape[0] != comm.size:
        raise ValueError(
            f"x needs one row for each of the {comm.size} ranks, but it has shape {tuple(x.shape)}"
        )
    return _reduce_scatter(x, comm._key, op)


def replicate(x: Tensor, comm: Communicator) -> Tensor:
    """Mark where an `x` that all ranks hold alike enters work that is divided among them.

    Forward sends nothing. Backward sums the ranks' parts of the gradient.
    """
    _check(x, comm)
    return _replicate(x, comm._key)


def _check(x: Any, comm: Communicator, op: str = "sum") -> None:
    if not isinstance(x, Tensor):
        raise TypeError(
            f"x must be a torch tensor, not {type(x).__name__}: for other arrays, call the "
            "communicator's own methods"
        )
    if x.layout != torch.strided:
        raise TypeError("x is a sparse tensor: sum its indices and values with sparse_allreduce")
    if comm is None:
        raise TypeError("comm is None, as on a rank outside a subgroup: only members make the call")
    if not isinstance(comm, Communicator):
        raise TypeError(f"comm must be a Communicator, not {type(comm).__name__}")
    if op not in _OPS:
        raise ValueError(f"op must be one of {', '.join(_OPS)}, not {op!r}")
    if op not in _LINEAR_OPS and x.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"op={op!r} has no gradient here, only sum and mean do: pass x.detach()")


def _empty(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape)


# A size or rank that shapes the graph is an argument, although `group` implies it: torch caches
# compiled graphs on disk by their arguments, and other ranks and later jobs read that cache.
@torch.library.custom_op("collab::allreduce", mutates_args=())
def _allreduce(x: Tensor, group: str, size: int, op: str, same_loss: bool) -> Tensor:
    return by_key[group].allreduce(x, op, out=_empty(x, *x.shape))


@torch.library.custom_op("collab::allgather", mutates_args=())
def _allgather(x: Tensor, group: str, size: int, rank: int, same_loss: bool) -> Tensor:
    return by_key[group].allgather(x, out=_empty(x, size, *x.shape))


@torch.library.custom_op("collab::reduce_scatter", mutates_args=())
def _reduce_scatter(x: Tensor, group: str, op: str) -> Tensor:
    return by_key[group].reduce_scatter(x, op, out=_empty(x, *x.shape[1:]))


@torch.library.custom_op("collab::replicate", mutates_args=())
def _replicate(x: Tensor, group: str) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)  # an operator may not return its input


_allreduce.register_fake(lambda x, *_: _empty(x, *x.shape))
_allgather.register_fake(lambda x, _, size, *__: _empty(x, size, *x.shape))
_reduce_scatter.register_fake(lambda x, *_: _empty(x, *x.shape[1:]))
_replicate.register_fake(lambda x, *_: _empty(x, *x.shape))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # Holding the communicator keeps its key valid until backward.
    ctx.comm, ctx.options = by_key[inputs[1]], inputs[2:]


def _allreduce_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    size, op, same_loss = ctx.options
    if not same_loss:
        grad = allreduce(grad, ctx.comm, op)
    elif op == "mean":
        grad = grad / size
    return grad, None, None, None, None


def _allgather_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    _, rank, same_loss = ctx.options
    return grad[rank] if same_loss else reduce_scatter(grad, ctx.comm), None, None, None, None


def _reduce_scatter_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (op,) = ctx.options
    return allgather(grad / ctx.comm.size if op == "mean" else grad, ctx.comm), None, None


def _replicate_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return allreduce(grad, ctx.comm, same_loss=True), None


_allreduce.register_autograd(_allreduce_backward, setup_context=_remember)
_allgather.register_autograd(_allgather_backward, setup_context=_remember)
_reduce_scatter.register_autograd(_reduce_scatter_backward, setup_context=_remember)
_replicate.register_autograd(_replicate_backward, setup_context=_remember)
