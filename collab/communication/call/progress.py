"""Driving calls forward: by whoever waits for one, and otherwise by one background thread."""

import os
import threading
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter, sleep
from typing import Any, Protocol

from collab.communication.call import life, threads
from collab.communication.call.calls import MOVING, WAITING, Call, Channel, Steps
from collab.communication.call.options import MAIN_THREAD
from collab.communication.call.streams import OnGpu
from collab.communication.device import HOST, Device
from collab.communication.interrupts import shield
from collab.errors import CollectiveTimeout

_PROMPT_STEPS = range(16)
_STALLED_AFTER = 0.1
_SHORTEST_NAP = 50e-6
_LONGEST_NAP = 1e-3
_SHORTEST_DOZE = 2e-3
_LONGEST_DOZE = 16e-3
_PACING_NAP = 10e-3
_WAKE_EARLY = 120e-6  # a sleep overshoots by about this much


class Matcher(Protocol):
    """Pairs this rank's calls with those of the others."""

    def post(self, call: Call) -> None:
        """Number the call and describe it to the peers. If it has its cargo, that is its vote."""

    def announce(self, call: Call, cargo: bytes | None, and_vote: bool = False) -> Any:
        """The sending in `post`. Returns all ranks' cargoes if that was the whole agreement."""

    def meet(self, call: Call) -> Steps[None]:
        """Wait until all ranks are in the same call, and take in what they offer."""

    def vote(self, call: Call) -> Steps[None]:
        """Promise to go ahead, and wait until all have."""

    def check(self, call: Call) -> None:
        """Raise if a call that is not committed cannot go on."""

    def finish(self, call: Call, error: BaseException | None) -> None: ...

    def tell_of_failure(self, reason: str) -> None:
        """This rank has broken its promise, so the others must stop waiting for its data."""

    def sender_waiting(self, group: Any, tag: int) -> int | None:
        """A rank of `group` with a message for this one that no receive has been made for."""

    def stalled(self, calls: Sequence[Call]) -> None:
        """This rank can do nothing until these calls finish; none means it goes on."""


@dataclass(slots=True, eq=False)
class Task:
    call: Call
    steps: Steps[Any]
    begun: bool = False
    finished: bool = False
    result: Any = None
    error: BaseException | None = None
    callbacks: tuple[Callable[[], None], ...] = ()


class Progress:
    """All outstanding calls of this process. Those of one channel run one after the other."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.outstanding = 0
        self.unclaimed: dict[Handle, None] = {}
        self.spin_seconds = 200e-6  # spinning for longer starves ranks that share a core
        self.watch_every: float | None = None  # seconds between looks at the peers, when idle
        self.last_activity = 0.0
        self.device: Device = HOST
        self.poll: Callable[[], bool] = lambda: False  # takes one message from a peer
        self.has_unsent: Callable[[], bool] = lambda: False
        self._queues: dict[Channel, deque[Task]] = {}
        self._due: list[Callable[[], None]] = []  # callbacks, which run without the lock
        self._waiters = 0
        self._is_dozing = False
        self._doze_seconds = _SHORTEST_DOZE
        self._work = threading.Event()
        self._thread: threading.Thread | None = None

    def submit(self, call: Call, wait: bool) -> Any:
        """Start a call, and return its result, or else its task."""
        thread, callers = threading.get_ident(), call.group.callers
        if thread != MAIN_THREAD:
            threads.note_worker(call)
        with shield:
            if callers.setdefault(call.channel, thread) != thread:
                raise threads.overlap(call)
            try:
                if call.route is not call.group.host_route and call.plan.is_on_gpu():
                    call.gpu = OnGpu(call)
                with self.lock:
                    alone = wait and not self.outstanding and not shield.pending
                    # Outside `uninterrupted`, an interrupt may part the ranks anywhere as it is.
                    steps = life.run(call, alone, shield.depth == 1 and thread == MAIN_THREAD)
                    self.outstanding += 1
                    try:
                        next(steps)
                        for _ in _PROMPT_STEPS if alone else ():  # then it never enters a queue
                            if not self.poll():
                                os.sched_yield()
                            next(steps)
                    except StopIteration as stop:
                        self._finish(call, None)
                        return stop.value
                    except BaseException as error:
                        self._finish(call, error)
                        raise
                    task = Task(call, steps, begun=alone)
                    self._queues.setdefault(call.channel, deque()).append(task)
                    self.last_activity = perf_counter()
                if not wait:
                    return task
                self.wait([task])
                return outcome([task])
            finally:
                del callers[call.channel]

    def _finish(self, call: Call, error: BaseException | None) -> None:
        self.outstanding -= 1
        call.group.matcher.finish(call, error)
        call.release()

    def is_busy(self, group: int) -> bool:
        with self.lock:
            return any(channel[0] == group for channel in self._queues)

    def tasks_of(self, channel: Channel) -> list[Task]:
        with self.lock:
            return list(self._queues.get(channel, ()))

    def step(self) -> float:
        """Advance everything as far as it goes, and say when to look again."""
        wanted, waiting = WAITING, False
        with self.lock:
            while self.poll():
                self.last_activity = perf_counter()
            for queue in list(self._queues.values()):
                while queue:
                    task = queue[0]
                    task.begun = True
                    try:
                        hint = next(task.steps)
                    except StopIteration as stop:
                        task.result = stop.value
                        self._retire(task, None)
                    except BaseException as error:
                        self._retire(task, error)
                    else:
                        wanted, waiting = min(wanted, hint), waiting or hint == WAITING
                        break
            due, self._due = self._due, []
        for callback in due:
            callback()
        if waiting and wanted != WAITING:
            return min(wanted, perf_counter() + self._backoff() + _WAKE_EARLY)
        return wanted

    def _retire(self, task: Task, error: BaseException | None) -> None:
        queue = self._queues[task.call.channel]
        queue.remove(task)
        if not queue:
            del self._queues[task.call.channel]
        self._finish(task.call, error)
        task.error, task.finished = error, True
        self._due += task.callbacks
        task.callbacks = ()
        self.last_activity = perf_counter()

    def wait(self, tasks: Sequence[Task], timeout: float | None = None) -> bool:
        """Drive everything until `tasks` have finished; False if the time ran out first."""
        began, stalled = perf_counter(), False
        for task in tasks:
            if task.call.context is not None and not task.call.blocking:
                task.call.group.shared.log.note_wait(task.call.started)
        with self.lock:
            self._waiters += 1
        try:
            while True:
                if shield.pending:
                    give_up(tasks, KeyboardInterrupt())
                wanted = self.step()
                left = [task for task in tasks if not task.finished]
                if not left:
                    return True
                self._drop_hopeless(tasks, left)
                waited = perf_counter() - began
                if timeout is not None:
                    if waited >= timeout:
                        return False
                elif waited > _STALLED_AFTER:
                    stalled = True
                    with self.lock:
                        left[0].call.group.matcher.stalled(
                            [task.call for task in left if not task.finished]
                        )
                self._pause(wanted)
        finally:
            with self.lock:
                self._waiters -= 1
                if stalled:
                    tasks[0].call.group.matcher.stalled(())
            if self.outstanding:
                self.wake()

    def idle(self) -> None:
        """One turn of waiting for something that is no call of this rank's."""
        if shield.pending:
            raise KeyboardInterrupt
        self._pause(min(self.step(), perf_counter() + _LONGEST_NAP))

    def _drop_hopeless(self, tasks: Sequence[Task], left: Sequence[Task]) -> None:
        """End calls whose other half has failed, or that fail while queued behind another."""
        for task in tasks:
            if task.error is not None:
                give_up(left, task.error)
        for task in left:
            if not task.begun and not task.call.committed:
                with self.lock:
                    try:
                        if not task.begun:
                            task.call.group.matcher.check(task.call)
                    except BaseException as error:
                        self._retire(task, error)

    def _backoff(self) -> float:
        quiet = perf_counter() - self.last_activity
        if quiet < self.spin_seconds:
            return 0.0
        return min(max(quiet / 20, _SHORTEST_NAP), _LONGEST_NAP)

    def _pause(self, wanted: float, in_background: bool = False) -> None:
        if wanted == MOVING:
            seconds = 0.0
        elif wanted == WAITING:
            seconds = self._backoff()
        else:
            seconds = min(wanted - perf_counter() - _WAKE_EARLY, _PACING_NAP)
        if in_background:
            # Always sleep, or it would fight the user's code for the GIL; a new call wakes it.
            self._work.wait(max(seconds, _SHORTEST_NAP / 2))
            self._work.clear()
        elif seconds > 0:
            sleep(seconds)
        else:
            os.sched_yield()

    def wake(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="collab-progress", daemon=True)
            self._thread.start()
        if not (self._is_dozing and self._may_doze()):
            self._work.set()

    def _may_doze(self) -> bool:
        """Calls that have voted at once hold nobody up, so they need only a look now and then."""
        with self.lock:
            return all(task.call.at_once for queue in self._queues.values() for task in queue)

    def _doze(self) -> None:
        """Each look takes the core from the caller, so look less while it comes by often itself."""
        self._is_dozing = True
        self._work.wait(self._doze_seconds)
        self._is_dozing = False
        self._work.clear()
        if perf_counter() - self.last_activity < _SHORTEST_DOZE:
            self._doze_seconds = min(2 * self._doze_seconds, _LONGEST_DOZE)
        elif self.outstanding:
            self._doze_seconds = _SHORTEST_DOZE
        if not self._waiters:
            self.step()

    def _serve(self) -> None:
        while True:
            while not self._work.wait(self.watch_every):
                with self.lock:
                    while self.poll():
                        pass
            self._work.clear()
            self.device.make_current()
            while self.outstanding:
                if self._may_doze():
                    self._doze()
                elif self._waiters:
                    break
                else:
                    self._pause(self.step(), in_background=True)
            nap = _LONGEST_NAP
            while self._sends_are_stuck() and not self._work.wait(nap):
                nap = min(2 * nap, 0.25)

    def _sends_are_stuck(self) -> bool:
        with self.lock:
            return self.has_unsent()

    def settle(self, reason: BaseException) -> None:
        """Withdraw every call that can be withdrawn, and let the others finish."""
        with self.lock:
            tasks = [task for queue in self._queues.values() for task in queue]
            self.unclaimed.clear()
        if tasks:
            give_up(tasks, reason)
            while self.outstanding:
                self._pause(self.step())


def give_up(tasks: Sequence[Task], reason: BaseException) -> None:
    for task in tasks:
        if task.call.give_up is None:
            task.call.give_up = reason


def outcome(tasks: Sequence[Task]) -> Any:
    for task in tasks:
        if task.error is not None:
            raise task.error
    return tasks[-1].result


class Handle:
    """A call made with `async_op=True`. Leave its arrays alone until it has been waited for."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._tasks = tasks
        self.has_callback = False
        progress.unclaimed[self] = None
        progress.wake()

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        finished = all(task.finished for task in self._tasks)
        if finished and all(task.error is None for task in self._tasks):
            progress.unclaimed.pop(self, None)
        return finished

    def add_done_callback(self, callback: Callable[["Handle"], None]) -> None:
        """Call `callback(self)` once `done()`, on whichever thread finds that out.

        Such a call need not be waited for: the end of the cell does that.
        """

        def if_done() -> None:
            if self.done() and once.acquire(blocking=False):
                try:
                    callback(self)
                except Exception:  # the thread that is here has other calls to drive
                    traceback.print_exc()

        once, self.has_callback = threading.Lock(), True
        with progress.lock:
            for task in self._tasks:
                task.callbacks += () if task.finished else (if_done,)
        if_done()

    def _outcome(self) -> Any:
        """Of a call that is done. Unlike `wait`, this leaves an error still to be claimed."""
        return outcome(self._tasks)

    def wait(self, timeout: float | None = None) -> Any:
        """What the blocking call would return. After a timeout the call goes on: wait again."""
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be a number of seconds or None, not {timeout!r}")
        progress.unclaimed.pop(self, None)
        with shield:
            if not progress.wait(self._tasks, timeout):
                raise CollectiveTimeout(f"{self} has not finished after {timeout:g} s")
            return outcome(self._tasks)

    def __str__(self) -> str:
        calls = " and ".join(task.call.describe() for task in self._tasks)
        return f"{calls} at {self._tasks[0].call.where}"

    def __repr__(self) -> str:
        return f"<Handle of {self}>"


progress = Progress()
