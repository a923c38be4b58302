"""The ranks' half of `step_time`: where the time of one training step goes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from time import perf_counter
from typing import Any

import numpy as np

from collab.communication import Communicator
from collab.communication.log import OPERATIONS, SPAN
from collab.compression.registry import kind_of
from collab.costs import Link
from collab.experiments.methods import named_optimizer
from collab.experiments.on_ranks import loaded
from collab.experiments.on_ranks.rates import rate_of, set_rate
from collab.experiments.on_ranks.together import kept_up, meet

_MEETING = "step_time"
_WARMUP = 2
_UNTIMED_STEPS = _WARMUP + 2  # the first compressed ones allocate
_FEWEST_STEPS, _MOST_STEPS = 48, 1536  # in the search for a method's period


def measure(
    comm: Communicator, label: str, links: list[Link | None], steps: int, local_steps: int
) -> tuple[list[dict[str, Any]], str]:
    """One row for each link, the same on every rank; and any doubt about them, as a sentence."""
    from collab.training.optimizers.base import CompressedOptimizer

    with loaded.task.isolated(), comm.link(None):
        run = loaded.task.new_run(label, seed=0, warmup=_WARMUP, local_steps=local_steps)
        if isinstance(optimizer := run.optimizer, CompressedOptimizer):
            # After so short a warm-up it could blow up, and the rate changes no time and no byte.
            set_rate(optimizer, (rate_of(optimizer.param_groups[0]) or 0) / 1000)
        for _ in range(_UNTIMED_STEPS):
            run.step()
        period = _period(comm, loaded.task.specs[label], run)
        timed = math.ceil(steps / (period or 1)) * (period or 1)
        with _logging(comm.log):
            rows = [_row(comm, run, link, timed) | {"period": period or math.nan} for link in links]
        if period is None:
            doubt = f"{label} did not settle into a cycle within {_MOST_STEPS:,} steps, so its "
            return rows, f"{doubt}figures may miss a rarer exchange. {run.drift()}".strip()
        return rows, run.drift() if period == 1 else ""


def _period(comm: Communicator, spec: Any, run: Any) -> int | None:
    """After how many steps the bytes that a method sends repeat; None if they never do."""
    from collab.training import DiLoCo

    if isinstance(run.optimizer, DiLoCo):
        for _ in range(run.optimizer.every):  # the first meeting allocates
            run.step()
        return int(run.optimizer.every)
    named = named_optimizer(spec)
    if kind_of(spec) in ("name", "compressor") and not (named and named.periodic):
        return 1
    sent: list[int] = []
    while len(sent) < _MOST_STEPS:
        sent += [run.step() for _ in range(len(sent) or _FEWEST_STEPS)]
        settled = comm.allreduce(np.array(sent[len(sent) // 3 :]))  # a warm-up is no part of it
        period = _shortest_repeat(settled) or _shortest_repeat(settled > settled.max() / 2)
        # Equal steps that leave the replicas apart may be on their way to a rare exchange.
        if period and (period > 1 or not run.replicas_differ()):
            return period
    return None


def _shortest_repeat(values: np.ndarray) -> int | None:
    shifts = range(1, len(values) // 2 + 1)
    return next((k for k in shifts if np.array_equal(values[k:], values[:-k])), None)


def _row(comm: Communicator, run: Any, link: Link | None, steps: int) -> dict[str, Any]:
    with comm.link(link, warn=False) as pacer:
        samples = np.array([_one_step(comm, run) for _ in range(steps)])
    comm.allreduce(samples, "mean")
    # Steps that send unlike amounts, as local steps do, have no typical one.
    alike = np.ptp(samples[:, -1]) == 0
    compute, codec, wire, sent = (np.median if alike else np.mean)(samples, axis=0)
    return {
        "seconds": compute + codec + wire,
        "compute_seconds": compute,
        "codec_seconds": codec,
        "wire_seconds": wire,
        "wire_bytes": sent,
        "link_kept_up": kept_up(comm, pacer),
    }


def _one_step(comm: Communicator, run: Any) -> tuple[float, float, float, int]:
    """The seconds of compute, codec and wire, and the bytes sent."""

    def together() -> float:
        with comm.log.span(_MEETING):
            return meet(comm)

    began = together()
    run.backward()
    together()  # so that waiting for a slower rank's gradient counts as compute
    sent, coding = comm.bytes_sent, getattr(run.sender, "codec_seconds", 0.0)
    exchange_began = perf_counter()
    run.average()
    comm._shared.device.synchronize()
    exchange = perf_counter() - exchange_began
    run.update()
    sent = comm.bytes_sent - sent
    total = together() - began

    # The last two events are the closing barrier and its span.
    since_barrier = takewhile(lambda event: event.label != _MEETING, comm.log.events[-3::-1])
    calls = [event for event in since_barrier if event.op != SPAN]
    waited = sum(np.nan_to_num(call.waited) for call in calls)
    wire = sum(call.seconds for call in calls) - waited
    codec = getattr(run.sender, "codec_seconds", 0.0) - coding
    if not hasattr(run.sender, "codec_seconds") and run.reducer is not None:
        codec = max(exchange - wire, 0.0)  # a user's reducer keeps no clock
    elif codec:
        codec += waited  # for ranks that were still coding, or waiting for a core to code on
    return max(total - codec - wire, 0.0), codec, wire, sent


@contextmanager
def _logging(log: Any) -> Iterator[None]:
    """Log every call, to tell moving data from waiting, and then restore the user's settings."""
    before, was_empty = log.ops, not log.events
    if before != OPERATIONS:
        log.start()
    try:
        yield
    finally:
        log.stop(log.ops - before)
        if was_empty and not before:
            log.clear()
