"""This process as one rank of an MPI job: its world, and the edges of its cells."""

import atexit
import os
import socket
import sys
import time
from collections.abc import Iterable
from functools import cache
from types import TracebackType

from mpi4py import MPI

from collab.communication import devices, places
from collab.communication.checks import wording
from collab.communication.checks.mpi import MpiMatcher
from collab.communication.communicator import Communicator
from collab.communication.groups import Family
from collab.communication.groups.mpi import MpiGroup, Nursery
from collab.communication.progress import progress
from collab.communication.transports import nccl
from collab.errors import CollectiveError

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_TIME_TO_REPORT = 0.5


class Job:
    def __init__(self) -> None:
        everyone = MPI.COMM_WORLD
        _require_matching_launcher(everyone.size)
        self.rank, self.size = everyone.rank, everyone.size
        host = socket.gethostname()
        self.hosts: list[str] = everyone.allgather(host)
        device = devices.claim(everyone.allgather((host, devices.usable_gpus())), self.rank)
        shared_gpu = devices.any_shared(everyone.allgather((host, devices.identity(device))))
        if device != "cpu":
            nccl.configure(self.rank, shared_gpu, one_host=len(set(self.hosts)) == 1)
        seats = everyone.allgather((host, devices.usable_cores(), devices.affinity()))
        self.oversubscribed = host in devices.crowded_hosts(seats)
        if not self.oversubscribed:
            progress.spin_seconds = 2e-3

        remedy = "the next cell gets fresh transports; under plain mpiexec, start the job again"
        self.family = Family(self.rank, device, shared_gpu, remedy)
        self._matcher = MpiMatcher(everyone.Dup(), self.oversubscribed)
        self._nursery = Nursery()
        members = tuple(range(self.size))
        self.world = Communicator(
            MpiGroup(self.family, 0, "world", members, self._matcher, self._nursery)
        )
        progress.poll, progress.has_unsent = self._matcher.poll, self._matcher.mailbox.has_unsent
        self._earlier_hook = sys.excepthook
        sys.excepthook = self._end_job
        atexit.register(self._leave)

    def begin_cell(self, number: int, ranks: Iterable[int]) -> None:
        with progress.lock:
            self._matcher.begin_cell(number, ranks)

    def end_cell(self, error: BaseException | None, noun: str = "cell") -> BaseException | None:
        """Release whoever waits for this rank. Returns the cell's error, which may be new."""
        if error is None and progress.unclaimed:
            forgotten = list(dict.fromkeys(map(str, progress.unclaimed)))[:5]
            error = CollectiveError(
                f"the {noun} ended with an async call that was never waited for; call .wait() on "
                "the handle of:\n  " + "\n  ".join(forgotten)
            )
        reason = None
        if error is not None:
            reason = wording.why_leaving(self.rank, error, places.of_error(error))
        leaving = CollectiveError()
        leaving.root_cause = reason or f"rank {self.rank} stopped waiting for this call"
        progress.settle(leaving)
        with progress.lock:
            # After a failure, an unchecked call may have left a message that nobody received.
            self.family.broken |= error is not None and self._matcher.cell.unchecked
            self._matcher.end_cell(reason, noun)
            if progress.has_unsent():
                progress.wake()
        return error

    def rebuild(self) -> None:
        with progress.lock:
            self._nursery.rebuild(self.family)

    def _end_job(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        """An uncaught error would otherwise leave the other ranks waiting for ever."""
        self._earlier_hook(kind, error, trace)
        if self.size > 1 and not MPI.Is_finalized():
            self.end_cell(error, "program")
            self._abort()

    def _abort(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(_TIME_TO_REPORT)  # for the others to say where they were
        MPI.COMM_WORLD.Abort(1)

    def _leave(self) -> None:
        if MPI.Is_finalized():
            return
        cell = self._matcher.cell
        if error := self.end_cell(None, "program"):
            print(f"rank {self.rank}: {type(error).__name__}: {error}", file=sys.stderr)
            self._abort()
        while len(cell.ended) < self.size - 1:  # MPI wants every message received
            progress.step()
            time.sleep(1e-3)
        if self.family.broken and self.size > 1:
            print(f"rank {self.rank}: ending the job, as a transfer was given up", file=sys.stderr)
            self._abort()  # MPI_Finalize could wait for it for ever
        with progress.lock:
            self._matcher.mailbox.close()
            progress.poll = lambda: False


def _require_matching_launcher(size: int) -> None:
    started = max(int(os.environ.get(name, 1)) for name in _SIZE_VARIABLES)
    if size == 1 and started > 1:
        raise RuntimeError(
            f"the launcher started {started} processes, but each is rank 0 of 1: it does not "
            f"belong to the library that mpi4py loaded ({MPI.get_vendor()[0]}). Run collab doctor."
        )


@cache
def job() -> Job:
    """Made by the first call, which all ranks make together."""
    return Job()
