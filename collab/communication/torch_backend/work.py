"""What torch gets back from a call: a `Work` and its future, over collab's `Handle`."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from collab.communication.call.progress import Handle, progress
from collab.torch_private import after_backward, backward_id
from collab.torch_private.distributed import in_backward_node

#: What a call of `comm` has returned, and what is to be done with its result, if anything.
Part = tuple[Any, Callable[[Any], Any] | None]


class Work(dist.Work):
    """One or more calls of `comm` that fill `tensors`."""

    def __init__(self, tensors: Any, *parts: Part) -> None:
        super().__init__()
        self.tensors, self.parts = tensors, parts
        self._handles = [started for started, _ in parts if isinstance(started, Handle)]
        self._lock = threading.RLock()
        self._futures: list[Future] = []  # those that are not complete yet
        self._stored = False
        self._is_inference = torch.is_inference_mode_enabled()  # another thread may do the storing
        self._error: BaseException | None = None
        for handle in self._handles:
            handle.add_done_callback(self._settle)
        if not self._handles:
            self.wait()

    def is_completed(self) -> bool:
        self._settle()
        return self._stored

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            for handle in self._handles:
                handle.wait(timeout.total_seconds() if timeout else None)
        finally:
            self._settle()
        if self._error is not None:
            raise self._error
        return True

    def result(self) -> Any:
        return self.tensors

    def get_future(self) -> "Future":
        future = Future(self.wait)
        with self._lock:
            self._futures.append(future)
        self._settle()
        return future

    def _settle(self, _: Handle | None = None) -> None:
        """Once all calls are through, store their results and complete the futures."""
        with self._lock:
            if not all(handle.done() for handle in self._handles):
                return
            try:
                for started, store in () if self._stored else self.parts:
                    result = started._outcome() if isinstance(started, Handle) else started
                    if store is not None:
                        with torch.inference_mode(self._is_inference):
                            store(result)
            except BaseException as error:  # for the thread that waits to raise
                self._error = error
            self._stored = True
            while self._futures:
                self._futures.pop().finish(self.tensors, self._error)


class ReceiveFromAny(dist.Work):
    """The sender is looked for only when this is waited for."""

    def __init__(self, receive: Callable[[], int]) -> None:
        super().__init__()
        self._receive = receive
        self._sender: int | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.source_rank()
        return True

    def source_rank(self) -> int:
        if self._sender is None:
            self._sender = self._receive()
        return self._sender

    is_completed, _source_rank = wait, source_rank


class Future(torch.futures.Future):
    """Its `wait` waits in collab, which can be interrupted and can explain a deadlock.

    A future that fails leaves DDP unusable. So in a backward pass it gives the tensors as they
    are, and the error is raised when DDP has finished.
    """

    def __init__(self, drive: Callable[[], Any]) -> None:
        super().__init__()
        self._drive = drive
        self._in_backward = backward_id() != -1
        if self._in_backward:
            _EndOfBackward.add(self)

    def finish(self, result: Any, error: BaseException | None) -> None:
        if error is None or self._in_backward:
            self.set_result(result)
        else:
            self.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    def wait(self) -> Any:
        self._drive()
        return super().wait()

    def then(self, callback: Callable[[Any], Any]) -> Any:
        """In a DDP hook, callbacks wait for the end of the pass and then run in order.

        They may make further calls, and those must come in the same order on all ranks.
        """
        if backward_id() == -1:
            return super().then(callback)

        def run() -> None:
            future = following()
            if future is not None and not future.done():
                try:
                    self.wait()
                finally:
                    if self.done():
                        future.set_result(callback(self))

        made = Future(run)
        following = weakref.ref(made)  # a cycle would keep the gradients' memory until a collection
        if not in_backward_node():  # the pass is ending, and DDP may wait before `_EndOfBackward`
            made.wait()
        return made


class _EndOfBackward:
    """The waits that a backward pass owes. They come before DDP's own, which is in C++."""

    # Only the pass holds it, so that a pass that fails leaves nothing for the next.
    _latest: "weakref.ref[_EndOfBackward] | None" = None

    def __init__(self) -> None:
        self._futures: deque[Future] = deque()

    @classmethod
    def add(cls, future: Future) -> None:
        # A pass within a pass shares it, since DDP may finish in either.
        self = (cls._latest and cls._latest()) or cls()
        cls._latest = weakref.ref(self)
        self._futures.append(future)
        after_backward(self)

    def __call__(self) -> None:
        while self._futures:
            future = self._futures.popleft()
            try:
                future.wait()
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt):  # it is meant for the other buckets too
                    progress.settle(error)
                if not future.done():  # a hook's callback has failed, and DDP would wait for ever
                    self._futures.clear()
                    raise
                after_backward(partial(_raise, error))


def _raise(error: BaseException) -> NoReturn:
    raise error
