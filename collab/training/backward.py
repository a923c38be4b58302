"""The running backward pass."""

from collections.abc import Callable
from contextlib import suppress

import torch

from collab.torch_private import after_backward, backward_id


def in_backward() -> bool:
    return backward_id() != -1


def keep_backward_on_this_thread() -> None:
    """Have a GPU's backward passes run on the calling thread from now on, as the CPU's do.

    On autograd's own thread an interrupt does not reach a call that waits, and a failed pass
    may be cleaned up after backward() has raised. With one GPU a rank, that thread gains nothing.
    """
    torch.autograd.set_multithreading_enabled(False)


class AtEndOfBackward:
    """Calls `succeeded` when the running backward pass ends, or `failed` if that raises.

    Autograd has no callback for a failure. It only drops the ones that were queued, just before
    backward() raises, and that is noticed here.
    """

    def __init__(self, succeeded: Callable[[], None], failed: Callable[[], None]) -> None:
        self._succeeded = succeeded
        self._failed: Callable[[], None] | None = failed
        after_backward(self)

    def __call__(self) -> None:
        self._failed = None
        self._succeeded()

    def __del__(self) -> None:
        if self._failed is not None:
            with suppress(KeyboardInterrupt):  # an exception is on its way already
                self._failed()
