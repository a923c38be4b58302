"""Work that is done only when something waits for it, so that a missing wait gives wrong values."""

import threading
import time
import weakref
from collections import deque

import numpy as np

from collab.communication.call.progress import progress

_LONGEST_QUEUE = 64  # a real launch queue is bounded too
state = threading.local()  # a new thread is on GPU 0 and its default stream


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"cudaErrorAssert: device-side assert triggered ({status})")
        self.status = status


class Work:
    def __init__(self, run, after, is_nccl=False):
        self._run, self._after = run, [work for work in after if work and not work.done]
        self._lock, self._hurried = threading.Lock(), False
        self.done, self.error, self.ended = False, None, None
        # NCCL's kernels, which may wait for other ranks.
        self._nccl = {self} if is_nccl else set()
        self._nccl.update(k for work in self._after for k in work._nccl if not k.done)

    def finish(self):
        stack = [self]
        while stack:
            if undone := [work for work in stack[-1]._after if not work.done]:
                stack += undone
            else:
                stack.pop()._do()
        if self.error:
            raise CUDARuntimeError(710) from self.error

    def _do(self):
        with self._lock, np.errstate(all="ignore"):
            if self.done:
                return
            try:
                self.error = next((work.error for work in self._after if work.error), None)
                self._run()
            except Exception as error:
                self.error = error
            self.ended, self._run, self._after, self._nccl = time.perf_counter(), None, (), ()
            self.done = True

    def hurry(self):
        """See that it gets done, without waiting for another rank."""
        if all(kernel.done for kernel in self._nccl):
            return self.finish()
        if not self._hurried:
            self._hurried = True
            threading.Thread(target=self.finish, name="collab-simulated", daemon=True).start()
        time.sleep(1e-4)


class Stream:
    every = weakref.WeakValueDictionary()
    is_torchs = False

    def __init__(self, non_blocking=False):
        assert non_blocking, "streams that synchronise with the default one are not simulated"
        self.ptr = id(self) if self.every else 0
        self.every[self.ptr] = self
        self.last, self._recent, self._on_tensors = None, deque(), None

    def enqueue(self, run, arrays=(), after=(), work=None):
        self.last = work = work or Work(run, [self.last, *after])
        self._recent.append(work)
        if self.is_torchs and any(array._block.is_a_tensors for array in arrays):
            self._on_tensors = work
            if not progress.lock._is_owned() and threading.current_thread().name != "collab-nccl":
                work.finish()
        while self._recent and (self._recent[0].done or len(self._recent) > _LONGEST_QUEUE):
            self._recent.popleft().hurry()
        return work

    def catch_up_with_torch(self):
        work, self._on_tensors = self._on_tensors, None
        if work:
            work.finish()

    def wait_event(self, event):
        self.enqueue(lambda: None, after=[event.work])

    def synchronize(self):
        if work := self.last:
            work.finish()

    @property
    def done(self):
        return not self.last or self.last.done

    def use(self):
        state.stream = self
        return self

    def __enter__(self):
        vars(state).setdefault("entered", []).append(self)
        return self.use()

    def __exit__(self, *_):
        # As in CuPy, this goes back to the enclosing `with`, and forgets any `use()`.
        state.entered.pop()
        (state.entered[-1] if state.entered else Stream.null).use()


Stream.null = Stream(non_blocking=True)
Stream.null.is_torchs = True


def get_current_stream(device_id=-1):
    return getattr(state, "stream", Stream.null)


def current_device():
    return getattr(state, "device", 0)


class Event:
    def __init__(self, disable_timing=False):
        self.timed, self.work, self.asked = not disable_timing, None, False

    @property
    def ptr(self):
        return self

    def record(self, stream=None):
        self.work, self.asked = (stream or get_current_stream()).enqueue(lambda: None), False

    def synchronize(self):
        self.work.finish()


def get_elapsed_time(first, last):
    if not all(event.timed and event.work.done for event in (first, last)):
        raise RuntimeError("cudaErrorNotReady, or an event without timing")
    return 1e3 * (last.work.ended - first.work.ended)
