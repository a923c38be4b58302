"""The ranks' half of `bandwidth`. All call `measure` for each point, and get the same row."""

import math
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from collab.algorithms.cases import Case
from collab.algorithms.counting import Watched, own_log, tally
from collab.algorithms.limits import time_limit
from collab.communication import Communicator, device, from_torch, init_torch
from collab.compression.compressor import to_host
from collab.costs import Link, cost, format_bytes
from collab.costs.formulas import Cost
from collab.experiments.on_ranks import calls
from collab.experiments.on_ranks.free_memory import require_memory
from collab.experiments.on_ranks.together import allgather_json

TRANSPORTS: dict[str, dict[str, Any]] = {
    "mpi": {"transport": "mpi", "cuda_aware": False},
    "nccl": {"transport": "nccl", "cuda_aware": False},
    "cuda-aware": {"transport": "mpi", "cuda_aware": True},
    "torch": {},
}
_FEWEST_BATCHES, _USUAL_BATCHES, _MOST_BATCHES = 3, 9, 200
_LONGEST_BATCH = 20
_ENOUGH_TO_CORRELATE = 4096
_FAR_BEHIND = 2  # times the link's own time: the machine's share is then the larger


class WrongResult(ValueError):
    """A method ran, and gave a wrong answer."""


@dataclass(frozen=True)
class Point:
    """One method at one size. The other fields are the options of `bandwidth`."""

    collective: str
    method: Any
    size: int
    transport: str
    link: Link | None
    seconds: float
    checks: bool
    timeout: float


def check(
    world: Communicator,
    collective: str,
    specs: dict[str, Any],
    transports: list[str],
    largest: int,
    link: Link | None,
) -> None:
    """Refuse, before a sweep starts, methods, transports and sizes that cannot be had."""
    for label, spec in specs.items():
        calls.validate(label, spec, collective)
    for transport in transports:
        _communicator_for(world, transport).using(**TRANSPORTS[transport])

    # A rank holds the input, the result and scratch; a compressor, errors and temporaries too.
    copies = 10 if any(map(calls.is_reducer, specs.values())) else 4
    algorithms = [calls.name_of_algorithm(spec, collective) for spec in specs.values()]
    if world.rank == 0 and "parameter-server" in algorithms:
        copies = max(copies, world.size + 1)
    staged = 0 if world.device == "cpu" else 2 if {"mpi", "torch"} & set(transports) else 1
    what, remedy = f"messages of {format_bytes(largest)}", "keep the sizes under {}"
    require_memory(world, what, remedy, copies * largest, staged * largest, largest)

    if any(map(calls.is_one_shot, specs.values())):
        with (
            own_log(world),
            world.using("auto"),
            world.link(link, warn=False),
            calls.workspace_for(world, largest) as workspace,
        ):
            workspace.allreduce(world.xp.zeros(0))


def _communicator_for(world: Communicator, transport: str) -> Communicator:
    if transport != "torch":
        return world
    import torch.distributed as dist

    if not dist.is_initialized():
        init_torch()
    comm = from_torch()
    if comm.size != world.size:
        raise ValueError(f"the torch transport spans {comm.size} ranks, not these {world.size}")
    spoilt = world._unrecorded.allreduce(comm._shared.broken, "max")
    if spoilt:  # by an interrupt or a failed method; only MPI's transports are renewed for us
        comm._shared.broken = True
        comm.close()
        return from_torch()
    return comm


def measure(world: Communicator, point: Point) -> dict[str, Any]:
    comm = _communicator_for(world, point.transport)
    # The user's log would slow the calls down, and fill up with them.
    with own_log(world), own_log(comm), world.link(None):
        measurement = _Measurement(world, comm, point)
        with measurement.method.workspace or nullcontext():
            return measurement.row()


class _Measurement:
    def __init__(self, world: Communicator, comm: Communicator, point: Point) -> None:
        self.world, self.comm, self.point = world, comm, point
        self.case = Case(comm, point.collective, point.size)
        self.method = calls.prepare(point.method, self.case, point.link)
        self.checked = point.checks or not self.method.ours
        self.x = self.case.new_input()
        self.result: Any = None

    def row(self) -> dict[str, Any]:
        counts = self._first_call()
        warm_up, _, _ = self._batch(1)
        self._verify()  # again: a method may keep state, and this call ran as the timed ones will
        # Sums in place grow n-fold with each call, and must stay finite.
        longest = min(_LONGEST_BATCH, 100 // self.comm.size.bit_length())
        repeats = max(1, min(longest, int(self.point.seconds / _USUAL_BATCHES / warm_up)))
        batches: list[list[float]] = []
        spent = 0.0
        while len(batches) < _FEWEST_BATCHES or (
            spent < self.point.seconds and len(batches) < _MOST_BATCHES
        ):
            began = perf_counter()
            batches.append(self._batch(repeats))
            spent += self._largest(perf_counter() - began)[0]
        seconds, codec, behind = np.array(batches).T
        low, median, high = np.quantile(seconds, [0.25, 0.5, 0.75]).tolist()
        times = {"seconds": median, "seconds_low": low, "seconds_high": high}
        return (
            times
            | counts
            | {
                "codec_seconds": float(np.median(codec)),
                "compressed": self.method.is_lossy,
                "link_kept_up": bool(behind.mean() <= 0.5) and not self._far_behind(median, counts),
                "checked": self.checked or self.point.link is not None,
                "calls": repeats * len(batches),
            }
        )

    def _far_behind(self, seconds: float, counts: dict[str, Any]) -> bool:
        """Whether the link explains too little of the time. Its pacer sees only the transfers."""
        point, link = self.point, self.point.link
        if link is None or link.within_node or self.comm.size == 1:
            return False
        if not math.isnan(counts["rounds"]):
            path = Cost(counts["rounds"], counts["path_bytes"])
        elif isinstance(point.method, str) and point.method in calls.LIBRARY:
            path = cost(point.collective, None, point.size, self.comm.size)
        else:
            return False
        return seconds > _FAR_BEHIND * path.seconds(link)

    def _first_call(self) -> dict[str, Any]:
        """One call with every check on, whose answer is verified and whose traffic is counted."""
        comm, method, log = self.comm, self.method, self.comm.log
        with self._on_transport():
            log.start()
            self.result = method.call(Watched(comm), self.x)  # type: ignore[arg-type]
            log.stop()
            events = log.events
            self._synchronise()
        self._verify()
        rounds = path_bytes = math.nan
        if method.algorithm:
            formula = cost(self.point.collective, method.algorithm, self.point.size, comm.size)
            rounds, path_bytes = formula.rounds, formula.bytes
        elif method.workspace and comm.size > 1:
            (event,) = events
            path_bytes = event.bytes_sent
            rounds = math.ceil(path_bytes / (comm.size - 1) / method.workspace.nbytes)
        elif (counted := tally(comm, events)).rounds and not counted.library_calls:
            rounds, path_bytes = counted.rounds, counted.bytes
        (wire_bytes,) = self._largest(sum(event.bytes_sent for event in events))
        used = [event.transport for event in events if event.bytes]
        return {
            "transport": used[0] if used else self._transport_label(),
            "wire_bytes": int(wire_bytes),
            "rounds": float(rounds),
            "path_bytes": float(path_bytes),
        }

    def _transport_label(self) -> str:
        """The transport's name, for a method that sends nothing and so logs none."""
        comm, one = self.comm, self.comm.xp.zeros(1)
        with self._on_transport(), own_log(comm) as log:
            log.start()
            comm.sendrecv(one, comm.rank, out=one, source=comm.rank)
            return log.events[0].transport

    def _batch(self, repeats: int) -> list[float]:
        """Time calls back to back: the slowest rank's time and codec time for each, and whether
        any rank fell behind the link."""
        comm, call, x = self.comm, self.method.call, self.x
        if x is not None:
            self.case.fill(x)
        self.result = None
        codec_before = self._codec_seconds()
        self._synchronise()
        with ExitStack() as stack:
            stack.enter_context(self._on_transport())
            if self.checked:
                comm.barrier()
            else:
                stack.enter_context(comm.lockstep())
            pacer = stack.enter_context(comm.link(self.point.link, warn=False))
            began = perf_counter()
            for _ in range(repeats):
                self.result = call(comm, x)
            self._synchronise()
            seconds = perf_counter() - began
        codec = self._codec_seconds() - codec_before
        return self._largest(seconds / repeats, codec / repeats, bool(pacer and not pacer.kept_up))

    def _codec_seconds(self) -> float:
        return getattr(self.method.reducer, "codec_seconds", 0.0)

    @contextmanager
    def _on_transport(self) -> Iterator[None]:
        options = TRANSPORTS[self.point.transport]
        limit = nullcontext() if self.method.ours else time_limit(self.point.timeout)
        with self.comm.using(**options, check=True), limit:
            yield

    def _synchronise(self) -> None:
        """Wait for the GPU to finish all its work, since a method may use any stream."""
        device.named(self.comm.device).synchronize()

    def _largest(self, *values: float) -> list[float]:
        # The signature keeps this from pairing with a stray call of the method's.
        return self.world._unrecorded.allreduce(
            np.array(values, float), "max", signature="timing"
        ).tolist()

    def _verify(self) -> None:
        """Raises on every rank if the result is wrong on any."""
        if self.method.reducer is None:
            fault = self.case.fault(self.result, self.x)
        else:
            fault = self._fault_of_mean()
        (worst,) = self._largest(self.world.size - self.world.rank if fault else 0)
        if worst:
            rank = self.world.size - int(worst)
            raise WrongResult(f"on rank {rank}, {allgather_json(self.world, fault)[rank]}")

    def _fault_of_mean(self) -> str | None:
        """What is wrong with a reducer's mean, if anything. A lossy one need only be plausible."""
        checksum = zlib.crc32(to_host(self.x).data)
        highest, minus_lowest = self._largest(checksum, -checksum)
        if not self.method.is_lossy:
            return self.case.fault(self.x * self.comm.size, self.x)
        if not self.comm.xp.isfinite(self.x).all():
            return "the mean of finite values is not finite"
        if highest != -minus_lowest:
            return "the mean differs from that on another rank"
        if self.x.size >= _ENOUGH_TO_CORRELATE and not self.case.alignment(self.x) > 0:
            return "the result does not even point the way of the true mean"
        return None
