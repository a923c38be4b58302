"""What `using`, `link` and `lockstep` set. A call takes these with it when it is made."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from collab.communication.link.pacing import Pacer

MAIN_THREAD = threading.main_thread().ident or 0


class Options(NamedTuple):
    transport: str = "auto"
    cuda_aware: bool = False
    check: bool = True
    timeout: float | None = None
    pacer: Pacer | None = None
    lockstep: bool = False
    recorded: bool = True  # in the log and in `bytes_sent`


class Blocks:
    """The open `with` blocks. Each belongs to its thread; a thread with none follows the cell's."""

    def __init__(self) -> None:
        self.by_thread: dict[int, Options] = {MAIN_THREAD: Options()}

    def of(self, thread: int) -> Options:
        return self.by_thread.get(thread) or self.by_thread[MAIN_THREAD]

    @contextmanager
    def changed(self, options: Options, **changes: Any) -> Iterator[None]:
        thread = threading.get_ident()
        before = self.by_thread.get(thread)
        try:
            self.by_thread[thread] = options._replace(**changes)
            yield
        finally:
            if before is None:
                self.by_thread.pop(thread, None)
            else:
                self.by_thread[thread] = before
