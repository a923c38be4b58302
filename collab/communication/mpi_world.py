"""This process as one rank of an MPI job: its world, and the edges of its cells."""

import atexit
import io
import os
import secrets
import socket
import sys
import time
from collections.abc import Iterable
from contextlib import redirect_stderr
from functools import cache
from types import TracebackType

from mpi4py import MPI

from collab.communication import source_lines
from collab.communication.backends import nccl
from collab.communication.call.progress import progress
from collab.communication.checks import wording
from collab.communication.checks.mpi import MpiMatcher
from collab.communication.communicator import Communicator
from collab.communication.device import hardware
from collab.communication.groups.mpi import MpiFactory, MpiGroup
from collab.communication.shared import SharedState
from collab.errors import CollectiveError

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_TIME_TO_REPORT = 0.5


class MpiWorld:
    def __init__(self) -> None:
        everyone = MPI.COMM_WORLD
        _require_matching_launcher(everyone.size)
        self.rank, self.size = everyone.rank, everyone.size
        host = socket.gethostname()
        self.hosts: list[str] = everyone.allgather(host)
        device = hardware.claim(everyone.allgather((host, hardware.usable_gpus())), self.rank)
        shared_gpu = hardware.any_shared(everyone.allgather((host, device.identity)))
        if device.is_gpu:
            nccl.configure(self.rank, shared_gpu, one_host=len(set(self.hosts)) == 1)
        seats = everyone.allgather((host, hardware.usable_cores(), hardware.affinity()))
        self.oversubscribed = host in hardware.crowded_hosts(seats)
        if not self.oversubscribed:
            progress.spin_seconds = 2e-3

        remedy = (
            "the next cell connects the ranks afresh, but under plain mpiexec start the job again"
        )
        job = everyone.bcast(secrets.token_hex(8))
        self.shared = SharedState(self.rank, device, shared_gpu, remedy, job)
        self._matcher = MpiMatcher(everyone.Dup(), self.oversubscribed, self.shared)
        self._factory = MpiFactory()
        members = tuple(range(self.size))
        self.world = Communicator(
            MpiGroup(self.shared, 0, "world", members, self._matcher, self._factory)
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
        try:
            for handle in [] if error else [h for h in list(progress.unclaimed) if h.has_callback]:
                handle.wait()
        except BaseException as late:
            error = late
        if error is None and progress.unclaimed:
            forgotten = list(dict.fromkeys(map(str, progress.unclaimed)))[:5]
            error = CollectiveError(
                f"the {noun} ended with an async call that was never waited for; call .wait() on "
                "the handle of:\n  " + "\n  ".join(forgotten)
            )
        reason = None
        if error is not None:
            reason = wording.why_leaving(self.rank, error, source_lines.of_error(error))
        leaving = CollectiveError()
        leaving.root_cause = reason or f"rank {self.rank} stopped waiting for this call"
        progress.settle(leaving)
        with progress.lock:
            self._matcher.end_cell(reason, noun)
            if progress.has_unsent():
                progress.wake()
        return error

    def rebuild(self) -> None:
        with progress.lock:
            self._factory.rebuild(self.shared)

    def _end_job(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        """An uncaught error would otherwise leave the other ranks waiting for ever."""
        if self.size == 1 or MPI.Is_finalized():
            self._earlier_hook(kind, error, trace)
            return
        with redirect_stderr(io.StringIO()) as report:
            self._earlier_hook(kind, error, trace)
        self._report(report.getvalue())
        self.end_cell(error, "program")
        self._abort()

    def _report(self, text: str) -> None:
        """Ranks fail together and share one stderr, so each writes once, and in its turn."""
        time.sleep(_TIME_TO_REPORT / 2 * self.rank / self.size)
        lines = "".join(f"[rank {self.rank}] {line}\n" for line in text.splitlines())
        # Not sys.stderr: torch's own hook, which calls ours, keeps that until after the abort.
        print(lines, end="", file=sys.__stderr__, flush=True)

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
            self._report(f"{type(error).__name__}: {error}")
            self._abort()
        while len(cell.ended) < self.size - 1:  # MPI wants every message received
            progress.step()
            time.sleep(1e-3)
        if self.shared.broken and self.size > 1:
            self._report("ending the job, as a transfer was given up")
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
def mpi_world() -> MpiWorld:
    """Made by the first call, which all ranks make together."""
    return MpiWorld()
