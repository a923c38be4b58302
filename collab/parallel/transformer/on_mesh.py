"""The transformer on a mesh: data, tensor, pipeline, context and expert parallelism together."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from collab.arguments import require_choice, require_count
from collab.communication import Communicator
from collab.communication.mesh import Mesh
from collab.parallel.context import sequence_positions
from collab.parallel.parts import parts_of
from collab.parallel.pipeline.runner import Pipeline
from collab.parallel.tensor.slices import require_divisible
from collab.parallel.tensor.vocabulary import vocabulary_parallel_cross_entropy
from collab.parallel.transformer.layers import Splitter
from collab.parallel.transformer.model import Transformer
from collab.parallel.transformer.replicas import Replicas
from collab.training import ShardedOptimizer
from collab.training.replicas import checksum_of, from_root

AXES = ("dp", "ep", "cp", "pp", "tp")
_IGNORED = -100  # the target that torch's losses leave out


class ParallelTransformer(nn.Module):
    """This rank's part of `model`, on a mesh with any of the axes dp, ep, cp, pp and tp.

    dp and ep divide the batch, and cp each sequence. tp divides the heads, the MLPs and the
    vocabulary, ep the experts, and pp the blocks, into `chunks` stages for each of its ranks.
    `attention` is "ring", "zigzag" or "ulysses", and `zero` is ZeRO's stage.
    """

    def __init__(
        self,
        model: Transformer,
        mesh: Mesh,
        *,
        microbatches: int = 1,
        schedule: Any = "1f1b",
        chunks: int = 1,
        sequence_parallel: bool = False,
        attention: str = "ring",
        zero: int = 0,
    ) -> None:
        super().__init__()
        require_choice("attention", attention, ("ring", "zigzag", "ulysses"))
        _require_fit(model, mesh, require_count("chunks", chunks), attention)
        self.mesh, self._names = mesh, list(model.state_dict())
        tp, cp, ep, pp = map(self._along, ("tp", "cp", "ep", "pp"))
        self._splitter = Splitter(tp, cp, ep, sequence_parallel, attention)
        # Ranks along cp and ep see other tokens too, so for most weights they are like dp.
        replicas = self._along("dp", "ep", "cp"), self._along("dp", "cp")
        self._replicas = Replicas(*replicas, require_count("zero", zero, least=0, most=3))
        self._batch = self._along("dp", "ep")
        if pp.size == 1:  # no stages to take turns
            schedule, chunks = "1f1b", 1

        stages = [
            self._stage(model, c * pp.size + pp.rank, chunks * pp.size) for c in range(chunks)
        ]
        ends = [stages[0].embedding.words] if pp.rank == 0 else []
        ends += [stages[-1].head.output] if pp.rank == pp.size - 1 else []
        tied = None
        if ends and model.head.output.weight is model.embedding.words.weight:
            tied = ends[-1].weight = ends[0].weight
        self._parts = [part for stage in stages for part in parts_of(stage)]
        wrapped = [self._replicas.wrap(stage) for stage in stages]
        self.pipeline = Pipeline(
            wrapped, pp, schedule=schedule, microbatches=microbatches, tied=tied
        )
        self.train(model.training)

    def _along(self, *axes: str) -> Communicator:
        """An axis that the mesh lacks is one of size 1."""
        return self.mesh[tuple(axis for axis in self.mesh.shape if axis in axes)]

    def _stage(self, model: Transformer, number: int, stages: int) -> Any:
        each = model.layers // stages
        names = [f"block{number * each + i}" for i in range(each)]
        names = ["embedding"] * (number == 0) + names + ["head"] * (number == stages - 1)
        layers = [(name, self._splitter.split(model.get_submodule(name))) for name in names]
        return nn.Sequential(OrderedDict(layers))

    def step(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """Add the gradients of the mean cross entropy to `.grad`, and return it on every rank.

        All ranks pass the same whole batch, both (batch, tokens). Targets of -100 are left out.
        Under `torch.no_grad()` this only evaluates.
        """
        _require_same_batch(tokens, targets, self.mesh.comm)
        splitter, batch = self._splitter, self._batch
        tp, cp = splitter.tp, splitter.cp
        each = require_divisible(len(tokens), "sequences of the batch", batch.size)
        rows = slice(batch.rank * each, (batch.rank + 1) * each)
        columns = sequence_positions(tokens.shape[1], cp, splitter.layout)
        if splitter.sequence_parallel:
            require_divisible(len(columns), "tokens that cp leaves of a sequence", tp.size)
        counted = (targets != _IGNORED).sum()

        def loss(logits: Tensor, own: Tensor) -> Tensor:
            if tp.size > 1:
                total = vocabulary_parallel_cross_entropy(logits, own, tp, reduction="sum")
            else:
                logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
                total = F.cross_entropy(logits.flatten(0, 1), own.flatten(), reduction="sum")
            # Micro-batches and replicas are averaged by their share of the tokens, but the whole
            # batch's mean is over the targets that count, which they need not share alike.
            return total * (targets.numel() / own.numel()) / counted

        mine = [x[rows].to(cp.device)[:, columns] for x in (tokens, targets)]
        mean = self.pipeline.step(mine[0], mine[1], loss, count=len)
        return self._replicas.dense.allreduce(mean, "mean")

    def optimizers(
        self, optimizer_class: Callable[..., Optimizer], **kwargs: Any
    ) -> list[Optimizer]:
        """Optimizers for all parameters. It is one, unless `zero=1` shards the experts' apart."""
        if self._replicas.zero != 1:
            return [optimizer_class(self.parameters(), **kwargs)]
        groups: dict[Communicator, dict[Tensor, None]] = {}
        for part in self._parts:
            comm = self._replicas.experts if part.owners else self._replicas.dense
            groups.setdefault(comm, {})[part.param] = None
        return [
            ShardedOptimizer(list(g), comm, optimizer_class, **kwargs) for comm, g in groups.items()
        ]

    def full_state_dict(self) -> dict[str, Tensor]:
        """The whole `Transformer`'s `state_dict()`, in host memory. All ranks call this."""
        return self._gather({part.name: part.whole(part.trained) for part in self._parts})

    def full_gradients(self) -> dict[str, Tensor]:
        """Likewise the gradients, of the parameters that have one."""
        grads = [(part, part.trained.grad) for part in self._parts]
        return self._gather({part.name: part.whole(g) for part, g in grads if g is not None})

    def _gather(self, own: dict[str, Tensor]) -> dict[str, Tensor]:
        comm, found = self._along("ep", "pp"), dict[str, Tensor]()
        for root in range(comm.size):
            found |= from_root(comm, own, root)
        found |= own  # of a replica, this rank's own copy
        return {name: found[name] for name in self._names if name in found}


def _require_fit(model: Transformer, mesh: Mesh, chunks: int, attention: str) -> None:
    """Before any rank has begun, so that all refuse alike, whichever layers they would hold."""
    if not isinstance(model, Transformer) or not isinstance(mesh, Mesh):
        raise TypeError(
            f"this takes a Transformer and a comm.mesh(...), not a {type(model).__name__} and a "
            f"{type(mesh).__name__}"
        )
    for axis in mesh.shape:
        require_choice("an axis of the mesh", axis, AXES)
    _, ep, cp, pp, tp = (mesh.shape.get(axis, 1) for axis in AXES)
    heads = require_divisible(model.heads, "heads", tp, "ranks of tp")
    require_divisible(model.vocabulary, "words of the vocabulary", tp, "ranks of tp")
    require_divisible(model.layers, "blocks", pp * chunks if pp > 1 else 1, "stages")
    require_divisible(model.experts, "experts", ep, "ranks of ep")
    if ep > 1 and not model.experts:
        raise ValueError(f"the model has no experts for the {ep} ranks of ep: call that axis dp")
    if attention == "ulysses":
        require_divisible(heads, "heads that tp leaves to Ulysses", cp, "ranks of cp")


def _require_same_batch(tokens: Tensor, targets: Tensor, comm: Communicator) -> None:
    if not all(isinstance(x, Tensor) for x in (tokens, targets)):
        raise TypeError("tokens and targets must be torch tensors")
    if tokens.ndim != 2 or tokens.shape != targets.shape or not tokens.numel():
        raise ValueError(
            "tokens and targets must both be (batch, tokens) and not empty, not "
            f"{tuple(tokens.shape)} and {tuple(targets.shape)}"
        )
    has_values = tokens.untyped_storage().device.type != "meta"  # a dry run's have none
    checksum = checksum_of([tokens.contiguous(), targets.contiguous()]) if has_values else 0
    words = f"the whole batch, the same on all ranks: {tuple(tokens.shape)}, checksum {checksum:x}"
    comm._unrecorded.allgather(np.empty(0), signature=words)
