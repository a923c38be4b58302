"""The time that a reducer spends computing, as opposed to communicating."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from time import perf_counter
from typing import Any

import numpy as np

_MOST_UNREAD = 64


class CodecClock:
    """Adds up phases and marks them in the log. On a GPU it uses events, and never waits."""

    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self._seconds = self._began = 0.0
        self._unread: deque[tuple[Any, Any]] = deque()
        self._latest: Any = None

    def phase(self, name: str, xp: Any) -> AbstractContextManager[None]:
        return self if xp is np and not self._comm.log.ops else self._logged(name, xp)

    def __enter__(self) -> None:
        self._began = perf_counter()

    def __exit__(self, *_: object) -> None:
        self._seconds += perf_counter() - self._began

    @contextmanager
    def _logged(self, name: str, xp: Any) -> Iterator[None]:
        with self._comm.log.span(name):
            if xp is np:
                with self:
                    yield
                return
            stream = xp.cuda.get_current_stream()
            start, stop = self._events(xp)
            start.record(stream)
            yield
            stop.record(stream)
            self._unread.append((start, stop))
            self._latest = stop

    def follow_latest(self, xp: Any) -> None:
        """Queue the current stream behind the last phase, which may have run on another."""
        if self._latest is not None:
            xp.cuda.get_current_stream().wait_event(self._latest)

    @property
    def seconds(self) -> float:
        while self._unread:
            self._read_oldest()
        return self._seconds

    def _events(self, xp: Any) -> tuple[Any, Any]:
        if len(self._unread) >= _MOST_UNREAD and self._unread[0][1].done:
            return self._read_oldest()
        return xp.cuda.Event(), xp.cuda.Event()

    def _read_oldest(self) -> tuple[Any, Any]:
        import cupy

        start, stop = self._unread.popleft()
        stop.synchronize()
        self._seconds += cupy.cuda.get_elapsed_time(start, stop) / 1000
        return start, stop
