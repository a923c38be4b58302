"""The private names of torch that the backend for torch.distributed uses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.distributed import distributed_c10d as c10d


def in_backward_node() -> bool:
    """Whether a backward pass is computing gradients; its closing callbacks come after that."""
    return torch._C._current_autograd_node() is not None


@contextmanager
def all_groups_on(backend: str, meet: Callable[..., Any]) -> Iterator[None]:
    """torch makes every process group on `backend`, and has the ranks find each other by `meet`."""
    make = c10d._new_process_group_helper

    def make_ours(size: int, rank: int, ranks: Any, _: str, *args: Any, **options: Any) -> Any:
        options["device_id"] = None  # with one, torch would ask the group for NCCL's features
        return make(size, rank, ranks, backend, *args, **options)

    with patch.multiple(c10d, _new_process_group_helper=make_ours, rendezvous=meet):
        yield
