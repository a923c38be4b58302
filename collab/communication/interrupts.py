"""Interrupts that wait for a safe moment.

A KeyboardInterrupt at an arbitrary line could leave this rank half-way through an agreement
with the others. Inside the shield it is only noted, and waits give up in an orderly way.
"""

import signal
import threading
from types import FrameType
from typing import Any

_MAIN_THREAD = threading.main_thread().ident or 0


class Shield:
    def __init__(self) -> None:
        self.pending = False
        self.depth = 0
        self.unanswered = False  # a request whose signal Python has had no chance to handle

    def install(self) -> None:
        """Take over SIGINT, with the shield up."""
        self.depth, self.pending, self.unanswered = 1, False, False
        signal.signal(signal.SIGINT, self._on_signal)

    def request(self) -> None:
        """Interrupt the main thread, and any other that is waiting in a call."""
        self.pending = self.unanswered = True
        signal.pthread_kill(_MAIN_THREAD, signal.SIGINT)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self.unanswered:
            self.pending = True
        self.unanswered = False
        if self.pending and not self.depth:
            self.pending = False
            raise KeyboardInterrupt

    def __enter__(self) -> None:
        if threading.get_ident() == _MAIN_THREAD:
            self.depth += 1

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if threading.get_ident() != _MAIN_THREAD:
            return
        self.depth -= 1
        if self.pending and not self.depth:
            self.pending = False
            if kind is not KeyboardInterrupt:
                raise KeyboardInterrupt from None


shield = Shield()
