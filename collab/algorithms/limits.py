"""A time limit for running someone's own function, which may never return."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from collab.communication.interrupts import shield


class TooSlow(TimeoutError):
    """The function was stopped."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Stop the block as an interrupt would, so that calls are given up in an orderly way."""
    expired = threading.Event()

    def expire() -> None:
        expired.set()
        shield.request()

    timer = threading.Timer(seconds, expire)
    timer.daemon = True  # any other thread would put off the search for deadlocks
    timer.start()
    try:
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
    except KeyboardInterrupt as interrupt:
        if not expired.is_set():
            raise
        shield.pending = False
        error = TooSlow(f"it had not returned after {seconds:g} s, the timeout")
        raise error.with_traceback(interrupt.__traceback__) from None
