"""The forward and backward pass of a sharded module, driven by the hooks of torch."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from collab.errors import MismatchError
from collab.torch_private import after_backward, tree_leaves
from collab.training.backward import in_backward
from collab.training.zero.gathering import Gatherer
from collab.training.zero.gradients import AsTheyCome, InAgreedOrder, call_weakly, weak_hook
from collab.training.zero.preflight import Preflight

_SAME_PATH = (
    "At stage 3 a parameter is gathered by all ranks together, so they must all run the same "
    "layers in the same order, forward and backward. Stage 2 lets them differ."
)


class Hooks:
    """Runs `module`: at stage 2 if its parameters are resident."""

    def __init__(self, module: nn.Module, preflight: Preflight, prefetch: int = 1) -> None:
        registry = preflight.registry
        self.module, self.registry, self._preflight = module, registry, preflight
        stage = 2 if registry.resident else 3
        self.gradients = (InAgreedOrder if stage == 2 else AsTheyCome)(self.registry)
        self._gatherer = Gatherer(self.registry, prefetch) if stage == 3 else None
        self._agreed = ("a forward pass", f"stage {stage}", f"prefetch {prefetch}")
        self._unfinished = False  # a pass has begun and not ended: between passes, a fault
        self._in_forward = False
        self._ending: Callable[[], Any] = lambda: None

        self._handles = list(self.gradients.add_hooks())
        for index, entry in enumerate(self.registry.entries):
            self._handles += weak_hook(
                entry.param, "register_post_accumulate_grad_hook", self, "_gradient_is_ready", index
            )
        if self._gatherer:
            self._gatherer.backward_is_running = self._begin_backward
            self._handles += self._gatherer.add_hooks(module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if in_backward():  # a checkpoint is computing it again
            self._begin_backward()
            with self._gatherer.saving() if self._gatherer else nullcontext():
                return self.module(*args, **kwargs)
        with self._recovering(), self._forward_running():
            if self._preflight.run(self._agreed, self._unfinished):
                self._forget()
            self._unfinished = True
            self.gradients.follow_zero_grad()
            if self._gatherer:
                with self._gatherer.forward(("forward", self.module.training)):
                    output = self.module(*args, **kwargs)
            else:
                self.registry.gather(self.registry.entries)
                self.registry.watch(for_code=True)
                output = self.module(*args, **kwargs)
            self.registry.settle("the end of a forward pass")
            self._unfinished = False
        hook = partial(call_weakly, weakref.ref(self), "_begin_backward")
        for tensor in _tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(hook)
        return output

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()

    @contextmanager
    def _forward_running(self) -> Iterator[None]:
        self._in_forward = True
        try:
            yield
        finally:
            self._in_forward = False

    def _begin_backward(self) -> None:
        # A module may take a gradient as part of its forward pass, as a model of forces does.
        if self._in_forward or self._ending() is not None:
            return
        if self._unfinished:
            raise RuntimeError("the last pass failed, so this one must begin with a new forward")

        def end() -> None:
            self._end_backward()

        # Autograd holds the only reference, and drops it if the pass fails.
        self._ending, self._unfinished = weakref.ref(end), True
        after_backward(end)
        self.gradients.follow_zero_grad()
        self.gradients.begin()
        if self._gatherer:
            self._gatherer.begin("backward")
        else:
            self.registry.show_all()

    def _gradient_is_ready(self, index: int) -> None:
        if self._in_forward:
            raise RuntimeError(
                "backward() was called inside a sharded module's forward: call it outside, or "
                "use torch.autograd.grad"
            )
        entry = self.registry.entries[index]
        self._begin_backward()
        if self._gatherer:
            self._gatherer.release(entry)
        if self.gradients.syncing:
            self.gradients.arrived(entry)

    def _end_backward(self) -> None:
        with self._recovering():
            if self._gatherer:
                self._gatherer.end_backward()
            with self.registry.comm.uninterrupted():
                if self.gradients.syncing:
                    self.gradients.finish()
                else:
                    self.gradients.hold()
                self.registry.hide_unusable()
                self._ending, self._unfinished = lambda: None, False

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        """Leave nothing under way. `_unfinished` stays, to tell the others at the next forward."""
        try:
            yield
        except BaseException as error:
            self._unfinished = True
            self._forget()
            if isinstance(error, MismatchError) and self._gatherer:
                error.add_note(_SAME_PATH)
            raise

    def _forget(self) -> None:
        self.registry.abort()
        self.registry.hide_unusable()
        self.gradients.forget()
        self._ending = lambda: None
        if self._gatherer:
            self._gatherer.forget()


def _tensors_in(output: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor):
            yield leaf
        elif is_dataclass(leaf):
            yield from _tensors_in([getattr(leaf, field.name, None) for field in fields(leaf)])
