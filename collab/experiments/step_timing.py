"""The ranks' side of `step_time`: where the time of one training step goes."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from time import perf_counter
from typing import Any

import numpy as np

from collab.communication.log import OPERATIONS, SPAN
from collab.costs import Link
from collab.experiments.training_runs import prepared

_MEETING = "step_time"
_WARMUP = 2
_UNTIMED_STEPS = _WARMUP + 2  # the first compressed ones allocate


def measure(comm: Any, label: str, links: list[Link | None], steps: int) -> list[dict[str, Any]]:
    """One row for each link, the same on every rank."""
    from collab.experiments.trainer import Run

    task, rows = prepared["task"], []
    with task.isolated(), _logging(comm.log):
        run = Run(task, label, prepared["specs"][label], seed=0, warmup=_WARMUP)
        for _ in range(_UNTIMED_STEPS):
            run.backward()
            run.update()
        for link in links:
            with comm.link(link, warn=False) as pacer:
                samples = np.array([_one_step(task, run) for _ in range(steps)])
            comm.allreduce(samples, "mean")
            # Steps that send unlike amounts, as local steps do, have no typical one.
            alike = np.ptp(samples[:, -1]) == 0
            compute, codec, wire, sent = (np.median if alike else np.mean)(samples, axis=0)
            rows.append(
                {
                    "seconds": compute + codec + wire,
                    "compute_seconds": compute,
                    "codec_seconds": codec,
                    "wire_seconds": wire,
                    "wire_bytes": sent,
                    "link_kept_up": bool(comm.allreduce(pacer is None or pacer.kept_up, "min")),
                }
            )
    return rows


def _one_step(task: Any, run: Any) -> tuple[float, float, float, int]:
    comm, communicator = task.comm, run.method.communicator

    def together() -> float:
        task.synchronize()
        with comm.link(None), comm.log.span(_MEETING):
            comm.barrier()
        return perf_counter()

    began = together()
    run.backward()
    together()  # so that waiting for a slower rank's gradient counts as compute
    sent, coding = comm.bytes_sent, getattr(communicator, "codec_seconds", 0.0)
    exchange_began = perf_counter()
    run.average()
    task.synchronize()
    exchange = perf_counter() - exchange_began
    run.descend()
    sent = comm.bytes_sent - sent
    total = together() - began

    # The last two events are the closing barrier and its span.
    since_barrier = takewhile(lambda event: event.label != _MEETING, comm.log.events[-3::-1])
    calls = [event for event in since_barrier if event.op != SPAN]
    waited = sum(np.nan_to_num(call.waited) for call in calls)
    wire = sum(call.seconds for call in calls) - waited
    codec = getattr(communicator, "codec_seconds", 0.0) - coding
    if not hasattr(communicator, "codec_seconds") and run.method.reducer is not None:
        codec = max(exchange - wire, 0.0)  # a user's reducer keeps no clock
    elif codec:
        codec += waited  # for ranks that were still coding, or waiting for a core to code on
    return max(total - codec - wire, 0.0), codec, wire, sent


@contextmanager
def _logging(log: Any) -> Iterator[None]:
    """The log tells moving data from waiting. Afterwards it records what it did before."""
    before, was_empty = log.ops, not log.events
    if before != OPERATIONS:
        log.start()
    try:
        yield
    finally:
        log.stop(log.ops - before)
        if was_empty and not before:
            log.clear()
