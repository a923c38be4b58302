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

import numpy as np
import torch

from collab.communication import Communicator
from collab.communication.call.progress import progress
from collab.communication.device import HOST, Device
from collab.communication.device.host import Stream
from collab.communication.polite import PoliteCommunicator
from collab.costs.units import name_ranks
from collab.errors import CollectiveError, MismatchError, PeerError

WAITING = "waiting for buckets"
_GAVE_UP = "its backward pass failed"
_GRACE = 2.0  # seconds that a failed rank waits for the others to hear of it
_PATIENCE = 0.05


class LaneJob:
    """Work for the lane. On a GPU it follows what the current stream has been given so far."""

    def __init__(self, work: Callable[[], None], device: Device, stream: Stream) -> None:
        self._work, self._device, self._stream = work, device, stream
        self.made, self.ended = perf_counter(), threading.Event()
        self._mark = device.mark(device.current_stream("torch"))

    def run(self) -> None:
        device, stream = self._device, self._stream
        with torch.no_grad(), device.on_stream(stream, torch_too=True):
            device.follow(self._mark, stream)
            try:
                self._work()
            finally:
                self._mark = device.mark(stream)

    def end(self) -> None:
        del self._work  # a buffer remembers its last job, which must not keep the bucket alive
        self.ended.set()

    def follow(self) -> bool:
        """Whether the job has ended. If so, the current stream will wait for its part on a GPU."""
        if not self.ended.is_set():
            return False
        self._device.follow(self._mark, self._device.current_stream("torch"))
        return True


class Lane:
    """Runs the jobs of one backward pass in order, and drops those after one that fails.

    All ranks make it together. A pass ends with `finish` or with `abort`.
    """

    def __init__(self, comm: Communicator) -> None:
        group = comm.subgroup(range(comm.size), name="buckets")
        assert group is not None  # every rank is a member
        self.comm = PoliteCommunicator(group)
        self._queue: SimpleQueue[Callable[[], None] | None] | None = None
        self._streams: dict[Device, Stream] = {}
        self._jobs: list[LaneJob] = []
        self._error: BaseException | None = None

    def submit(self, work: Callable[[], None], device: Device = HOST) -> LaneJob:
        if self._queue is None:
            self._queue = SimpleQueue()
            serve = partial(_serve, self._queue, self.comm._shared.device)
            self.comm.thread = threading.Thread(target=serve, name="collab-buckets", daemon=True)
            self.comm.thread.start()
            weakref.finalize(self, self._queue.put, None).atexit = False
        if not self._jobs:
            self.comm.work_for_this_thread()
        job = self._job(work, device)
        self._queue.put(lambda: self._run_handed_over(job))
        return job

    def run_here(self, work: Callable[[], None], device: Device = HOST) -> LaneJob:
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
        self.comm._control.allreduce(np.empty(0, np.uint8), signature=_GAVE_UP)

    def _job(self, work: Callable[[], None], device: Device) -> LaneJob:
        if device not in self._streams:
            self._streams[device] = device.new_stream(urgent=True)
        self._jobs.append(LaneJob(work, device, self._streams[device]))
        return self._jobs[-1]

    def _run_handed_over(self, job: LaneJob) -> None:
        with self.comm.log.handed_over(job.made):
            self._run(job)

    def _run(self, job: LaneJob) -> None:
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
        for job in self._jobs:
            self.comm.log.note_wait(job.made)
        while self._jobs and not self._jobs[-1].ended.wait(_PATIENCE):
            if deadline is None:
                # The checks look for a deadlock only while the main thread waits in a call.
                if calls := self.comm.calls():
                    progress.wait(calls)
            elif perf_counter() > deadline:
                reason = PeerError(f"rank {self.comm._shared.rank} stopped: {_GAVE_UP}")
                reason.root_cause = str(reason)
                self.comm.withdraw(reason)

    def _forget(self) -> None:
        jobs, self._jobs, self._error = self._jobs, [], None
        self.comm.core_is_free = False
        for job in jobs:
            job.follow()


def _serve(queue: "SimpleQueue[Callable[[], None] | None]", device: Device) -> None:
    device.make_current()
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
