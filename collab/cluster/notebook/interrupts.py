"""Holding back the notebook's stop button where an exception would be lost or do harm."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def caught_interrupts() -> Iterator[list[int]]:
    """Note interrupts in the list instead of raising them."""
    caught: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield caught
        return
    before = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield caught
    finally:
        signal.signal(signal.SIGINT, before)


@contextlib.contextmanager
def postponed_interrupts() -> Iterator[None]:
    """Deliver an interrupt only once the block has ended."""
    with caught_interrupts() as caught:
        yield
    if caught:
        signal.raise_signal(signal.SIGINT)
