"""The ranks' half of `buckets`: a backward pass alone, its communication alone, and both."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from collab.communication import Communicator
from collab.costs import Link
from collab.experiments.on_ranks import loaded
from collab.experiments.on_ranks.together import kept_up, timed


def default_sizes(comm: Communicator) -> list[int]:
    """Powers of two, from a single bucket down to a typical tensor, that change the count."""
    from collab.experiments.on_ranks.trainer import trained
    from collab.training.data_parallel.buckets import assign

    params = trained(loaded.task.start(seed=0))
    total, order = sum(param.nbytes for param in params), range(len(params))[::-1]
    size, counts = 1 << total.bit_length(), dict[int, int]()
    while True:
        count = len(assign(params, order, (), size))
        if count > max(counts.values(), default=0):
            counts[size] = count
        elif count == 1:  # the smallest that holds everything
            counts = {size: 1}
        size //= 2
        if 2 * sum(param.nbytes for param in params if param.nbytes > size) >= total:
            return sorted(counts)


def one_round(
    comm: Communicator, label: str, sizes: list[int], link: Link | None
) -> tuple[list[dict[str, Any]], bool]:
    """One step at each size, so that a change in the machine's speed falls on all sizes alike.

    Returns a row for each size, and whether the ranks ended with the same gradients.
    """
    from collab.training import DataParallel, NaiveDataParallel

    task, batches, rows = loaded.task, loaded.task.data.batches(seed=0), []

    def loss(model: Any) -> Any:
        model.zero_grad()
        return task.score(model, next(batches)).loss

    with task.isolated():
        naive = NaiveDataParallel(task.new_model(0), comm)
        loss(naive).backward()
        with comm.link(link, warn=False):
            naive_seconds = timed(comm, loss(naive).backward)
        model = DataParallel(naive.module, comm, reducer=task.specs[label])
        for size in sizes:
            model.bucket_bytes = size
            loss(model).backward()  # finds the order of the buckets
            sent = comm.bytes_sent
            _send_only(model)  # and this allocates for it
            sent = comm.bytes_sent - sent
            with comm.link(link, warn=False) as pacer:
                backward, communication, both = three_ways(model, partial(loss, model))
            rows.append(
                {
                    "bucket_bytes": size,
                    "buckets": len(model.buckets),
                    "seconds": both,
                    "backward_seconds": backward,
                    "communication_seconds": communication,
                    "naive_seconds": naive_seconds,
                    "wire_bytes": sent,
                    "link_kept_up": kept_up(comm, pacer),
                }
            )
    norm = sum(float(param.grad.norm()) for param in model.parameters() if param.grad is not None)
    norms = comm.allgather(np.array(norm))
    return rows, np.allclose(norms, norms[0], rtol=1e-4, atol=0, equal_nan=True)


def three_ways(model: Any, loss: Callable[[], Any]) -> tuple[float, float, float]:
    """The seconds of a backward pass alone, of its buckets alone, and of the two overlapped."""
    with model.no_sync():
        backward = timed(model.comm, loss().backward)
    communication = timed(model.comm, partial(_send_only, model))
    return backward, communication, timed(model.comm, loss().backward)


def _send_only(model: Any) -> None:
    """Reduce the gradients that are there, by a backward pass that reaches no parameter."""
    model._averager.anchor.backward()
