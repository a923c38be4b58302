"""The private names of torch that a dry run uses."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.distributed import distributed_c10d
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_C10D: Any = torch._C._distributed_c10d
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def is_tracing() -> bool:
    """As when DTensor tries an operator on FakeTensors, to learn the shape of its result."""
    return torch._C._get_dispatch_mode(_FAKE) is not None


def has_own_dispatch(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def run_on_cpu(op: Any, args: Any, kwargs: Any) -> Any:
    """The operator's own kernel, past any mode."""
    return op.redispatch(_CPU, *args, **kwargs)


def needs_values(op: Any) -> bool:
    """Whether the operator's result, or its shape, depends on values."""
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def written_by(op: Any, args: Any, kwargs: Any) -> Iterator[Tensor]:
    for at, name in _written_arguments(op):
        value = args[at] if at < len(args) else kwargs.get(name)
        yield from value if isinstance(value, list | tuple) else [] if value is None else [value]


@cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    return [(at, each.name) for at, each in enumerate(op._schema.arguments) if each.is_write]


@contextmanager
def replacing(**composites: Callable[..., Tensor]) -> Iterator[None]:
    """Other ways to build these operators from simpler ones, for CPU tensors."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, composite in composites.items():
            library.impl(name, composite, "AutogradCPU")
        yield


def foreach_by_default() -> AbstractContextManager[Any]:
    """An optimizer then updates all parameters at once, which takes memory for one more copy."""
    optimizers = sys.modules[torch.optim.Optimizer.__module__]
    return patch.object(optimizers, "_get_foreach_kernels_supported_devices", lambda: ["cpu"])


@contextmanager
def without_whole_layers() -> Iterator[None]:
    """The CPU has one operator for a whole LSTM or transformer layer, which hides its FLOPs."""
    before = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        with patch.object(torch.backends.mha, "_is_fastpath_enabled", False):
            yield
    finally:
        torch._C._set_mkldnn_enabled(before)


class _World(threading.local):
    """torch.distributed's tables of groups."""

    def __init__(self) -> None:
        self.default_pg, self.group_count, self.comms = None, 0, list[Any]()
        tables = "pg_map pg_names pg_group_ranks pg_backend_config pg_to_tag pg_coalesce_state"
        vars(self).update({name: {} for name in [*tables.split(), "tags_to_pg"]})


@contextmanager
def a_world_for_each_thread() -> Iterator[None]:
    _forget_meshes()
    _C10D._set_thread_isolation_mode(True)
    try:
        with patch.object(distributed_c10d, "_world", _World()):
            yield
    finally:
        _C10D._set_thread_isolation_mode(False)
        _forget_meshes()


def _forget_meshes() -> None:
    """DTensor's caches would hand one run's mesh to the next."""
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor import _redistribute, debug

        debug._clear_sharding_prop_cache()
        _redistribute._gen_transform_infos.cache_clear()
