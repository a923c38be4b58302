"""Holding back the notebook's stop button where an exception would be lost or do harm."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collab.cluster.client import Client


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[list[int]]:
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


def load_client() -> "type[Client]":
    """The import is long, and Python drops an interrupt that lands in one of its finalisers."""
    with deferred_interrupts() as caught:
        from collab.cluster.client import Client
    if caught:
        raise KeyboardInterrupt
    return Client
