"""Driving calls forward: by whoever waits for one, and otherwise by one background thread."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter, sleep
from typing import Any, Protocol

from collab.communication import devices
from collab.communication.calls import MOVING, WAITING, Call, Channel, Steps
from collab.communication.interrupts import shield
from collab.errors import CollectiveTimeout

_PROMPT_STEPS = 16
_STALLED_AFTER = 0.1
_SHORTEST_NAP = 50e-6
_LONGEST_NAP = 1e-3
_PACING_NAP = 10e-3
_WAKE_EARLY = 120e-6  # a sleep overshoots by about this much


class Matcher(Protocol):
    """Pairs this rank's calls with those of the others."""

    def post(self, call: Call) -> None:
        """Number the call and announce it."""

    def agree(self, call: Call, prepare: Callable[[], float] | None) -> Steps[None]:
        """Wait until all ranks are in the same call.

        `prepare` runs once the peers' offers are known, and returns the emulated link's delay.
        """

    def check(self, call: Call) -> None:
        """Raise, and tell the peers, if a call that is not committed cannot go on."""

    def finish(self, call: Call, error: BaseException | None) -> None: ...

    def stalled(self, calls: Sequence[Call]) -> None:
        """This rank can do nothing until these calls finish; none means it goes on."""


@dataclass(slots=True, eq=False)
class Task:
    call: Call
    steps: Steps[Any]
    matcher: Matcher
    begun: bool = False
    finished: bool = False
    result: Any = None
    error: BaseException | None = None


class Progress:
    """All outstanding calls of this process. Those of one channel run one after the other."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.outstanding = 0
        self.unclaimed: dict[Handle, None] = {}
        self.spin_seconds = 200e-6  # spinning for longer starves ranks that share a core
        self.last_activity = 0.0
        self.device = "cpu"
        self.poll: Callable[[], bool] = lambda: False  # takes one message from a peer
        self.has_unsent: Callable[[], bool] = lambda: False
        self._queues: dict[Channel, deque[Task]] = {}
        self._waiters = 0
        self._work = threading.Event()
        self._thread: threading.Thread | None = None

    def submit(self, task: Task) -> None:
        with self.lock:
            task.matcher.post(task.call)
            self._enqueue(task)
            self.outstanding += 1

    def _enqueue(self, task: Task) -> None:
        self._queues.setdefault(task.call.channel, deque()).append(task)
        self.last_activity = perf_counter()

    def run(self, call: Call, steps: Steps[Any], matcher: Matcher) -> Any:
        """Make a blocking call. One that is alone and finishes promptly never enters a queue."""
        with self.lock:
            matcher.post(call)
            self.outstanding += 1
            alone, error, over = self.outstanding == 1 and not shield.pending, None, True
            try:
                for _ in range(_PROMPT_STEPS if alone else 0):
                    next(steps)
                    if not self.poll():
                        os.sched_yield()
                over = False
            except StopIteration as stop:
                return stop.value
            except BaseException as raised:
                error = raised
                raise
            finally:
                if over:
                    self.outstanding -= 1
                    matcher.finish(call, error)
            task = Task(call, steps, matcher, begun=alone)
            self._enqueue(task)
        self.wait([task])
        return outcome([task])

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
        if waiting and wanted != WAITING:
            return min(wanted, perf_counter() + self._backoff() + _WAKE_EARLY)
        return wanted

    def _retire(self, task: Task, error: BaseException | None) -> None:
        queue = self._queues[task.call.channel]
        queue.remove(task)
        if not queue:
            del self._queues[task.call.channel]
        self.outstanding -= 1
        task.matcher.finish(task.call, error)
        task.error, task.finished = error, True
        self.last_activity = perf_counter()

    def wait(self, tasks: Sequence[Task], timeout: float | None = None) -> bool:
        """Drive everything until `tasks` have finished; False if the time ran out first."""
        began, stalled = perf_counter(), False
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
                        left[0].matcher.stalled([task.call for task in left if not task.finished])
                self._pause(wanted)
        finally:
            with self.lock:
                self._waiters -= 1
                if stalled:
                    tasks[0].matcher.stalled(())
            if self.outstanding:
                self.wake()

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
                            task.matcher.check(task.call)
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
        self._work.set()

    def _serve(self) -> None:
        while True:
            self._work.wait()
            self._work.clear()
            if self.device != "cpu" and "cupy" in sys.modules:
                # A new thread is on GPU 0, where it would open a context and put results.
                devices.cupy().cuda.Device(devices.index_of(self.device)).use()
            while self.outstanding and not self._waiters:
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
        progress.unclaimed[self] = None
        progress.wake()

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        finished = all(task.finished for task in self._tasks)
        if finished and all(task.error is None for task in self._tasks):
            progress.unclaimed.pop(self, None)
        return finished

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
