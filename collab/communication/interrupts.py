"""Interrupts that wait for a safe moment.

A KeyboardInterrupt at an arbitrary line could leave this rank half-way through an agreement
with the others. Inside the shield it is only noted, and waits give up in an orderly way.

The safest moment is the start of a call, which happens on all ranks or on none: ranks that stop
there are at the same step. So the stop button first has every rank `expect` an interrupt, then
has each `stop_at_next_call`, and only `insist`s with those that reach no call in time.
"""

import signal
import threading
from types import FrameType
from typing import Any

from collab.errors import PeerError

_MAIN_THREAD = threading.main_thread().ident or 0


class Shield:
    def __init__(self) -> None:
        self.pending = False
        self.depth = 0
        self.unanswered = False  # a request whose signal Python has had no chance to handle
        self.calls = 0  # how often the shield has gone up in this cell
        self.stopped_at: int | None = None  # that count, if the expected interrupt struck in a call
        self._expected = self._due = False
        self._lock = threading.Lock()

    def install(self) -> None:
        """Take over SIGINT, with the shield up."""
        self.depth, self.pending, self.unanswered = 1, False, False
        self.calls, self._expected, self._due = 0, False, False
        signal.signal(signal.SIGINT, self._on_signal)

    def expect(self) -> None:
        """From now on, a call that a peer has left counts as this rank's own interrupt."""
        with self._lock:
            self._expected, self._due, self.stopped_at = True, False, None

    def stop_at_next_call(self) -> None:
        self._due = True

    def insist(self) -> None:
        """Interrupt wherever this rank is, unless the expected interrupt has struck already."""
        with self._lock:
            if self._expected:
                self.request()
                self._expected = False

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
            if self.depth == 1:
                self.calls += 1
                if self._expected:
                    with self._lock:
                        self.pending |= self._expected and self._due

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if threading.get_ident() != _MAIN_THREAD:
            return
        if self._expected and self.depth == 1:
            self._strike_if_failed(error)
        self.depth -= 1
        if self.pending and not self.depth:
            self.pending = False
            if kind is not KeyboardInterrupt:
                raise KeyboardInterrupt from None

    def _strike_if_failed(self, error: BaseException | None) -> None:
        """After a call that succeeded the peers go on, so this rank goes on to the next as well."""
        with self._lock:
            if self._expected:
                self.pending = isinstance(error, KeyboardInterrupt | PeerError)
                if self.pending:
                    self._expected, self.stopped_at = False, self.calls


shield = Shield()
