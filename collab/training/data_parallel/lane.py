"""Communication beside the backward pass: a thread, a group and, on a GPU, a stream of its own.

A reducer is an ordinary blocking function that may make several calls, so it needs a thread to
overlap with anything. Its group is private so that those calls never pair with the ones that the
model itself makes in the meantime.
"""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any

import numpy as np
import torch

from collab.communication import places
from collab.communication.polite import PoliteCommunicator
from collab.communication.progress import progress
from collab.costs.units import name_ranks
from collab.errors import CollectiveError, MismatchError, PeerError

WAITING = "waiting for buckets"
_GAVE_UP = "its backward pass failed"
_GRACE = 2.0  # seconds that a failed rank waits for the others to hear of it
_PATIENCE = 0.05


class Job:
    """Work for the lane. On a GPU it follows what the current stream has been given so far."""

    def __init__(self, work: Callable[[], None], stream: Any = None) -> None:
        self._work, self._stream = work, stream
        self.ended = threading.Event()
        self._mark = stream and torch.cuda.current_stream(stream.device).record_event()

    def run(self) -> None:
        with torch.no_grad():
            if self._stream is None:
                return self._work()
            with torch.cuda.stream(self._stream):
                self._stream.wait_event(self._mark)
                try:
                    self._work()
                finally:
                    self._mark = self._stream.record_event()

    def end(self) -> None:
        del self._work  # a buffer remembers its last job, which must not keep the bucket alive
        self.ended.set()

    def follow(self) -> bool:
        """Whether the job has ended. If so, the current stream will wait for its part on a GPU."""
        if not self.ended.is_set():
            return False
        if self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_event(self._mark)
        return True


class Lane:
    """Runs the jobs of one backward pass in order, and drops those after one that fails.

    All ranks make it together. A pass ends with `finish` or with `abort`.
    """

    def __init__(self, comm: Any) -> None:
        self.comm = PoliteCommunicator(comm.subgroup(range(comm.size), name="buckets"))
        self._queue: SimpleQueue[Callable[[], None] | None] | None = None
        self._streams: dict[torch.device, Any] = {}
        self._jobs: list[Job] = []
        self._error: BaseException | None = None

    def submit(self, work: Callable[[], None], device: torch.device | None = None) -> Job:
        if self._queue is None:
            self._queue = SimpleQueue()
            serve = partial(_serve, self._queue, self.comm.device)
            self.comm.thread = threading.Thread(target=serve, name="collab-buckets", daemon=True)
            self.comm.thread.start()
            weakref.finalize(self, self._queue.put, None).atexit = False
        if not self._jobs:
            self.comm.where = places.where()
        job = self._job(work, device)
        self._queue.put(lambda: self._run(job))
        return job

    def run_here(self, work: Callable[[], None], device: torch.device | None = None) -> Job:
        """As `submit`, but on this thread: for work that has nothing left to overlap with."""
        self._wait()
        job = self._job(work, device)
        self._run(job)
        return job

    def finish(self) -> None:
        """Wait for all jobs. If one failed on any rank, this raises."""
        self._wait()
        if (error := self._error) is not None:
            self.abort()
            raise _explained(error)
        self._forget()

    def abort(self) -> None:
        """End the pass so that it fails on the other ranks too, and all of them stay in step.

        A call fails on every rank or on none, so each rank ends the pass with one that fails.
        """
        deadline = perf_counter() + _GRACE
        self._wait(deadline)
        if not isinstance(self._error, CollectiveError | KeyboardInterrupt):
            self._error = None
            self.submit(self._say_so)
            self._wait(deadline)
        self._forget()

    def _say_so(self) -> None:
        """A call that matches only itself."""
        self.comm.where = _GAVE_UP
        with self.comm.using(transport="auto", check=True):
            self.comm.allreduce(np.empty(0, np.uint8), signature=_GAVE_UP)

    def _job(self, work: Callable[[], None], device: torch.device | None) -> Job:
        if device is not None and device.type == "cuda" and device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device, priority=-1)
        self._jobs.append(Job(work, self._streams.get(device) if device else None))
        return self._jobs[-1]

    def _run(self, job: Job) -> None:
        try:
            if self._error is None:
                job.run()
        except BaseException as error:
            self._error = error
        finally:
            job.end()

    def _wait(self, deadline: float | None = None) -> None:
        """After the deadline, the calls that the others have not joined are withdrawn."""
        self.comm.core_is_free = True
        while self._jobs and not self._jobs[-1].ended.wait(_PATIENCE):
            if deadline is None:
                # The checks look for a deadlock only while the main thread waits in a call.
                if calls := self.comm.calls():
                    progress.wait(calls)
            elif perf_counter() > deadline:
                reason = PeerError(f"rank {self.comm._family.rank} stopped: {_GAVE_UP}")
                reason.root_cause = str(reason)
                self.comm.withdraw(reason)

    def _forget(self) -> None:
        jobs, self._jobs, self._error = self._jobs, [], None
        self.comm.core_is_free = False
        for job in jobs:
            job.follow()


def _serve(queue: "SimpleQueue[Callable[[], None] | None]", device: str) -> None:
    if device != "cpu" and torch.cuda.is_available():
        torch.cuda.set_device(device)  # a new thread starts on GPU 0
    while (run := queue.get()) is not None:
        run()
        del run  # or an idle thread would keep its lane, and so itself, alive


def _explained(error: BaseException) -> BaseException:
    """A mismatch has a row for each rank, with its place. That tells which of them gave up."""
    rows = str(error).splitlines() if isinstance(error, MismatchError) else []
    ranks = [int(row.split()[0]) for row in rows if row.endswith(_GAVE_UP)]
    if not ranks:
        return error
    who = name_ranks(ranks)
    explained = PeerError(f"the backward pass failed on {who}, so no rank has the mean gradients")
    explained.root_cause = str(explained)
    return explained
