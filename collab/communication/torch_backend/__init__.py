"""collab as a backend of torch.distributed: stock DDP, FSDP and the rest then run on `comm`.

`group.py` turns each of torch's calls into one of `comm`, and `work.py` gives torch its futures.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist

from collab.communication.communicator import Communicator
from collab.communication.torch_backend.group import NAME, ProcessGroup
from collab.torch_private.distributed import all_groups_on

_taken_over = ExitStack()


@contextmanager
def backend_on(world: Callable[[], Communicator], store: dist.Store) -> Iterator[None]:
    """In the block torch makes its process groups of `world()`, whichever backend is asked for."""
    generations = itertools.count()

    def meet(url: str, rank: int = -1, size: int = -1, **_: Any) -> Iterator[Any]:
        comm = world()
        if rank not in (-1, comm.rank) or size not in (-1, comm.size):
            raise ValueError(
                f"init_process_group was told that this is rank {rank} of {size}, "
                f"but it is rank {comm.rank} of {comm.size}"
            )
        yield dist.PrefixStore(str(next(generations)), store), comm.rank, comm.size

    def make(options: Any, _: Any) -> ProcessGroup:
        if ranks := options.global_ranks_in_group:
            return ProcessGroup(world()._among(ranks))
        next(meet("", options.group_rank, options.group_size))  # given a store, torch did not ask
        return _DefaultGroup(world())

    dist.Backend.register_backend(NAME, make, extended_api=True, devices=["cpu", "cuda"])
    with all_groups_on(NAME, meet):
        yield


def take_over(world: Communicator, store: dist.Store) -> None:
    """The same, until the default group is destroyed."""
    _taken_over.enter_context(backend_on(lambda: world, store))


class _DefaultGroup(ProcessGroup):
    def shutdown(self) -> None:
        _taken_over.close()
