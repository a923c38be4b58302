"""This rank's copy of one layer of the transformer, split along ep, tp and cp."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from collab.communication import Communicator
from collab.parallel.context import ring_attention, sequence_positions, ulysses_attention
from collab.parallel.expert import ExpertParallel
from collab.parallel.tensor.between import ParallelDropout, SequenceParallel
from collab.parallel.tensor.linear import ColumnParallel, RowParallel
from collab.parallel.tensor.slices import keep
from collab.parallel.tensor.vocabulary import VocabularyParallelEmbedding
from collab.parallel.transformer.model import Block, Embedding, Mixture
from collab.training.operators import allgather, replicate

_TENSOR_PLAN = {
    "words": VocabularyParallelEmbedding,
    **dict.fromkeys(["qkv", "up", "output"], ColumnParallel),
    **dict.fromkeys(["out", "down"], RowParallel),
}


@dataclass
class Splitter:
    tp: Communicator
    cp: Communicator
    ep: Communicator
    sequence_parallel: bool
    attention: str  # ring, zigzag or ulysses

    @property
    def layout(self) -> str:
        return "zigzag" if self.attention == "zigzag" and self.cp.size > 1 else "contiguous"

    def split(self, whole: nn.Module) -> nn.Module:
        """`whole` stays as it is, and may be in host memory."""
        own = {
            id(p): nn.Parameter(p.detach().to(self.tp.device, copy=True), p.requires_grad)
            for p in whole.parameters()
        }
        layer = copy.deepcopy(whole, own)
        if isinstance(layer, Embedding):
            layer.positions = self._positions
        if isinstance(layer, Block):
            self._split_block(layer)
        if self.tp.size > 1:
            self._split_tensors(layer, self.sequence_parallel)
        return layer

    def _positions(self, tokens: int) -> Tensor:
        """Where this rank's activations stand in the whole sequence."""
        positions = sequence_positions(tokens * self.cp.size, self.cp, self.layout)
        return positions.chunk(self.tp.size)[self.tp.rank] if self.sequence_parallel else positions

    def _split_block(self, block: Block) -> None:
        is_sharded = self.sequence_parallel or self.tp.size == 1
        block.dropout = ParallelDropout(block.dropout.p, self.tp, sharded=is_sharded)
        if self.cp.size > 1:
            ring = partial(ring_attention, layout=self.layout)
            attend: Any = ulysses_attention if self.attention == "ulysses" else ring
            block.attention.attend = partial(attend, comm=self.cp, causal=True)
        if isinstance(mlp := block.mlp, Mixture):
            mlp.router.weight = keep(mlp.router, "weight", self.tp, dim=None)
            block.mlp = ExpertParallel(mlp.router, mlp.experts, self.ep, top_k=mlp.top_k)

    def _split_tensors(self, module: nn.Module, sequence: bool) -> None:
        if isinstance(module, ExpertParallel) and sequence:
            # The ranks that share an expert must route the same tokens, so here they hold them all.
            module.register_forward_pre_hook(lambda _, args: self._all_tokens(*args))
            module.register_forward_hook(lambda _, __, output: self._own_tokens(output))
            sequence = False
        for name, child in module.named_children():
            if name in _TENSOR_PLAN:
                setattr(
                    module, name, _TENSOR_PLAN[name](child, self.tp, sequence_parallel=sequence)
                )
            elif isinstance(child, nn.LayerNorm) and sequence:
                setattr(module, name, SequenceParallel(child, self.tp))
            else:
                self._split_tensors(child, sequence)

    def _all_tokens(self, x: Tensor) -> Tensor:
        return torch.cat(allgather(x, self.tp, same_loss=True).unbind(), -2)

    def _own_tokens(self, x: Tensor) -> Tensor:
        return replicate(x, self.tp).chunk(self.tp.size, -2)[self.tp.rank]
