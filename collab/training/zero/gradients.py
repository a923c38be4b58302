"""When each full gradient is reduce-scattered, and so freed."""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from collab.torch_private import version
from collab.training.zero.parameter import ShardedParameter
from collab.training.zero.registry import BATCH_BYTES, Entries, Registry, batches


class AsTheyCome:
    """Each gradient goes as soon as it exists, so all ranks must make them in the same order."""

    def __init__(self, registry: Registry) -> None:
        self.registry, self.syncing = registry, True
        self._small: list[ShardedParameter] = []
        self._held: dict[ShardedParameter, tuple[Tensor, int]] = {}

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.syncing = self.syncing, False
        try:
            yield
        finally:
            self.syncing = before

    def add_hooks(self) -> Iterator[Any]:
        """To tell a term of the loss that adds to a shard's gradient from a `zero_grad`."""
        for index, entry in enumerate(self.registry.entries):
            for register, method in (
                ("register_hook", "_before_penalty"),
                ("register_post_accumulate_grad_hook", "_after_penalty"),
            ):
                yield from weak_hook(entry.shard, register, self, method, index)

    def begin(self) -> None:
        self._small = []

    def arrived(self, entry: ShardedParameter) -> None:
        if entry.nbytes >= BATCH_BYTES:
            self._send([entry])
        elif entry not in self._small:
            self._small.append(entry)
            if sum(each.nbytes for each in self._small) >= BATCH_BYTES:
                self.send_small()

    def send_small(self) -> None:
        """Those that are waiting for others to travel with."""
        small, self._small = self._small, []
        self._send(small)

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
            self._held[entry] = (entry.shard.grad, version(entry.shard.grad))

    def follow_zero_grad(self) -> None:
        """An optimizer knows only the shards, so clearing theirs has to clear what is held."""
        for entry in list(self._held):
            self._follow_zero_grad_of(entry)

    def _follow_zero_grad_of(self, entry: ShardedParameter) -> None:
        if held := self._held.get(entry):
            if entry.shard.grad is not held[0] or version(held[0]) != held[1]:
                entry.param.grad = None
            if entry.param.grad is None:
                del self._held[entry]

    def _before_penalty(self, index: int) -> None:
        self._follow_zero_grad_of(self.registry.entries[index])

    def _after_penalty(self, index: int) -> None:
        entry = self.registry.entries[index]
        if entry in self._held and (grad := entry.shard.grad) is not None:
            self._held[entry] = (grad, version(grad))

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
            gradients.append(entry.rows.new_zeros(entry.shape) if grad is None else grad)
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
        comm._control.allreduce(news, "max", signature="which parameters have a gradient")
        places = dict(zip(entries, news[:, 0], strict=True))
        for batch in batches([e for e, late in zip(entries, news[:, 1], strict=True) if late]):
            self._send(batch)
        self.registry.finish_reduce(unused={entry for entry in entries if not places[entry]})
        if used := [entry for entry in entries if places[entry]]:
            self._order = sorted(used, key=places.__getitem__)

    def forget(self) -> None:
        super().forget()
        self._order = self.registry.entries[::-1]  # a guess: most models run as they are written


def weak_hook(tensor: Tensor, register: str, owner: Any, method: str, *args: Any) -> Iterator[Any]:
    """Have a hook call `owner.method(*args)`, and yield its handle, if `tensor` can have one."""
    if tensor.is_floating_point():
        trainable, tensor.requires_grad = tensor.requires_grad, True  # a frozen one may be thawed
        handle = getattr(tensor, register)(partial(call_weakly, weakref.ref(owner), method, *args))
        tensor.requires_grad = trainable
        yield handle


def call_weakly(owner: "weakref.ref[Any]", method: str, *args: Any) -> None:
    """torch's collector does not follow a tensor's hooks, so they must not hold their owner.

    The last argument is the tensor, which is not needed.
    """
    if (found := owner()) is not None:
        getattr(found, method)(*args[:-1])
