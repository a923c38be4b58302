"""Stage 3: each parameter is gathered just before its use, and released just after."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from collab.torch_private import saved_tensor_hooks, version
from collab.training.backward import in_backward
from collab.training.zero.parameter import AbsentParameter, ShardedParameter
from collab.training.zero.registry import Entries, Registry, batches


class Gatherer:
    """Forward, a module's hooks ask for its parameters. Backward, autograd asks for what it saved.

    Each pass notes the order of its requests, and the next one of its kind prefetches by that.
    """

    def __init__(self, registry: Registry, prefetch: int) -> None:
        self.registry, self.prefetch = registry, prefetch
        self.backward_is_running: Callable[[], None] = lambda: None
        self._orders: dict[Hashable, list[Entries]] = {}
        self._requests: list[Entries] = []
        self._expected: list[Entries] = []
        self._kind: Hashable = None
        self._scopes: list[list[ShardedParameter]] = []  # what each running module has gathered
        self._in_use: dict[ShardedParameter, None] = {}
        self._by_storage: dict[int, ShardedParameter] = {}
        registry.frees_views = False  # a module may return a view of its parameter, or keep one
        AbsentParameter.rescuers.add(self)

    def add_hooks(self, root: nn.Module) -> Iterator[Any]:
        """Put hooks on every submodule, and yield their handles."""

        def before(module: nn.Module, _: Any) -> None:
            if self._scopes or in_backward():
                found = map(self.registry.find, module.parameters(recurse=False))
                if self._scopes:
                    self._scopes.append([])
                self._borrow([entry for entry in found if entry])

        def after(*_: Any) -> None:
            if len(self._scopes) > 1:
                self._leave_scope()

        for module in root.modules():
            yield module.register_forward_pre_hook(before, prepend=True)
            yield module.register_forward_hook(after, always_call=True)

    def rescue(self, param: Tensor) -> None:
        """For a parameter used outside its own module's forward, as an attention layer does."""
        if (self._scopes or in_backward()) and (entry := self.registry.find(param)):
            self._borrow([entry])

    @contextmanager
    def forward(self, kind: Hashable) -> Iterator[None]:
        self.begin(kind)
        self._scopes = [[]]
        try:
            with self.saving():
                yield
            self._leave_scope()
            self._orders[kind] = self._requests
        finally:
            self._scopes = []
        for entry in self.registry.entries:
            if entry not in self._in_use:
                self.release(entry)  # prefetched in vain

    def begin(self, kind: Hashable) -> None:
        self._kind, self._requests, self._expected = kind, [], self._orders.get(kind, [])

    def end_backward(self) -> None:
        self._orders[self._kind] = self._requests
        for entry in self.registry.entries:
            self.release(entry)

    def release(self, entry: ShardedParameter) -> None:
        self._in_use.pop(entry, None)
        self._by_storage.pop(id(entry.storage), None)
        self.registry.release(entry)
        if not entry.gathered:
            entry.hide()

    def forget(self) -> None:
        """After a fault, when the ranks' notes may differ."""
        self._orders.clear()
        self._in_use.clear()
        self._by_storage.clear()

    def _borrow(self, entries: Entries) -> None:
        """Gather until the innermost module returns; in a recomputation, until the gradient."""
        if not self._scopes and entries:
            self.backward_is_running()
        new = self._request(entries)
        for entry in entries:
            entry.watch()
        if self._scopes:
            self._scopes[-1] += new

    def _leave_scope(self) -> None:
        entries = self._scopes.pop()
        # Someone else's hooks may have saved the parameter itself, and will hand it to backward.
        hooks = saved_tensor_hooks()
        if not hooks or getattr(hooks[0], "__module__", "") in (__name__, "torch.utils.checkpoint"):
            for entry in entries:
                self.release(entry)

    def _request(self, entries: Entries) -> Entries:
        registry = self.registry
        new = [entry for entry in entries if entry not in self._in_use or not entry.gathered]
        if new:
            turn = len(self._requests)
            self._requests.append(new)
            if self._expected[turn : turn + 1] != [new]:
                self._expected = []  # this pass has gone another way
            for request in [new, *self._expected[turn + 1 : turn + 1 + self.prefetch]]:
                for batch in batches(request):
                    registry.start_gather(batch)
        for entry in entries:
            registry.wait(entry)
            self._in_use[entry] = None
            self._by_storage[id(entry.storage)] = entry
        return new

    def saving(self) -> Any:
        """In this block, autograd saves a note of each parameter in place of its values."""
        outer = saved_tensor_hooks()

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            if entry := self._viewed_by(tensor):
                place = (tensor.shape, tensor.stride(), tensor.storage_offset())
                versions = version(entry.shard), version(entry.param)
                return lambda: self._view_again(entry, versions, place)
            if outer:
                packed = outer[0](tensor)
                return lambda: outer[1](packed)
            saved, saved_version = tensor.detach(), version(tensor)
            return lambda: _unchanged(saved, saved_version, "a tensor")

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda fetch: fetch())

    def _viewed_by(self, tensor: Tensor) -> ShardedParameter | None:
        if isinstance(tensor, AbsentParameter):
            self.rescue(tensor)  # saved by a custom Function that has not looked at it
        if type(tensor) is not Tensor and not isinstance(tensor, nn.Parameter):
            return None
        if tensor.layout != torch.strided or tensor.is_conj():
            return None
        storage = tensor.untyped_storage()
        entry = self._by_storage.get(id(storage))
        alike = entry and entry.storage is storage and entry.rows.dtype == tensor.dtype
        return entry if alike else None

    def _view_again(self, entry: ShardedParameter, versions: tuple[int, int], place: Any) -> Tensor:
        for tensor, saved in zip((entry.shard, entry.param), versions, strict=True):
            _unchanged(tensor, saved, f"parameter {entry.name}")
        if in_backward():
            self.backward_is_running()
        new = self._request([entry])
        if self._scopes:
            entry.watch()  # which brings back what this forward pass has written
        elif not entry.is_watched:
            entry.hide()  # autograd only reads, and any other use is to pass through `rescue`
        view = entry.rows.as_strided(*place)
        if new and (self._scopes or not entry.shard.requires_grad):
            self.release(entry)  # no gradient will come to say so; the view lasts for this use
        return view


def _unchanged(tensor: Tensor, saved_version: int, what: str) -> Tensor:
    """Autograd leaves this check to whoever takes over the saving."""
    if version(tensor) != saved_version:
        raise RuntimeError(
            f"{what} that the gradient needs has been modified by an inplace operation between "
            "forward and backward"
        )
    return tensor
