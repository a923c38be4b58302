"""`compile`, and the module that it returns."""

import re
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from collab.communication import Communicator, source_lines
from collab.errors import MismatchError
from collab.experimental import History, tracing
from collab.torch_private import dynamo
from collab.training import owners
from collab.training.graph import backend
from collab.training.graph.options import Options, Size, names_matching, size_of
from collab.training.graph.program import SAME_GRAPH, Context
from collab.training.zero.gradients import AsTheyCome
from collab.training.zero.module import ShardedModule


def compile(
    module: nn.Module,
    comm: Communicator,
    *,
    stage: int,
    prefetch_bytes: Size | None = None,
    keep: str | Iterable[str] = (),
    keep_bytes: Size = 0,
    free_activation_bytes: Size | None = "1 MiB",
    sync_before_allgather: bool = False,
    sync_after_allgather: bool = False,
    sync_before_reduce: bool = False,
    sync_after_reduce: bool = False,
    symmetric: bool = False,
) -> "CompiledModule":
    """ZeRO stage 2 or 3, as `ShardedDataParallel`, with the communication as graph nodes.

    At most `prefetch_bytes` are gathered ahead of their turn: by default twice the largest
    parameter, and 0 for none. The parameters that match `keep` stay gathered, and so do another
    `keep_bytes` of those that are dearest to gather. Saved activations of `free_activation_bytes`
    or more are freed at their last use; None for none. Each `sync_` switch waits at that point
    for all that is under way, to help find a race or to time a step without overlap.
    """
    module = owners.unwrapped(module, comm)
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    if stage not in (2, 3):
        raise ValueError(f"stage must be 2 or 3, not {stage!r}; stage 1 is ShardedOptimizer")
    frees = free_activation_bytes
    options = Options(
        int(stage),
        None if prefetch_bytes is None else size_of("prefetch_bytes", prefetch_bytes),
        names_matching(module, keep),
        size_of("keep_bytes", keep_bytes),
        None if frees is None else size_of("free_activation_bytes", frees),
        bool(sync_before_allgather),
        bool(sync_after_allgather),
        bool(sync_before_reduce),
        bool(sync_after_reduce),
    )
    return CompiledModule(module, comm, options, symmetric)


class CompiledModule(ShardedModule):
    """Its `parameters()` are this rank's shards. All ranks make the same calls on it."""

    def __init__(
        self, module: nn.Module, comm: Communicator, options: Options, symmetric: bool
    ) -> None:
        super().__init__(module, comm, stage=options.stage, symmetric=symmetric)
        gradients = AsTheyCome(self.registry)
        self._hooks += gradients.add_hooks()
        self._context, self._is_lent = Context(self.registry, options, gradients), False
        context = weakref.proxy(self._context)  # torch holds on to its graphs for good
        self._traced = tracing.compile_whole(
            module, lambda graph, inputs: backend.build(graph, inputs, context)
        )

    @property
    def graphs(self) -> dict[str, History]:
        """The last step's `"forward"` and `"backward"`, and the `"joint"` graph they came from."""
        return _Graphs(self._context.histories)

    def no_sync(self) -> AbstractContextManager[None]:
        """Backward passes in the block reduce nothing, at the price of keeping full gradients."""
        return self._context.gradients.no_sync()

    @contextmanager
    def profiling(self) -> Iterator[None]:
        """Inside the block, each graph is timed and planned afresh before it runs."""
        before, self._context.is_profiling = self._context.is_profiling, True
        try:
            yield
        finally:
            self._context.is_profiling = before

    @contextmanager
    def gathered(self) -> Iterator[nn.Module]:
        """The module with its full parameters, to read or to run. Changes to them are kept."""
        before, self._is_lent = self._is_lent, True
        try:
            with super().gathered() as module:
                yield module
        finally:
            self._is_lent = before

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's graph. All ranks call this, also to evaluate."""
        self._require_wrapped()
        context, registry, trains = self._context, self.registry, torch.is_grad_enabled()
        mode = "a forward pass" if trains else "a forward pass without gradients"
        try:
            self._preflight.run((mode, f"profiling={context.is_profiling}", repr(context.options)))
            registry.show_all()
            output = self._traced(*args, **kwargs)
            registry.watch()
            return output
        except BaseException as error:
            registry.abort()
            if isinstance(error, dynamo().TorchDynamoException | dynamo().FailOnRecompileLimitHit):
                raise RuntimeError(self._why_not_traced(error)) from error
            if isinstance(error, MismatchError):
                error.add_note(SAME_GRAPH)
            raise
        finally:
            if not self._is_lent:
                self._guard_parameters(trains)

    def _guard_parameters(self, trains: bool) -> None:
        self.registry.hide_unusable()
        for entry in self.registry.entries:
            if trains and entry.shard.requires_grad:
                entry.hide()  # no node would reduce the gradient of a use outside the graph

    def _why_not_traced(self, error: Exception) -> str:
        cause = getattr(error, "inner_exception", error)
        reason = re.split(r"\n\s*(?:Hint:|Developer debug|from user code)", str(cause).strip())[0]
        reason = re.sub(r"\s*\n\s*(Explanation: )?", ". ", reason.strip()).rstrip(".")
        if raised := re.search(r"raised exception (.*)", str(cause)):
            reason = f"forward raises {raised[1]}"
        if isinstance(error, dynamo().FailOnRecompileLimitHit):
            reason = "it needs ever new graphs, as when forward reads a Python counter"
        stack = getattr(error, "real_stack", None) or []
        frames = [frame for frame in stack if source_lines.is_users(frame.filename)]
        where = "".join(
            f"\n  at {source_lines.place(f.filename, f.lineno, f.name)}" for f in frames[-1:]
        )
        return (
            f"{type(self.module).__name__} cannot be traced as one graph: {reason:.600}{where}\n"
            "Nothing has run, and the parameters are intact. Change that, or shard it by hooks, "
            f"which need no graph: ShardedDataParallel(model.module, comm, stage={self.stage})"
        )


class _Graphs(dict[str, History]):
    def __missing__(self, name: str) -> History:
        raise KeyError(f"no {name!r} graph has run in this step, only: {', '.join(self) or 'none'}")
