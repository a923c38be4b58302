"""Data parallelism around a stage of the transformer, whose experts have fewer replicas."""

from dataclasses import dataclass

from torch import Tensor, nn

from collab.communication import Communicator
from collab.parallel.expert import ExpertParallel
from collab.training import DataParallel, ShardedDataParallel


@dataclass
class Replicas:
    dense: Communicator  # the ranks that hold the same layers, and see other tokens
    experts: Communicator  # those of them that also hold the same experts
    zero: int

    def wrap(self, stage: nn.Module) -> nn.Module:
        if self.dense.size == 1:
            return stage
        if self.experts.size == self.dense.size:
            return self._wrapper(stage, self.dense)
        for mixture in _mixtures_in(stage):
            for number, expert in enumerate(mixture.experts):
                mixture.experts[number] = self._wrapper(expert, self.experts)
        if self.zero < 2:
            return DataParallel(stage, self.dense)  # which leaves wrapped parts alone

        # ZeRO would not leave them alone, so each part around the experts is sharded by itself.
        ends = {name: end for name, end in stage.named_children() if not _mixtures_in(end)}
        for block in [layer for name, layer in stage.named_children() if name not in ends]:
            for name, part in block.named_children():
                if isinstance(part, ExpertParallel):
                    part.router = self._wrapper(part.router, self.dense)
                elif list(part.parameters()):
                    setattr(block, name, self._wrapper(part, self.dense))
        if ends:
            both = self._wrapper(_Ends(ends), self.dense)
            for name in ends:
                setattr(stage, name, _End(both, name))
        return stage

    def _wrapper(self, module: nn.Module, comm: Communicator) -> nn.Module:
        if self.zero < 2:
            return DataParallel(module, comm)
        return ShardedDataParallel(module, comm, stage=self.zero)


def _mixtures_in(module: nn.Module) -> list[ExpertParallel]:
    return [part for part in module.modules() if isinstance(part, ExpertParallel)]


class _Ends(nn.ModuleDict):
    """The embedding and the head may share a weight, so they share a wrapper."""

    def forward(self, name: str, x: Tensor) -> Tensor:
        return self[name](x)


class _End(nn.Module):
    def __init__(self, ends: nn.Module, name: str) -> None:
        super().__init__()
        self.ends, self.name = ends, name

    def forward(self, x: Tensor) -> Tensor:
        return self.ends(self.name, x)
