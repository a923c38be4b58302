"""What every device can do, and how the host does it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from collab.communication.device import cgroups

Array = Any  # a NumPy or CuPy array; CuPy is optional, so its type cannot be named
Stream = Any  # a queue of work on a GPU
Mark = Any  # a CUDA event: a point in a stream

_NO_STREAM = nullcontext()


class Device:
    """The host. Its work is done by the time a function returns, so it has no streams."""

    name = "cpu"  # as torch takes it
    kind = "cpu"
    is_gpu = False
    model: str | None = None
    identity: str | None = None  # tells a GPU from the others of its host
    window_bytes = 1 << 20  # so much at a time keeps temporary arrays in the cache

    @property
    def xp(self) -> Any:
        return np

    def free_bytes(self) -> int:
        return cgroups.free_on_host()

    def as_array(self, tensor: Any) -> Array:
        """The tensor's own memory."""
        return tensor.numpy()

    def as_tensor(self, array: Array) -> Any:
        """The array's own memory."""
        import torch

        return torch.from_numpy(array)

    def to_host(self, array: Array) -> np.ndarray:
        return array

    def overlap(self, a: Array, b: Array) -> bool:
        """Whether two contiguous arrays share memory."""
        return np.may_share_memory(a, b)

    def make_current(self) -> None:
        """For this thread: a new one starts on GPU 0."""

    def synchronize(self) -> None:
        """Wait for all work, on any stream."""

    def current_stream(self, library: str | None = None) -> Stream:
        """The stream on which `torch` or `cupy` queues work; by default torch's, if in use."""

    def new_stream(self, urgent: bool = False) -> Stream:
        """An urgent one is for torch too, and its work goes ahead of the backward pass."""

    def on_stream(self, stream: Stream, torch_too: bool = False) -> AbstractContextManager[None]:
        """Queue the work of a `with` block on `stream`."""
        return _NO_STREAM

    def mark(self, stream: Stream, timing: bool = False) -> Mark:
        """A point that is reached when all that `stream` has been given so far is done."""

    def follow(self, mark: Mark, stream: Stream) -> None:
        """Hold back what `stream` is given from now on until `mark` is reached."""

    def is_reached(self, mark: Mark) -> bool:
        return True

    def random_generator(self, seed: np.random.SeedSequence) -> Any:
        return np.random.default_rng(seed)

    def torch_generators(self) -> list[int]:
        """What `torch.random.fork_rng` needs to know."""
        return []
