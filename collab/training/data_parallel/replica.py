"""What both wrappers share: an equal start, a hook on every parameter, and `no_sync`."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from collab.communication import Communicator
from collab.compression.compressor import require_communicator
from collab.torch_private import tree_flatten, tree_unflatten
from collab.training import owners
from collab.training.backward import keep_backward_on_this_thread
from collab.training.drift import ReplicaDrift
from collab.training.replicas import make_equal

#: In place of a parameter's number: the backward pass has reached the model's output.
OUTPUT = -1

# Averaging lasts as long as the module, whether or not somebody keeps the wrapper. If it ended
# with the wrapper, the garbage collector would end it on each rank at another time.
_averagers: "weakref.WeakKeyDictionary[nn.Module, Averager]" = weakref.WeakKeyDictionary()


class Averager(ABC):
    """Hears of each gradient as it appears. Holds the parameters, but not their module."""

    def __init__(
        self, module: nn.Module, comm: Communicator, name: str, settings: Hashable = None
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"the first argument is a torch module, not {module!r:.60}")
        require_communicator(comm, "second")
        owners.require_outermost(module, comm)
        parts = owners.parts_apart(module, comm)
        theirs = {id(t) for part in parts.values() for t in (*part.parameters(), *part.buffers())}
        named = {k: p for k, p in _parameters_with_gradients(module).items() if id(p) not in theirs}
        self.comm, self.names, self.params = comm, list(named), list(named.values())
        self.syncing, self.closed = True, False
        device = self.params[0].device if self.params else "cpu"
        self.anchor = torch.zeros((), device=device, requires_grad=True)
        self.lock = threading.RLock()  # backward may be called from another thread
        self._hooks: list[Any] = []
        owners.claim(self.params, self, name)
        self._drift = ReplicaDrift(comm, self.params, by_value=bool(parts))
        keep_backward_on_this_thread()
        frozen = sum(not param.requires_grad for param in self.params)
        try:
            tensors = [t for t in (*module.parameters(), *module.buffers()) if id(t) not in theirs]
            apart = [f"without {part}" for part in list(parts)[:1]]
            make_equal(comm, tensors, (name, f"{frozen} frozen", settings, *apart))
        except BaseException:
            self.close()
            raise
        self._usual_mark: int | None = self._mark_of_updates()
        self._drift.restart()

    def attach(self, module: nn.Module) -> None:
        # Weak, since the garbage collector cannot see a cycle that goes through a tensor's hook.
        hook = partial(_tell, weakref.ref(self))
        for number, param in [(OUTPUT, self.anchor), *enumerate(self.params)]:
            trainable = param.requires_grad
            param.requires_grad_(True)  # a frozen one may be thawed later
            self._hooks.append(param.register_post_accumulate_grad_hook(partial(hook, number)))
            param.requires_grad_(trainable)
        _averagers[module] = self
        owners.note_wrapped(module, self)

    def close(self) -> None:
        self.closed = True
        while self._hooks:
            self._hooks.pop().remove()
        owners.release(self.params, self)
        self._drift.close()

    def news_of_updates(self) -> list[int]:
        """Nothing if this rank was updated as before the last pass, and else a mark of how.

        It travels among the numbers of parameters, so it is larger than any of those.
        """
        mark = self._mark_of_updates()
        return [] if mark == self._usual_mark else [mark]

    def mend_drift(self, news: Sequence[Sequence[int]]) -> None:
        """Given what each rank has sent, with its `news_of_updates`."""
        first = len(self.params)
        marks = {next((n for n in row if n >= first), self._usual_mark) for row in news}
        self._usual_mark = marks.pop() if len(marks) == 1 else None
        if self._usual_mark is None:
            self._drift.mend()
        else:
            self._drift.restart()

    def _mark_of_updates(self) -> int:
        return len(self.params) + self._drift.mark() % 2**30

    @abstractmethod
    def on_gradient(self, number: int) -> None:
        """Called inside backward(), with a parameter's number or `OUTPUT`."""


def _tell(reference: "weakref.ref[Averager]", number: int, _: Tensor) -> None:
    if (averager := reference()) is not None and averager.syncing:
        with averager.lock:
            averager.on_gradient(number)


def _parameters_with_gradients(module: nn.Module) -> dict[str, Tensor]:
    """Each tied parameter comes once."""
    found: dict[str, Tensor] = {}
    for name, param in module.named_parameters():
        if nn.parameter.is_lazy(param) or param.is_meta:
            raise ValueError(f"{name} has no values yet: run or load the module before wrapping it")
        if param.layout != torch.strided:
            raise ValueError(f"{name} is a sparse tensor, and only dense ones can be sent")
        if param.is_complex():
            raise TypeError(f"{name} is complex, which cannot be sent: store it with view_as_real")
        if param.is_floating_point() and param.numel():
            found[name] = param
    return found


class Replica(nn.Module):
    """A module whose gradients are averaged over the ranks."""

    _is_wrapper = True

    def __init__(self, module: nn.Module, averager: Averager) -> None:
        super().__init__()
        self.module, self.comm, self._averager = module, averager.comm, averager
        averager.attach(module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        averager = self._averager
        if averager.closed:
            raise RuntimeError(
                f"this {type(self).__name__} no longer averages gradients: it was closed, or its "
                "parameters were wrapped again. Use the newer wrapper, or .module"
            )
        output = self.module(*args, **kwargs)
        if torch.is_grad_enabled() and any(param.requires_grad for param in averager.params):
            return _anchored(output, averager.anchor)
        return output

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A backward() inside the block only accumulates. The next one outside averages the sum."""
        before, self._averager.syncing = self._averager.syncing, False
        try:
            yield
        finally:
            self._averager.syncing = before

    def close(self) -> None:
        """Stop averaging, which leaves `module` an ordinary one again."""
        self._averager.close()

    def __getstate__(self) -> NoReturn:
        raise TypeError(f"{type(self).__name__} belongs to its rank: copy or save its .module")


class _Anchor(torch.autograd.Function):
    """Makes an output depend on a spare leaf, whose hook tells that backward() has begun.

    So a rank takes part even if it used no parameter, and `torch.autograd.grad` sends nothing.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, anchor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.anchor = anchor.detach()
        return output.detach()  # not a view, so that the caller may still change it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, torch.zeros_like(ctx.anchor)


def _anchored(output: Any, anchor: Tensor) -> Any:
    leaves, structure = tree_flatten(output)
    floats = [at for at, x in enumerate(leaves) if torch.is_tensor(x) and x.is_floating_point()]
    for at in [at for at in floats if leaves[at].requires_grad] or floats:
        leaves[at] = _Anchor.apply(leaves[at], anchor)
    return tree_unflatten(leaves, structure)
