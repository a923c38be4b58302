"""The time that a reducer spends computing, as opposed to communicating."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from time import perf_counter

from collab.communication import Communicator
from collab.communication.device import Cuda, Device
from collab.communication.device.host import Mark

_MOST_UNREAD = 64


class CodecClock:
    """Adds up phases and marks them in the log. On a GPU it uses events, and never waits."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._seconds = self._began = 0.0
        self._unread: deque[tuple[Cuda, Mark, Mark]] = deque()
        self._latest: Mark = None

    def phase(self, name: str, device: Device) -> AbstractContextManager[None]:
        return self._logged(name, device) if device.is_gpu or self._comm.log.ops else self

    def __enter__(self) -> None:
        self._began = perf_counter()

    def __exit__(self, *_: object) -> None:
        self._seconds += perf_counter() - self._began

    @contextmanager
    def _logged(self, name: str, device: Device) -> Iterator[None]:
        with self._comm.log.span(name):
            if not isinstance(device, Cuda):
                with self:
                    yield
                return
            if len(self._unread) >= _MOST_UNREAD and device.is_reached(self._unread[0][2]):
                self._read_oldest()
            stream = device.current_stream("cupy")
            start = device.mark(stream, timing=True)
            yield
            self._latest = device.mark(stream, timing=True)
            self._unread.append((device, start, self._latest))

    def follow_latest(self, device: Device) -> None:
        """Queue the current stream behind the last phase, which may have run on another."""
        if self._latest is not None:
            device.follow(self._latest, device.current_stream("cupy"))

    @property
    def seconds(self) -> float:
        while self._unread:
            self._read_oldest()
        return self._seconds

    def _read_oldest(self) -> None:
        device, start, stop = self._unread.popleft()
        self._seconds += device.seconds_between(start, stop)
