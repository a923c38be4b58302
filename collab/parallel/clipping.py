"""Clipping by the norm of the whole model's gradient, when no rank holds the whole model.

torch's own function takes the norm of what one rank holds. Each rank then scales by another
factor, and the parameters that they were to keep equal move apart.
"""

from collections import defaultdict
from functools import reduce

import torch
from torch import Tensor, nn

from collab.communication import Communicator
from collab.parallel.parts import parts_of
from collab.parallel.pipeline.runner import Pipeline

# The norm of one gradient, and the communicators along which other ranks have other gradients.
Term = tuple[Tensor, tuple[Communicator, ...]]


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Clip as one process would clip the whole model, and return the norm that it would find.

    All ranks call this, each with its whole part: the `Pipeline` if there is one, and not only its
    stage. Slices, shards, stages and experts add up. Replicas and tied copies count once.
    """
    if not isinstance(model, nn.Module):
        raise TypeError("pass the model and not its parameters(): its layers know how it is split")
    if not (max_norm >= 0 and (order := float(norm_type)) > 0):
        raise ValueError(
            f"max_norm must be at least 0 and norm_type above 0, not {max_norm} and {norm_type}"
        )
    among = {part.trained: part.among for part in parts_of(model)}
    pipelines = [module for module in model.modules() if isinstance(module, Pipeline)]
    copies = {tie.weight for each in pipelines for tie in each.tied.values() if tie.comm.rank > 0}

    # A rank with no gradient to add, or no parameter, still takes part in each call.
    dtype = reduce(torch.promote_types, (param.dtype for param in among), torch.float32)
    zero = torch.zeros(())
    terms: list[Term] = [(zero, (each.comm,)) for each in pipelines]
    for param, comms in among.items():
        if param.grad is None or not param.numel() or param in copies:
            terms.append((zero, comms))
        else:
            terms.append(
                (torch.linalg.vector_norm(param.grad.to_dense(), order, dtype=dtype), comms)
            )

    total = _norm_of(terms, order).to(dtype.to_real())
    torch.nn.utils.clip_grads_with_norm_(list(among), max_norm, total)
    return total


def _norm_of(terms: list[Term], order: float) -> Tensor:
    """The norm of the pieces' norms is the norm of the whole, whatever the order."""
    norms, inside = [], defaultdict(list)
    for norm, comms in terms:
        if comms:
            inside[comms[0]].append((norm, comms[1:]))
        else:
            norms.append(norm.double())
    for comm, theirs in inside.items():
        own = _norm_of(theirs, order).to(comm.device)
        everyones = comm.allgather(own, signature=("clip_grad_norm_", order))
        norms.append(torch.linalg.vector_norm(everyones, order))
    return torch.nn.utils.get_total_norm(norms, order).double()
