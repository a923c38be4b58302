"""A module whose parameters are this rank's shards. Subclasses decide when to communicate."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from collab.communication import Communicator
from collab.communication.device import device_of
from collab.communication.symmetric import SymmetricWorkspace
from collab.compression.compressor import require_communicator
from collab.training import owners
from collab.training.alerts import module_of
from collab.training.backward import keep_backward_on_this_thread
from collab.training.replicas import make_equal
from collab.training.zero import checkpoint, requirements
from collab.training.zero.clearing import Clearing
from collab.training.zero.precision import Precision
from collab.training.zero.preflight import Preflight
from collab.training.zero.registry import Registry


def _of_wrapped_module(name: str) -> Any:
    """For users' code only: torch would take the layers' full parameters for this module's own."""

    def method(self: "ShardedModule", *args: Any, **kwargs: Any) -> Any:
        if module_of(sys._getframe(1)).startswith(("torch.", "collab.")):
            return getattr(nn.Module, name)(self, *args, **kwargs)
        return getattr(self.module, name)(*args, **kwargs)

    return method


class ShardedModule(nn.Module):
    """What sharding by hooks and by graph nodes have in common. All ranks call each method.

    Stage 3 frees the full parameters, and the earlier stages keep them.
    """

    module: nn.Module
    _is_wrapper = True

    def __init__(
        self,
        module: nn.Module,
        comm: Communicator,
        *,
        stage: int,
        symmetric: bool = False,
        precision: Precision | None = None,
    ) -> None:
        super().__init__()
        require_communicator(comm, "second", "reduce_scatter")
        if not isinstance(module, nn.Module) or getattr(module, "_is_wrapper", False):
            raise TypeError(f"module must be a plain torch.nn.Module, not {type(module).__name__}")
        if symmetric and stage != 3:
            raise ValueError(f"symmetric=True is for the gathers of stage 3, not of stage {stage}")
        named = list(module.named_parameters())
        self._open = False
        owners.require_no_wrapped_part(module, comm)
        owners.require_outermost(module, comm)
        owners.claim(module.parameters(), self)  # an earlier wrapper is closed
        requirements.require_shardable(named)
        requirements.watch_optimizers()
        keep_backward_on_this_thread()
        settings = (type(self).__name__, stage, bool(symmetric), *map(str, precision or ()))
        make_equal(comm, [*module.parameters(), *module.buffers()], settings)
        self._workspace = _workspace_for(module, comm) if symmetric else None

        # Not a child, or torch would count the full parameters among this module's own.
        self.__dict__["module"] = module
        self.comm, self.stage, self.training = comm, stage, module.training
        self._hooks: list[Any] = []  # handles, removed by `close`
        with comm.uninterrupted():
            module.zero_grad()
            precisions = precision.for_each(module) if precision else None
            self.registry = Registry(named, comm, stage < 3, self._workspace, precisions)
            self.registry.hide_unusable()
            self.registry.watch()
            self._preflight = Preflight(module, self.registry)
            for entry in self.registry.entries:
                self._parameters[entry.name] = entry.shard
            self._hooks += [Clearing(module, self.registry.entries), self._preflight]
            owners.claim(self.parameters(), self)
            owners.note_wrapped(module, self)
            self._open = True
            # The module is of no use without its shards, so it keeps them alive.
            module.__dict__["_sharded_by"] = lambda: self

    def full_state_dict(self) -> dict[str, Any]:
        """The unwrapped module's `state_dict()`, in host memory, with rank 0's buffers."""
        self._require_wrapped()
        return checkpoint.of_module(self.module, self.registry)

    def load_full_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> Any:
        """Take this rank's pieces of a `full_state_dict()`, or of the plain module's."""
        self._require_wrapped()
        return checkpoint.into_module(self.module, self.registry, state, strict)

    def full_optimizer_state_dict(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """What `optimizer.state_dict()` would be if it had the full parameters, not the shards."""
        return checkpoint.of_optimizer(optimizer, self.registry)

    def load_full_optimizer_state_dict(
        self, optimizer: torch.optim.Optimizer, state: Mapping[str, Any]
    ) -> None:
        """Give `optimizer` this rank's pieces of such a state, saved at any n and any stage."""
        checkpoint.into_optimizer(optimizer, self.registry, state)

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """As torch's function, in at least float32: clips by the norm that it returns."""
        if not (max_norm >= 0 and float(norm_type) > 0):
            raise ValueError(
                f"max_norm must be at least 0 and norm_type above 0, not {max_norm} and {norm_type}"
            )
        shards = [shard for shard in self.parameters() if shard.grad is not None]
        norms = [
            torch.linalg.vector_norm(grad, float(norm_type), dtype=_at_least_float32(grad))
            for shard in shards
            if (grad := shard.grad) is not None and grad.numel()
        ]
        # The norm of the pieces' norms is the norm of the whole, for every p.
        own = torch.nn.utils.get_total_norm(norms, norm_type).to(self.comm.device, torch.float64)
        everyones = self.comm.allgather(own, signature=("clip_grad_norm_", float(norm_type)))
        total = torch.linalg.vector_norm(everyones, float(norm_type))
        total = total.to(norms[0].dtype if norms else torch.float32)
        torch.nn.utils.clip_grads_with_norm_(shards, max_norm, total)
        return total

    @contextmanager
    def gathered(self) -> Iterator[nn.Module]:
        """The module with its full parameters, to read or to run. Changes to them are kept."""
        self._require_wrapped()
        registry = self.registry
        kept, was_exact = {entry: entry.keep for entry in registry.entries}, registry.is_exact
        try:
            registry.refresh("gathered()")
            registry.set_exact(True)
            registry.gather(registry.entries)
            for entry in kept:
                entry.keep = True
            registry.watch(for_code=True)
            yield self.module
            registry.settle("the end of gathered()")
        finally:
            for entry, keep in kept.items():
                entry.keep = keep
            views_too, registry.frees_views = registry.frees_views, False  # such as a state_dict()
            registry.abort()
            registry.frees_views = views_too
            registry.set_exact(was_exact)
            registry.hide_unusable()

    def close(self) -> None:
        """End the sharding, and leave `module` a plain one with its full parameters."""
        if self._open:
            self.registry.refresh("close()")
            self.registry.set_exact(True)
            self.registry.gather(self.registry.entries)
            if self._workspace:
                self._workspace.close()
            for hook in self._hooks:
                hook.remove()
            self._open = False
            owners.release([*self.module.parameters(), *self.parameters()], self)
            self.module.__dict__.pop("_sharded_by", None)

    def _require_wrapped(self) -> None:
        if not self._open:
            raise RuntimeError(
                "this wrapper has been closed, or its module wrapped again: use the newer "
                "object, and make an optimizer from its parameters()"
            )

    # The rest makes torch's own methods reach the wrapped module.

    modules, named_modules = _of_wrapped_module("modules"), _of_wrapped_module("named_modules")
    children, named_children = _of_wrapped_module("children"), _of_wrapped_module("named_children")

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        with self.gathered() as module:
            module.apply(fn)
        return self

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        return super().train(mode)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        return self.module.named_buffers(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:  # type: ignore[override]
        return self.load_full_state_dict(state_dict, strict)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: value for key, value in self.full_state_dict().items()})

    def _load_from_state_dict(
        self, state: Any, prefix: str, _: Any, __: bool, missing: Any, unexpected: Any, ___: Any
    ) -> None:
        own = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
        keys = self.load_full_state_dict(own, strict=False)
        missing += [prefix + key for key in keys.missing_keys]
        unexpected += [prefix + key for key in keys.unexpected_keys]

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        for shard in self.parameters():
            converted = fn(shard.new_empty(0))
            if (converted.dtype, converted.device) != (shard.dtype, shard.device):
                raise RuntimeError("move or convert the module before it is sharded, not after")
        return self

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("a sharded module cannot be copied or pickled: use its full_state_dict()")

    def extra_repr(self) -> str:
        return f"stage={self.stage}, rank {self.comm.rank} of {self.comm.size}\n{self.module!r}"


def _workspace_for(module: nn.Module, comm: Communicator) -> SymmetricWorkspace:
    """As large as the largest shard."""
    params = list(module.parameters())
    largest = max(-(-param.numel() // comm.size) * param.element_size() for param in params)
    return SymmetricWorkspace(comm, max(largest, 2**16), device=device_of(params[0]).name)


def _at_least_float32(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
