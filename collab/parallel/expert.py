"""Expert parallelism: each rank keeps some of the experts, and tokens travel to those they choose.

Each rank has the loss of its own tokens, and the gradients are those of the sum of these losses.
An expert has seen every rank's tokens, so its gradient is complete. The router has seen only this
rank's, so its gradient still has to be summed over the ranks, like that of any other layer.

`DataParallel` over these ranks takes the mean instead of that sum. Inside it, the experts'
gradients are divided by the number of ranks to match.
"""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from collab.arguments import require_count
from collab.communication import Communicator
from collab.compression.compressor import require_communicator
from collab.parallel import torch_ddp
from collab.training import allreduce, owners
from collab.training.replicas import make_equal


class ExpertParallel(nn.Module):
    """A mixture of experts. `router` gives a logit for each of `experts`, which is the whole list.

    A token's output is that of its `top_k` experts, weighted by their softmax scores over all
    experts. With a `capacity_factor`, a rank of T tokens sends an expert at most
    ceil(capacity_factor * T * top_k / len(experts)) of them, and later ones get nothing from it.

    All ranks make it together, and take rank 0's router. `.experts` are those that this rank keeps,
    and `.first` is the number of the first. After a forward pass, `.wanted[r, e]` is how many of
    rank r's tokens chose expert e, and `.sent[r, e]` how many of them went there.
    """

    def __init__(
        self,
        router: nn.Module,
        experts: Iterable[nn.Module],
        comm: Communicator,
        *,
        top_k: int = 2,
        capacity_factor: float | None = None,
    ) -> None:
        super().__init__()
        experts = nn.ModuleList(experts)
        _check(experts, comm, top_k, capacity_factor)
        self.router, self.comm = router, comm
        self.top_k, self.capacity_factor = top_k, capacity_factor
        settings = f"{len(experts)} experts, {top_k=}, {capacity_factor=}"
        make_equal(comm, [*self.parameters(), *self.buffers()], settings)
        kept = len(experts) // comm.size
        self.first = comm.rank * kept
        self.experts = nn.ModuleList(experts[self.first + number] for number in range(kept))
        self.wanted = self.sent = np.zeros((comm.size, len(experts)), np.int32)
        self._score_sums: Tensor | None = None
        owners.note_split(self.experts, comm, _WRAP_THE_EXPERTS_FIRST)
        torch_ddp.refuse_across_ranks(self, "experts", _KEEP_THE_EXPERTS_OUT)

    def forward(self, x: Tensor) -> Tensor:
        """`x` is (..., width). Ranks may have different numbers of tokens, or none."""
        tokens = x.reshape(-1, x.shape[-1])
        weights, chosen = self.route(tokens)
        order = self.sort(chosen.flatten())
        rows = tokens[order // self.top_k]
        if torch.is_grad_enabled():
            rows.requires_grad_()  # a rank must join backward's exchanges even if it needs nothing
        to_each_rank = self.sent[self.comm.rank].reshape(self.comm.size, -1).sum(1).tolist()
        arriving = self.sent[:, self.first : self.first + len(self.experts)]

        rows = AllToAllV.apply(rows, to_each_rank, self.comm)  # dispatch
        with self.comm.log.span("experts"):
            rows = self.compute(rows, arriving)
        rows = AllToAllV.apply(rows, arriving.sum(1).tolist(), self.comm)  # combine

        unsorted = rows.new_zeros(chosen.numel(), rows.shape[1]).index_copy(0, order, rows)
        mixed = (unsorted.unflatten(0, chosen.shape) * weights[..., None]).sum(1)
        return mixed.to(rows.dtype).reshape(*x.shape[:-1], rows.shape[1])

    def route(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The scores and the numbers of each token's experts, both (tokens, top_k)."""
        logits, experts = self.router(tokens), self.wanted.shape[1]
        if logits.shape != (len(tokens), experts):
            raise ValueError(
                f"the router must give a logit for each of {len(tokens)} tokens and {experts} "
                f"experts, but its output has shape {tuple(logits.shape)}"
            )
        scores = logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        self._score_sums = scores.sum(0)
        # Not scaled to add up to 1: a lone score would become 1, and the router would not learn.
        return scores.topk(self.top_k)

    def sort(self, choices: Tensor) -> Tensor:
        """The indices of the choices that fit, by expert. All ranks learn each other's counts."""
        experts = self.wanted.shape[1]
        counts = choices.bincount(minlength=experts).tolist()
        self.wanted = self.sent = self.comm.allgather(np.array(counts, np.int32))
        if self.capacity_factor is not None:
            capacity = np.ceil(self.capacity_factor * self.wanted.sum(1, keepdims=True) / experts)
            self.sent = np.minimum(self.wanted, capacity).astype(np.int32)
        queues = choices.argsort(stable=True).split(counts)
        fit = self.sent[self.comm.rank].tolist()
        return torch.cat([queue[:length] for queue, length in zip(queues, fit, strict=True)])

    def compute(self, rows: Tensor, counts: np.ndarray) -> Tensor:
        """Run our experts on `rows`, which are sorted by rank and then expert, as `counts` is."""
        pieces, kept = list(rows.split(counts.flatten().tolist())), len(self.experts)
        router = getattr(self.router, "module", self.router)  # it may have a wrapper of its own
        share = 1 / self.comm.size if owners.averages_over(self.comm, self, router) else 1
        for number, expert in enumerate(self.experts):
            # An idle expert runs too, on no rows: optimizers skip a gradient of None, but not zero.
            inputs = ScaleGradient.apply(torch.cat(pieces[number::kept]), 1 / share)
            outputs = ScaleGradient.apply(expert(inputs), share)  # so only its weights feel this
            pieces[number::kept] = outputs.split(counts[:, number].tolist())
        return torch.cat(pieces)

    def balance_loss(self, comm: Communicator | None = None) -> Tensor:
        """E * sum(share of the choices * mean score) over the E experts: 1 if routing is even.

        It covers the last forward pass of all ranks of `comm`, by default the layer's own. They
        all call this and get the same value, and each adds about 0.01 times it to its loss.
        """
        if self._score_sums is None:
            raise RuntimeError("there is no balance loss before the first forward pass")
        own = [self._score_sums, self._score_sums.new_tensor(self.wanted[self.comm.rank].tolist())]
        # Sum first: the mean of the ranks' own balance losses would be another number.
        scores, choices = allreduce(torch.stack(own), comm or self.comm)
        total = choices.sum().clamp(min=1)
        return len(choices) * (choices / total) @ (scores * self.top_k / total)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_score_sums": None}  # a graph cannot be copied


class AllToAllV(torch.autograd.Function):
    """Send the next `lengths[r]` rows to rank r. Their gradients come back the same way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, lengths: list[int], comm: Communicator) -> Tensor:
        received = comm.alltoallv(rows.split(lengths))
        ctx.way_back = [len(part) for part in received], comm
        return torch.cat(received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return AllToAllV.apply(gradient, *ctx.way_back), None, None


class ScaleGradient(torch.autograd.Function):
    """Changes nothing on the way forward, and multiplies the gradient on the way back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient if ctx.factor == 1 else gradient * ctx.factor, None


_WRAP_THE_EXPERTS_FIRST = (
    "First wrap the experts on the ranks that keep the same ones, as in DataParallel(layer.experts"
    ", comm.split(layer.first)), and then the whole model in DataParallel, which leaves them alone"
)
_KEEP_THE_EXPERTS_OUT = (
    "Use collab.training.DataParallel; or give DDP only the other layers, and divide the experts' "
    "gradients by the number of ranks, since they are sums where DDP takes means"
)


def _check(experts: nn.ModuleList, comm: Communicator, top_k: int, factor: float | None) -> None:
    require_communicator(comm, "third")
    if not experts or len(experts) % comm.size:
        raise ValueError(f"{len(experts)} experts do not divide among {comm.size} ranks")
    require_count("top_k", top_k, most=len(experts))
    if factor is not None and not (isinstance(factor, Real) and 0 < float(factor) < math.inf):
        raise ValueError(f"capacity_factor must be a positive number or None, not {factor!r}")
    keeper: dict[Tensor, int] = {}
    for number, expert in enumerate(experts):
        rank = number * comm.size // len(experts)
        for name, param in expert.named_parameters():
            if param.requires_grad and keeper.setdefault(param, rank) != rank:
                raise ValueError(
                    f"expert {number} shares its {name} with an expert on another rank, and the "
                    "copies would move apart: make each expert anew, not as [expert] * n"
                )
