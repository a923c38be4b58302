"""When each full gradient is reduce-scattered, and so freed."""

from collections import deque

import numpy as np
import torch
from torch import Tensor

from collab.training.zero.parameter import ShardedParameter
from collab.training.zero.registry import BATCH_BYTES, Entries, Registry, batches


class AsTheyCome:
    """Each gradient goes as soon as it exists, so all ranks must make them in the same order."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self._small: list[ShardedParameter] = []
        self._held: dict[ShardedParameter, tuple[Tensor, int]] = {}

    def begin(self) -> None:
        self._small = []

    def arrived(self, entry: ShardedParameter) -> None:
        if entry.nbytes >= BATCH_BYTES:
            self._send([entry])
        elif entry not in self._small:
            self._small.append(entry)
            if sum(each.nbytes for each in self._small) >= BATCH_BYTES:
                self._send(self._small)
                self._small = []

    def finish(self) -> None:
        """Send the rest, with what `no_sync` has left on parameters that this pass did not use."""
        for batch in batches(self._unsent()):
            self._send(batch)
        self.registry.finish_reduce()

    def hold(self) -> None:
        """Keep the full gradients for a later pass. Their shards' `grad` stands in for them."""
        for entry in self._unsent():
            if entry.shard.grad is None:
                entry.shard.grad = torch.zeros_like(entry.shard)
            self._held[entry] = (entry.shard.grad, entry.shard.grad._version)

    def follow_zero_grad(self) -> None:
        """An optimizer knows only the shards, so clearing theirs has to clear what is held."""
        for entry, (grad, version) in self._held.items():
            if entry.shard.grad is not grad or grad._version != version:
                entry.param.grad = None
        self._held = {e: mark for e, mark in self._held.items() if e.param.grad is not None}

    def forget(self) -> None:
        self._held.clear()
        for entry in self.registry.entries:
            entry.param.grad = None

    def _unsent(self) -> Entries:
        return [entry for entry in self.registry.entries if entry.param.grad is not None]

    def _send(self, batch: Entries) -> None:
        gradients = []
        for entry in batch:
            grad, entry.param.grad = entry.param.grad, None
            gradients.append(entry.shard.new_zeros(entry.shape) if grad is None else grad)
            self._held.pop(entry, None)
        self.registry.start_reduce(batch, gradients)


class InAgreedOrder(AsTheyCome):
    """Gradients go in the order of the last pass, so the ranks may use different parameters.

    A rank that has none for a parameter sends zeros. One that no rank used keeps `grad = None`.
    """

    _order: Entries

    def __init__(self, registry: Registry) -> None:
        super().__init__(registry)
        self.forget()

    def begin(self) -> None:
        self._turns = deque(batches([entry for entry in self._order if entry.shard.requires_grad]))
        self._arrivals: dict[ShardedParameter, int] = {}

    def arrived(self, entry: ShardedParameter) -> None:
        self._arrivals[entry] = len(self._arrivals) + 1
        while self._turns and all(each in self._arrivals for each in self._turns[0]):
            self._send(self._turns.popleft())

    def finish(self) -> None:
        entries, comm = self.registry.entries, self.registry.comm
        for entry in self._unsent():
            self._arrivals.setdefault(entry, len(self._arrivals) + 1)
        while self._turns:
            self._send(self._turns.popleft())
        news = np.array(
            [[self._arrivals.get(entry, 0), entry.param.grad is not None] for entry in entries],
            np.int32,
        )
        with comm.using(transport="auto"):
            comm.allreduce(news, "max", signature="which parameters have a gradient")
        places = dict(zip(entries, news[:, 0], strict=True))
        for batch in batches([e for e, late in zip(entries, news[:, 1], strict=True) if late]):
            self._send(batch)
        self.registry.finish_reduce(unused={entry for entry in entries if not places[entry]})
        if used := [entry for entry in entries if places[entry]]:
            self._order = sorted(used, key=places.__getitem__)

    def forget(self) -> None:
        super().forget()
        self._order = self.registry.entries[::-1]  # a guess: most models run as they are written
