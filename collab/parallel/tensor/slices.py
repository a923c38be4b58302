"""Taking this rank's part of a whole layer's parameters."""

from abc import ABC, abstractmethod
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from collab.communication import Communicator
from collab.compression.compressor import require_communicator
from collab.parallel import torch_ddp
from collab.training import owners

Splits = dict[str, tuple[int, Communicator]]

# From a whole parameter to how it was last cut, the part, and the layers that have been given it.
_latest = WeakIdKeyDictionary()


class SplitLayer(nn.Module, ABC):
    """Takes the place of `whole`, and keeps a slice of its weight on each rank of `comm`."""

    def __init__(
        self, whole: nn.Module, kind: type[nn.Module], comm: Communicator, sequence_parallel: bool
    ) -> None:
        super().__init__()
        require_communicator(comm, "second")
        # Only the parameters are taken over, so whatever else the layer does would be lost.
        if not isinstance(whole, kind) or type(whole).forward is not kind.forward:
            raise TypeError(f"this splits a plain nn.{kind.__name__}, not {type(whole).__name__}")
        if isinstance(whole.weight, nn.UninitializedParameter):
            raise ValueError("the layer has no shape yet: run it once before splitting it")
        if not isinstance(whole.weight, nn.Parameter):
            raise TypeError(
                "the layer computes its weight, as under weight_norm: there is no slice"
            )
        self.comm, self.sequence_parallel = comm, sequence_parallel
        advice = 'Use the ranks that keep the same slices, as in mesh["dp"]'
        owners.note_split(self, comm, advice)
        torch_ddp.refuse_across_ranks(self, "weight", advice)

    def extra_repr(self) -> str:
        words = f"keeps 1/{self.comm.size} of the weight"
        return words + ", sequence parallel" * self.sequence_parallel

    @abstractmethod
    def splits(self) -> Splits:
        """For each parameter that is a slice: the dimension that was cut, and among whom."""


def require_divisible(count: int, what: str, n: int, whom: str = "ranks") -> int:
    """How many each of the `n` gets."""
    if count % n:
        below = count - count % n
        nearest = f"{below} or {below + n}" if below else n
        raise ValueError(f"the {count} {what} do not divide among {n} {whom}: {nearest} would")
    return count // n


def keep(layer: nn.Module, name: str, comm: Communicator, dim: int | None) -> Any:
    """A new parameter: this rank's slice along `dim`, or for None a copy of rank 0's whole.

    Layers that share a parameter, as an embedding and a tied output layer do, share the part.
    """
    if (whole := getattr(layer, name)) is None:
        return None
    how, part, layers = _latest.get(whole, (None, None, ()))
    if how != (dim, comm) or layer in layers:  # to wrap a layer again is to start afresh
        values = whole.detach() if dim is None else whole.detach().chunk(comm.size, dim)[comm.rank]
        values = values.clone(memory_format=torch.contiguous_format)  # or it holds on to the whole
        if dim is None:
            comm._unrecorded.broadcast(values)
        part, layers = nn.Parameter(values, whole.requires_grad), WeakSet()
        _latest[whole] = (dim, comm), part, layers
    layers.add(layer)
    return part
